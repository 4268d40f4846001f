"""A language model: greedy tokens, with both sides given the reference's."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.special

from ge_emu.analysis.tasks.base import (
    Divergence,
    Outputs,
    Reading,
    Task,
    TaskMetrics,
    Threshold,
    Totals,
    Trial,
    choices,
)
from ge_emu.base.errors import GeError, check_whole, counted, listing
from ge_emu.runtime.feeds import Feeds

_STATE = re.compile(r"(past|present)(?:_key_values?)?(?![a-z])[._]?(.*)")
_ENCODERS = re.compile("encoder|cross")  # their keys and values never change


def is_cache(name: str) -> bool:
    """Whether an input takes what the step before has left."""
    match = _STATE.fullmatch(name)
    return match is not None and match[1] == "past"


def state_pairs(feeds: Feeds, outputs: Outputs) -> dict[str, str]:
    """The `present` output that fills each `past` input."""

    def states(names: Iterable[str], kind: str) -> dict[str, str]:
        matches = (_STATE.fullmatch(name) for name in names)
        return {m[2].replace("_", "."): m[0] for m in matches if m and m[1] == kind}

    pasts = states(feeds, "past")
    presents = states(outputs, "present")
    lone = [name for key, name in pasts.items() if key not in presents]
    if lone := [name for name in lone if not _ENCODERS.search(name)]:
        raise GeError(
            f"generate finds no outputs present* to feed back as {listing(lone, 4)}",
            advice="Export the model with those outputs, or with no cache.",
        )
    return {name: presents[key] for key, name in pasts.items() if key in presents}


def _kl_divergence(want: np.ndarray, got: np.ndarray) -> float:
    """The KL divergence of the softmaxes, summed over rows of logits."""
    with np.errstate(all="ignore"):
        p, q = (scipy.special.log_softmax(side.astype(np.float64), 1) for side in (want, got))
        return float(np.where(p > -np.inf, np.exp(p) * (p - q), 0).sum())


def next_feeds(
    feeds: Feeds, outputs: Outputs, ids: str, tokens: np.ndarray, pairs: Mapping[str, str]
) -> dict[str, Any]:
    """The next step's inputs. With no cache the text grows; with one, the token stands alone."""
    # A decoder for the later tokens does not give the encoder's part of the cache again.
    cache = {past: outputs[present] for past, present in pairs.items() if present in outputs}

    def continued(name: str, new: np.ndarray, grows: bool) -> dict[str, np.ndarray]:
        parts = [feeds[name], new] if grows else [new]
        return {name: np.concatenate(parts, -1).astype(feeds[name].dtype)}

    following = {**feeds, **{n: x.astype(feeds[n].dtype, copy=False) for n, x in cache.items()}}
    following |= continued(ids, tokens[:, None], not cache)
    if (mask := ids.replace("input_ids", "attention_mask")) in feeds and mask != ids:
        following |= continued(mask, np.ones((len(tokens), 1)), True)
    for name in feeds.keys() & {"position_ids", "cache_position"}:
        following |= continued(name, feeds[name][..., -1:] + 1, not cache)
    if "use_cache_branch" in feeds:  # an encoder's part of the cache is then given only once
        following["use_cache_branch"] = np.ones_like(feeds["use_cache_branch"])
        following |= {
            n: feeds[n] for n in cache if ".encoder." in n and feeds["use_cache_branch"].all()
        }
    return following


@dataclass(frozen=True)
class Generate(Task):
    """Decodes greedily with the cache fed back, and compares each step's logits."""

    name = "generate"
    thresholds = {
        "top1_agreement": Threshold(0.9, True),
        "token_kl": Threshold(0.01),
        "prompt_kl": Threshold(0.01),
    }
    feeds_outputs_back = True
    tokens: int = 30
    end_token: int | None = None
    # The other files of an encoder and its decoder. `analysis/encoder_decoder.py` runs them.
    encoder: str = ""
    decoder: str = ""
    with_past: str = ""
    start: str = ""  # the decoder's first tokens, between commas
    alone: bool = False  # the other files run in fp32 on both sides

    def __post_init__(self) -> None:
        check_whole("tokens", self.tokens, 1)
        if not all(map(str.isdecimal, self.start.replace(",", " ").split())):
            raise GeError(f"start takes the numbers of tokens between commas, not {self.start!r}")
        if (self.start or self.alone) and not self.companions:
            raise GeError(
                "start and alone are for an encoder and its decoder",
                advice="Name the other model too, with the option encoder or decoder.",
            )

    @property
    def companions(self) -> dict[str, str]:
        """The other models' files, by their options."""
        files = {"encoder": self.encoder, "decoder": self.decoder, "with_past": self.with_past}
        return {option: file for option, file in files.items() if file}

    @property
    def start_tokens(self) -> list[int]:
        return [int(word) for word in self.start.replace(",", " ").split()]

    def output_name(self, outputs: Outputs) -> str:
        return "logits" if not self.output and "logits" in outputs else super().output_name(outputs)

    def readings(self, feeds: Feeds, want: Outputs) -> list[Reading]:
        ids = next((name for name in ("decoder_input_ids", "input_ids") if name in feeds), None)
        if ids is None:
            raise GeError(
                f"generate needs an input named input_ids, not {listing([*feeds])}",
                advice="Export the model with that name. If it is an encoder, name its decoder "
                "with --task-option decoder=FILE.",
            )
        logits = self.output_array(want)
        if self.output_name(want) == "last_hidden_state" and not self.output:
            raise GeError(
                "generate needs logits, but the model gives last_hidden_state",
                advice="If it is an encoder, name its decoder with --task-option decoder=FILE.",
            )
        if logits.ndim not in (2, 3):
            raise GeError(f"generate needs logits, but the output is {list(logits.shape)}")
        pairs = state_pairs(feeds, want)
        cache = f"{counted(len(pairs), 'state')} fed back" if pairs else "no cache"
        text = f"{self.output_name(want)!r} as logits, with {cache}"
        return [Reading("", text, layout=(ids, pairs))]

    def next_logits(self, outputs: Outputs) -> np.ndarray:
        """The logits for the next token of each sample."""
        logits = self.output_array(outputs)
        return logits[:, -1] if logits.ndim == 3 else logits

    def _on_the_prompt(self, trial: Trial, ids: str) -> Totals:
        """Compare the logits of the prompt's earlier tokens, leaving out padding."""
        want, got = self.both_outputs(trial)
        totals = Totals(read={self.output_name(trial.want)})
        if want.ndim == 3 and want.shape[1] > 1:
            is_token = np.ones(want.shape[:2], bool)
            mask = trial.feeds.get(ids.replace("input_ids", "attention_mask"))
            if mask is not None and mask.ndim == 2 and mask.shape[1] >= want.shape[1]:
                is_token = mask[:, -want.shape[1] :] != 0
            indices = np.argwhere(is_token[:, :-1])
            divergence = sum(_kl_divergence(want[b, t, None], got[b, t, None]) for b, t in indices)
            totals.sums = {"prompt": len(indices), "prompt_kl": divergence}
        return totals

    def observe(self, trial: Trial, reading: Reading) -> Totals:
        ids, pairs = reading.layout
        feeds: list[Feeds] = [trial.feeds] * 2
        results = [trial.want, trial.got]
        totals = self._on_the_prompt(trial, ids)
        is_going = np.ones(len(trial.feeds[ids]), bool)
        widest = self.thresholds["token_kl"].limit  # of the steps so far, or what is worth a look
        for step in range(self.tokens):
            want, got = map(self.next_logits, results)
            tokens = choices(want, 1)
            picked = choices(got, 1)
            is_going &= tokens >= 0
            divergence = _kl_divergence(want[is_going], got[is_going])
            same = int((tokens == picked)[is_going].sum())
            count = int(is_going.sum())
            totals.merge(Totals({"count": count, "same": same, "kl": float(divergence)}))
            if not totals.lows and (same < count or divergence > widest):
                widest = divergence
                totals.divergence = Divergence(step, feeds[0]) if step else None
                totals.lows = {"step": step} if same < count else {}
            is_going &= tokens != self.end_token
            if step + 1 == self.tokens or not is_going.any():
                break
            totals.read.update(pairs.values())  # the next logits show what is wrong with them
            feeds = [next_feeds(*side, ids, tokens.clip(0), pairs) for side in zip(feeds, results)]
            try:
                results = [trial.reference(feeds[0]), trial.chip(feeds[1])]
            except GeError as error:
                raise error.at(f"generate, token {step + 1}") from None
        return totals

    def metrics(self, totals: Totals) -> TaskMetrics:
        metrics = {
            "first_different_token": totals.lows.get("step"),
            "top1_agreement": totals.mean("same"),
            "token_kl": totals.mean("kl"),
        }
        if totals.sums.get("prompt") or not totals.sums:
            metrics["prompt_kl"] = totals.mean("prompt_kl", "prompt")
        return metrics
