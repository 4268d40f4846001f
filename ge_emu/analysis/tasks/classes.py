"""Tasks whose answer is a class: for the input, for each pixel, or for each step in time."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from rapidfuzz.distance import Levenshtein

from ge_emu.analysis.tasks.base import Bar, Task, Totals, Trial, choices
from ge_emu.analysis.tasks.labels import Labels
from ge_emu.base.errors import GeError

_LEAST_AREA = 1e-4  # of all pixels. A class of a few would decide the mean IoU by chance


def _holds_ids(result: np.ndarray) -> bool:
    return result.dtype.kind in "iub"


@dataclass(frozen=True)
class Classify(Task):
    name = "classify"
    bars = {"top1_agreement": Bar(0.99, True), "accuracy_drop": Bar(0.01)}
    labels: Any = None

    def __post_init__(self) -> None:
        _ = self._labels

    @functools.cached_property
    def _labels(self) -> Labels | None:
        return None if self.labels is None else Labels(self.labels)

    def check_count(self, inputs: int) -> None:
        if self._labels:
            self._labels.check_count(inputs)

    def observe(self, trial: Trial) -> Totals:
        want, got = self.both(trial)
        if _holds_ids(want):
            best, picked, classes = want.ravel(), got.ravel(), None
            is_near = best == picked
        else:
            classes = next(
                (size for size in want.shape[:0:-1] if size > 1),
                len(want) if want.ndim == 1 else 1,
            )
            want, got = (side.reshape(-1, classes) for side in (want, got))
            best, picked = choices(want, 1, want), choices(got, 1, want)
            leaders = np.argsort(-got, 1, kind="stable")[:, :5]
            is_near = (
                (picked >= 0) & (leaders == best[:, None]).any(1) if classes > 1 else best == picked
            )
        known = best >= 0 if classes else np.ones(len(best), bool)
        counts = {"count": known, "top1": known & (best == picked), "top5": known & is_near}
        if self._labels:
            truth = self._labels.of(trial.number, trial.name)
            if len(truth) != len(best) or (classes and truth.max() >= max(classes, 2)):
                raise GeError(
                    f"{trial.name} gives {len(best)} answers among {classes} classes, "
                    f"but its labels are {truth.tolist()[:8]}"
                )
            counts |= {
                "labelled": np.ones(len(truth)),
                "right": picked == truth,
                "reference_right": best == truth,
            }
        return Totals({key: int(np.sum(value)) for key, value in counts.items()})

    def figures(self, totals: Totals) -> dict[str, Any]:
        figures = {"top1_agreement": totals.mean("top1"), "top5_agreement": totals.mean("top5")}
        if self._labels:
            before, after = (
                totals.mean(key, "labelled") or 0.0 for key in ("reference_right", "right")
            )
            figures |= {
                "reference_accuracy": before,
                "accuracy": after,
                "accuracy_drop": before - after,
            }
        return figures


@dataclass(frozen=True)
class Segment(Task):
    name = "segment"
    bars = {"mean_iou": Bar(0.95, True)}
    axis: int | None = None  # of the classes

    def _classes(self, scores: np.ndarray, like: np.ndarray) -> np.ndarray:
        if _holds_ids(like) or ((np.round(like) == like).all() and like.ndim < 4):
            return np.nan_to_num(scores, nan=-1).astype(np.int64)
        if self.axis is None and like.ndim < 4:
            return choices(scores[None], 0, like)
        # NCHW, unless the last axis is the odd one out or the shortest by far.
        first, middle, last = like.shape[1], like.shape[-2], like.shape[-1]
        is_last = (first == middle != last) or 4 * last <= min(first, middle)
        axis = (-1 if is_last else 1) if self.axis is None else self.axis
        if not -like.ndim <= axis < like.ndim:
            raise GeError(f"the output has {like.ndim} axes, so its classes are not on {axis}")
        return choices(scores, axis, like)

    def observe(self, trial: Trial) -> Totals:
        like, got = self.both(trial)
        want, got = self._classes(like, like), self._classes(got, like)
        want, got = want[want >= 0], got[want >= 0]
        sums: dict[Any, float] = {"count": want.size, "same": int((want == got).sum())}
        for key, classes in (("want", want), ("got", got), ("both", want[want == got])):
            names, counts = np.unique(classes, return_counts=True)
            sums |= {(key, name): count for name, count in zip(names.tolist(), counts.tolist())}
        return Totals(sums)

    def figures(self, totals: Totals) -> dict[str, Any]:
        sums, ious = totals.sums, []
        for name in sorted({key[1] for key in sums if isinstance(key, tuple)}):
            want, got, both = (sums.get((key, name), 0) for key in ("want", "got", "both"))
            if (union := want + got - both) >= _LEAST_AREA * sums["count"]:
                ious.append(both / union)
        mean = sum(ious) / len(ious) if ious else None
        return {"mean_iou": mean, "pixel_agreement": totals.mean("same")}


@dataclass(frozen=True)
class Ctc(Task):
    name = "ctc"
    bars = {"error_rate": Bar(0.01)}
    blank: int = 0  # a negative one counts from the end
    time_first: bool = False

    def _texts(self, scores: np.ndarray, like: np.ndarray) -> list[list[int]]:
        steps = scores if _holds_ids(like) else choices(scores, -1, like)
        blank = self.blank if _holds_ids(like) else self.blank % like.shape[-1]
        # [T, 1, C] is one text of T steps, not T texts of one.
        is_turned = self.time_first or (steps.ndim == 2 and steps.shape[1] == 1)
        rows = np.atleast_2d(steps.T if is_turned else steps)
        rows = rows.reshape(-1, rows.shape[-1]).tolist()
        return [[token for token, _ in itertools.groupby(row) if token != blank] for row in rows]

    def observe(self, trial: Trial) -> Totals:
        want, got = self.both(trial)
        if want.ndim < 2 - _holds_ids(want) or not want.size:
            raise GeError(f"ctc needs scores for each step, but the output is {list(want.shape)}")
        pairs = list(zip(self._texts(want, want), self._texts(got, want)))
        edits = [Levenshtein.distance(*pair) for pair in pairs]
        length = sum(len(text) for text, _ in pairs)
        sums = {"edits": sum(edits), "length": length, "texts": len(pairs), "same": edits.count(0)}
        return Totals({**sums, "count": length + sum(edits)})

    def figures(self, totals: Totals) -> dict[str, Any]:
        edits = totals.sums.get("edits", 0)
        return {
            "edit_distance": edits,
            "error_rate": edits / max(totals.sums.get("length", 0), 1),
            "equal_texts": totals.mean("same", "texts"),
        }
