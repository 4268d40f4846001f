"""Search for a small set of nodes that, kept in fp32, make the outputs pass."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Unpack

import numpy as np

from ge_emu.analysis.compare import compare_model
from ge_emu.analysis.metrics import Metrics, Thresholds, measure
from ge_emu.analysis.result import WIDEN, Comparison
from ge_emu.analysis.under_test import ModelUnderTest
from ge_emu.ascend_files.dtype_lists import normal_key
from ge_emu.base.errors import GeError, counted, listing
from ge_emu.base.files import PathLike, for_json
from ge_emu.base.findings import Finding, blockers, departing, refusal
from ge_emu.base.outputs import write_result
from ge_emu.chips.catalogue import CUBE_OPS
from ge_emu.compiler.stages import Job, warn
from ge_emu.frontend.onnx_file import Source
from ge_emu.graph import graphs
from ge_emu.options import Options
from ge_emu.passes.dtypes.precision import TYPE_PREFIX
from ge_emu.runtime.feeds import Feeds
from ge_emu.runtime.session import Session

# A set that passes only just would fail on other inputs, so the search aims to use this share of
# each threshold's allowance, where it can.
_MARGIN = 0.2
_MOST_TRIALS = 250
_ONE_LINE = re.compile(r"(?![\s\ufeff])[^\r\n\0]*(?<!\s)")  # what a file gives back unchanged


@dataclass(frozen=True)
class Tuning:
    accurate: bool  # with `keep_dtype`, the outputs are good
    keep_dtype: list[str]  # with any that were given; nothing new if no set passes
    verdict: str
    obstacles: list[str]  # if no set passes, the nodes in the way
    outputs: dict[str, Metrics]  # the worst over the inputs, with the best set found
    trials: int
    findings: list[Finding]  # with `keep_dtype`

    @property
    def passed(self) -> bool:
        return self.accurate and not blockers(self.findings)

    def to_dict(self) -> dict[str, Any]:
        """For JSON, which has no Inf or NaN: those are None."""
        return for_json({"passed": self.passed} | asdict(self))

    def save(self, path: PathLike) -> None:
        """Write the file for `atc --keep_dtype`."""
        write_result(path, self.file_content())

    def file_content(self, before: bytes = b"") -> bytes:
        """`before` is a list to extend, whose order and comments stay."""
        if broken := [name for name in self.keep_dtype if not _ONE_LINE.fullmatch(name)]:
            raise GeError(f"a keep_dtype file cannot hold the name {broken[0]!r}: rename that node")
        lines = before.decode("utf-8-sig", "replace").split("\n")
        known = {normal_key(line.strip()) for line in lines}
        added = "".join(f"{name}\n" for name in self.keep_dtype if name not in known)
        return before + b"\n" * bool(lines[-1]) + added.encode()


def tune(
    model: Source,
    feeds: Feeds | Iterable[Feeds],
    *,
    thresholds: Mapping[str, float] | None = None,
    threads: int | None = None,
    **options: Unpack[Options],
) -> Tuning:
    """Find nodes for `keep_dtype`, and verify them with a fresh compile."""
    tested = ModelUnderTest(model, options, threads)
    warn(tested.findings)
    return Search(tested, feeds, Thresholds.of(thresholds)).run()


class Search:
    def __init__(
        self,
        tested: ModelUnderTest,
        feeds: Feeds | Iterable[Feeds],
        thresholds: Thresholds,
        on_trial: Callable[[int], None] = lambda count: None,
    ) -> None:
        self.tested, self.thresholds, self.on_trial = tested, thresholds, on_trial
        # Every trial reads the inputs again. A generator may reuse its arrays, so they are copied.
        once = isinstance(feeds, Iterator)
        self.feeds = (
            [{k: np.array(v) for k, v in s.items()} for s in tested.samples(feeds)]
            if once
            else feeds
        )
        reference = tested.reference(())
        self.expected = [reference.run(sample) for sample in tested.samples(self.feeds)]
        self.keepable = tested.keepable()
        self._usage: dict[frozenset[str], float] = {}

    def run(self, comparison: Comparison | None = None) -> Tuning:
        if self._try(()) < 1:
            return self._verified([])
        comparison = comparison or compare_model(self.tested, self.feeds, self.thresholds)
        if comparison.departures:
            obstacles = [finding.node or "" for finding in comparison.departures]
            return self._failed(comparison, f"{departing(comparison.departures)}.", obstacles)
        ranked = self._ranked(comparison)
        best = self._try(ranked)
        goal = _MARGIN if best < _MARGIN / 2 else min(2 * best, 1.0) if best < 1 else 1.0
        sizes = [size for power in range(32) if (size := 2**power) < len(ranked)] + [len(ranked)]
        found = next((ranked[:size] for size in sizes if self._try(ranked[:size]) < goal), None)
        return (
            self._hopeless(ranked) if found is None else self._verified(self._pruned(found, goal))
        )

    def _worst(self, run: Callable[[Feeds], dict[str, Any]], give_up: bool) -> dict[str, Metrics]:
        worst: dict[str, Metrics] = {}
        for sample, expected in zip(self.tested.samples(self.feeds), self.expected):
            for name, result in run(sample).items():
                metrics = measure(result, expected[name])
                worst[name] = max(worst.get(name, metrics), metrics, key=self.thresholds.usage)
            if give_up and self._usage_of(worst) >= 1:
                break
        return worst

    def _usage_of(self, outputs: Mapping[str, Metrics]) -> float:
        return max(map(self.thresholds.usage, outputs.values()))

    def _try(self, names: Collection[str]) -> float:
        key = frozenset(names)
        if key not in self._usage:
            precision = self.tested.fused.context.precision
            typed = self.tested.fused.typed(replace(precision, keep=precision.keep | key))
            run = self.tested.runnable(*typed).run_carried
            try:
                self._usage[key] = self._usage_of(self._worst(run, True))
            except GeError:  # the reference runs, so it is rounding that broke an index or a shape
                self._usage[key] = math.inf
            self.on_trial(len(self._usage))
        return self._usage[key]

    def _ranked(self, comparison: Comparison) -> list[str]:
        """Harmful overflow first, then by isolated error."""
        own: dict[str, float] = defaultdict(float)
        for row in comparison.rows:
            own[row.node] = max(own[row.node], min(np.nan_to_num(row.isolated_error), 1.0))
        events = [*comparison.overflows, *comparison.underflows]
        own.update((event.node, 2.0) for event in events if event.harmful)
        score = defaultdict(float, own)
        for node in self.tested.fused.graph:
            # A node can be exact only if what it reads is, and a body is judged by its node.
            inner = [n for body in graphs.subgraphs(node) for n in body.all_nodes()]
            for other in map(graphs.source_name, [*node.predecessors(), *inner]):
                score[other] = max(score[other], own[graphs.source_name(node)] / 50)
        return sorted(self.keepable, key=lambda name: -score[name])

    def _pruned(self, kept: list[str], goal: float) -> list[str]:
        def without(dropped: Collection[str]) -> bool:
            rest = [name for name in kept if name not in dropped]
            if (
                len(rest) == len(kept)
                or len(self._usage) >= _MOST_TRIALS
                or self._try(rest) >= goal
            ):
                return False
            kept[:] = rest
            return True

        # Whole op types first, and of those the cube's, which are the dearest to keep.
        for op_type in sorted(
            {self.keepable[name] for name in kept}, key=lambda t: (t not in CUBE_OPS, t)
        ):
            without([name for name in kept if self.keepable[name] == op_type])
        # Then from the least suspect up, in runs that grow while they can be spared.
        waiting, size = kept[::-1], 1
        while waiting:
            if without(waiting[:size]):
                waiting, size = waiting[size:], size * 2
            elif size > 1:
                size //= 2
            else:
                waiting = waiting[1:]
        return kept

    def _with_kept(self, names: Collection[str]) -> list[str]:
        given, order = self.tested.fused.context.precision.keep, self.tested.fused.source_types
        return [
            *sorted(name for name in given if name.startswith(TYPE_PREFIX)),
            *(n for n in order if n in names or n in given),
        ]

    def _verified(self, names: list[str]) -> Tuning:
        keep, fresh = self._with_kept(names), self.tested.compiled
        if names:
            fresh = Job(self.tested.source, fresh.options | {"keep_dtype": keep}).run().model()
        outputs = self._worst(Session(fresh, threads=self.tested.threads).run, False)
        accurate = self._usage_of(outputs) < 1
        verdict = f"The model {'is accurate' if fresh.blockers else 'passes'} on {fresh.soc} "
        if not accurate:
            verdict = (
                "The set that was found fails in a fresh compile: the model is not repeatable."
            )
        elif names:
            verdict += f"with {counted(len(names), 'node')} kept in fp32."
        elif keep:
            verdict += "with the keep_dtype list that was given."
        else:
            verdict += "as it is: no node needs to be kept in fp32."
        if fresh.blockers:
            verdict += f" But {refusal(fresh.findings)}."
        if invented := sorted(self.tested.invented_names() & set(keep)):
            verdict += (
                f" atc may not know {listing(invented, 3)}: the file gives those nodes no name of "
                "their own, so name them in it, and tune again."
            )
        return Tuning(accurate, keep, verdict, [], outputs, len(self._usage), fresh.findings)

    def _hopeless(self, everything: list[str]) -> Tuning:
        tested = self.tested.keeping(everything)
        rest = compare_model(tested, self.feeds, self.thresholds)
        harmful = [event for event in (*rest.overflows, *rest.underflows) if event.harmful]
        narrow = [
            row
            for row in rest.rows
            if row.dtype in ("float16", "bfloat16") and row.isolated_error > 0
        ]
        suspects = sorted(narrow or rest.rows, key=lambda row: -np.nan_to_num(row.isolated_error))[
            :3
        ]
        causes = [str(o) for o in harmful] or [
            f"{row.op_type} {row.node!r} adds an error of {row.isolated_error:.2g} in {row.dtype}"
            for row in suspects
        ]
        cause = f"with all kept that keep_dtype can widen, {listing(causes, 2)}."
        obstacles = [item.node for item in harmful or suspects]
        if self.tested.narrow_in_source() & set(obstacles):
            cause += f" T{WIDEN[1:]}."
        return self._failed(rest, cause, obstacles)

    def _failed(self, best: Comparison, cause: str, obstacles: list[str]) -> Tuning:
        return Tuning(
            False,
            self._with_kept(()),
            f"No set of nodes makes the model pass on {best.soc}: {cause}",
            list(dict.fromkeys(obstacles)),
            {row.tensor: row.metrics for row in best.outputs},
            len(self._usage),
            list(self.tested.findings),
        )
