"""A detector's outputs, as boxes with a score for each class."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy.special

from ge_emu.analysis.tasks.base import Outputs, are_probabilities, is_whole
from ge_emu.base.errors import GeError

HEADS = ("yolov8", "yolov5", "yolov7", "paddle", "detr", "boxes")
_LISTINGS = {"paddle": 6, "yolov7": 7}  # the columns of those that list a whole batch's boxes
_LARGEST_BATCH = 4096  # a ruined output may name any picture


@dataclass(frozen=True)
class Boxes:
    """Of one picture."""

    corners: np.ndarray  # x1, y1, x2, y2
    scores: np.ndarray
    classes: np.ndarray

    def __getitem__(self, rows: np.ndarray | list[int]) -> "Boxes":
        return Boxes(self.corners[rows], self.scores[rows], self.classes[rows])

    @classmethod
    def best_of(cls, corners: np.ndarray, scores: np.ndarray) -> "Boxes":
        return cls(corners, scores.max(1), scores.argmax(1))


def _corners(centred: np.ndarray) -> np.ndarray:
    centres, halves = centred[:, :2], centred[:, 2:4] / 2
    return np.concatenate([centres - halves, centres + halves], 1)


NO_BOXES = Boxes(np.zeros((0, 4)), np.zeros(0), np.zeros(0))


def _counts(arrays: Outputs, rows: str) -> str:
    """The output that says how many of the rows each picture has, if there is one."""
    flat = (name for name, x in arrays.items() if x.ndim == 1 and x.dtype.kind in "iu")
    return next((name for name in flat if arrays[name].sum() == len(arrays[rows])), "")


def _is_paddles(arrays: Outputs, rows: str) -> bool:
    """A few boxes' numbers fit many layouts, so the counts must say so too."""
    x = arrays[rows]
    # A corner at 0, 0 would look like a class and a score.
    fits = is_whole(x[:, 0]) and are_probabilities(x[:, 1]) and (x[:, 1].any() or not len(x))
    return len(arrays) == 2 and bool(_counts(arrays, rows)) and fits


@dataclass(frozen=True)
class Head:
    """Which outputs hold what. It is told from the reference's, and then reads both sides."""

    kind: str
    main: str  # the boxes, or the one output that holds everything
    scores: str = ""
    labels: str = ""
    classes: int | None = None  # a YOLO's, where more columns follow them
    counts: str = ""  # Paddle's, of each picture's rows

    @classmethod
    def of(cls, outputs: Outputs, kind: str, output: str, classes: int | None) -> "Head":
        arrays = {
            n: x for n, x in outputs.items() if isinstance(x, np.ndarray) and x.dtype != object
        }
        boxes = [n for n, x in arrays.items() if x.ndim in (2, 3) and x.shape[-1] == 4]
        main = output or next(
            iter(sorted(boxes, key=lambda n: "box" not in n.lower()) or arrays), ""
        )
        shape: tuple[int, ...] = arrays[main].shape if main in arrays else ()
        for name, x in arrays.items():
            fits = x.shape[1:] == (_LISTINGS.get(kind or "paddle"),) and output in ("", name)
            if fits and (kind or _is_paddles(arrays, name)):
                return cls(kind or "paddle", name, counts=_counts(arrays, name))
        if main in boxes and kind in ("", "detr", "boxes"):
            others = {name: x for name, x in arrays.items() if name != main}
            wide = [
                n for n, x in others.items() if x.shape[:-1] == shape[:-1] and x.ndim == len(shape)
            ]
            flat = [n for n, x in others.items() if x.shape == shape[:-1]]
            flat.sort(key=lambda n: ("score" not in n.lower(), is_whole(others[n])))
            if flat and kind != "detr":
                return cls("boxes", main, flat[0], "".join(flat[1:2]))
            if wide:
                scores = others[wide[0]]
                are_logits = scores.min(initial=0) < 0 or scores.max(initial=0) > 1
                return cls(kind or ("detr" if are_logits else "boxes"), main, wide[0])
        elif len(shape) in (2, 3) and kind not in ("detr", *_LISTINGS):
            rows, columns = shape[-2:]
            if columns == 6 and kind in ("", "boxes") and (kind or is_whole(arrays[main][..., 5])):
                return cls("boxes", main)
            kind = kind or ("yolov8" if rows < columns else "yolov5")
            if kind != "boxes" and min(rows, columns) >= 5 + (kind == "yolov5"):
                return cls(kind, main, classes=classes)
        shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in arrays.items())
        raise GeError(
            f"cannot read boxes from the outputs {shapes}: name the `output`, and the `head` "
            f"({', '.join(HEADS)}), or give a function as the task"
        )

    def read(self, outputs: Outputs) -> Iterator[Boxes]:
        """For each picture of the batch."""
        if self.kind in _LISTINGS:
            yield from self._listed(outputs)
            return
        has_batch = outputs[self.main].ndim == 3
        named = [outputs[name] for name in (self.main, self.scores, self.labels) if name]
        for main, *rest in zip(*(x if has_batch else [x] for x in named)):
            main, rest = main.astype(np.float32), [x.astype(np.float32) for x in rest]
            if self.kind == "detr":  # its last class is "no object"
                yield Boxes.best_of(_corners(main), scipy.special.softmax(rest[0], 1)[:, :-1])
            elif self.kind.startswith("yolo"):
                rows = main.T if main.shape[0] < main.shape[1] else main
                scores = rows[:, 5:] * rows[:, 4:5] if self.kind == "yolov5" else rows[:, 4:]
                yield Boxes.best_of(_corners(rows), scores[:, : self.classes])
            elif not rest:
                yield Boxes(main[:, :4], main[:, 4], main[:, 5])
            elif rest[0].ndim == 2:
                yield Boxes.best_of(main, rest[0])
            else:
                yield Boxes(main, rest[0], rest[1] if rest[1:] else np.zeros(len(main)))

    def _listed(self, outputs: Outputs) -> list[Boxes]:
        rows = outputs[self.main].astype(np.float32)
        if self.kind == "yolov7":
            boxes, pictures = Boxes(rows[:, 1:5], rows[:, 6], rows[:, 5]), rows[:, 0]
        else:
            ends = np.cumsum(outputs[self.counts] if self.counts else [])
            boxes = Boxes(rows[:, 2:], rows[:, 1], rows[:, 0])
            pictures = np.searchsorted(ends, np.arange(len(rows)), side="right")
        last = np.nan_to_num(pictures).clip(0, _LARGEST_BATCH).max(initial=0)
        return [boxes[pictures == number] for number in range(int(last) + 1)]
