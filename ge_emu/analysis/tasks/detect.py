"""Detection: which boxes both sides find, and how far they move."""

from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from ge_emu.analysis.tasks.base import Bar, Marks, Task, Totals, Trial, are_probabilities
from ge_emu.analysis.tasks.heads import HEADS, NO_BOXES, Boxes, Head
from ge_emu.base.errors import GeError, unknown_name

_SAME_BOX = 0.5  # the IoU from which two boxes of one class match
# A box at the threshold falls to either side by chance, so its partner may score this much less.
_SLACK = 0.8
_MOST_CANDIDATES, _MOST_BOXES = 30000, 300  # as in YOLO's own NMS


def _overlaps(a: Boxes, b: Boxes) -> np.ndarray:
    """The IoU of each with each, and 0 across classes."""
    x, y = a.corners[:, None].astype(float), b.corners[None].astype(float)
    with np.errstate(all="ignore"):
        sides = np.minimum(x[..., 2:], y[..., 2:]) - np.maximum(x[..., :2], y[..., :2])
        shared = sides.clip(0).prod(-1)
        areas = sum((box[..., 2:] - box[..., :2]).prod(-1) for box in (x, y))
        overlaps = np.where((x == y).all(-1), 1, np.nan_to_num(shared / (areas - shared)))
    return overlaps * (a.classes[:, None] == b.classes)


@dataclass(frozen=True)
class Detect(Task):
    name = "detect"
    bars = {
        "box_agreement": Bar(0.95, True),
        "mean_iou": Bar(0.95, True),
        "mean_score_change": Bar(0.05),
    }
    head: str = ""
    confidence: float = 0.25
    nms_iou: float = 0.45
    classes: int | None = None

    def __post_init__(self) -> None:
        if self.head and self.head not in HEADS:
            raise unknown_name("head", self.head, HEADS)
        if not (0 < self.confidence <= 1 and 0 <= self.nms_iou <= 1):
            raise GeError("confidence and nms_iou lie between 0 and 1")

    def _after_nms(self, boxes: Boxes) -> Boxes:
        likely = boxes[boxes.scores >= self.confidence * _SLACK]
        likely = likely[np.argsort(-likely.scores, kind="stable")[:_MOST_CANDIDATES]]
        kept: list[int] = []
        waiting = np.arange(len(likely.scores))
        while len(waiting) and len(kept) < _MOST_BOXES:
            kept.append(waiting[0])
            waiting = waiting[1:][
                _overlaps(likely[kept[-1:]], likely[waiting[1:]])[0] <= self.nms_iou
            ]
        return likely[kept]

    def observe(self, trial: Trial) -> Totals:
        if self.output:
            self.own_output(trial.want)
        head, totals = Head.of(trial.want, self.head, self.output, self.classes), Totals()
        worst, marks = (-1.0, 0.0), None
        pictures = zip_longest(head.read(trial.want), head.read(trial.got), fillvalue=NO_BOXES)
        for place, sides in enumerate(pictures):
            if not are_probabilities(sides[0].scores):
                raise GeError(
                    f"read as the head {head.kind}, {head.main!r} has scores outside 0 to 1: "
                    "name the `head`, or give a function as the task"
                )
            want, got = map(self._after_nms, sides)
            totals.merge(own := self._matched(want, got))
            if (harm := (own.sums["count"] - own.sums["matched"], own.sums["shift"])) > worst:
                worst, marks = harm, Marks(True, self._rows(want), self._rows(got), place)
        totals.marks = marks
        return totals

    def _rows(self, boxes: Boxes) -> np.ndarray:
        found = boxes[boxes.scores >= self.confidence]
        return np.column_stack([found.corners, found.scores, found.classes])

    def _matched(self, want: Boxes, got: Boxes) -> Totals:
        overlaps = _overlaps(want, got)
        rows, columns = linear_sum_assignment(overlaps * (overlaps >= _SAME_BOX), maximize=True)
        wanted, found = want.scores >= self.confidence, got.scores >= self.confidence
        is_pair = (overlaps[rows, columns] >= _SAME_BOX) & (wanted[rows] | found[columns])
        rows, columns = rows[is_pair], columns[is_pair]
        lost, gained = wanted.sum() - wanted[rows].sum(), found.sum() - found[columns].sum()
        shifts = np.abs(want.corners[rows] - got.corners[columns]).max(1, initial=0)
        sums = {
            "count": len(rows) + lost + gained,
            "matched": len(rows),
            "lost": lost,
            "gained": gained,
            "iou": overlaps[rows, columns].sum(),
            "shift": shifts.sum(),
            "score": np.abs(want.scores[rows] - got.scores[columns]).sum(),
        }
        highs = {"shift": float(shifts.max())} if len(rows) else {}
        return Totals({key: np.asarray(value).item() for key, value in sums.items()}, highs)

    def figures(self, totals: Totals) -> dict[str, Any]:
        return {
            "box_agreement": totals.mean("matched"),
            **{key: totals.sums.get(key, 0) for key in ("matched", "lost", "gained")},
            "mean_iou": totals.mean("iou", "matched"),
            "mean_shift": totals.mean("shift", "matched"),
            "max_shift": totals.highs.get("shift"),
            "mean_score_change": totals.mean("score", "matched"),
        }
