"""A detector's outputs, as boxes with a score for each class."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy.special

from ge_emu.analysis.tasks.base import Outputs, are_probabilities, is_whole
from ge_emu.base.errors import GeError

HEADS = ("yolov8", "yolov5", "yolov7", "paddle", "detr", "boxes")
_LISTINGS = {6: "paddle", 7: "yolov7"}  # by their columns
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


def _listing_kind(rows: np.ndarray, kind: str) -> str:
    """Of the heads that end in their own NMS, and list the boxes of a whole batch."""
    named = _LISTINGS.get(rows.shape[-1], "") if rows.ndim == 2 else ""
    if kind or not named:
        return kind * (kind == named)
    ends_in_class = is_whole(rows[:, 5])
    if named == "yolov7":
        fits = ends_in_class and are_probabilities(rows[:, 6])
    else:
        is_plain = ends_in_class and are_probabilities(rows[:, 4])
        fits = are_probabilities(rows[:, 1]) and not is_plain
    return named * (fits and is_whole(rows[:, 0]))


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
        for name in [main] if main in (output, *boxes) and main in arrays else arrays:
            if listing := _listing_kind(arrays[name], kind):
                flat = [n for n, x in arrays.items() if x.ndim == 1 and is_whole(x)]
                counts = (n for n in flat if arrays[n].sum() == len(arrays[name]))
                return cls(listing, name, counts=next(counts, ""))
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
        elif len(shape) in (2, 3) and kind not in ("detr", *_LISTINGS.values()):
            rows, columns = shape[-2:]
            if columns == 6 and kind in ("", "boxes") and (kind or is_whole(arrays[main][..., 5])):
                return cls("boxes", main)
            kind = kind or ("yolov8" if rows < columns else "yolov5")
            if kind != "boxes" and min(rows, columns) >= 5 + (kind == "yolov5"):
                return cls(kind, main, classes=classes)
        shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in arrays.items())
        raise GeError(
            f"cannot read boxes from the outputs {shapes}: name the `head` and the `output`, "
            "or give a function as the task"
        )

    def read(self, outputs: Outputs) -> Iterator[Boxes]:
        """For each picture of the batch."""
        if self.kind in _LISTINGS.values():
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
