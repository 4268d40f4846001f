"""What is kept of the worst inputs, so that a report can show them."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from ge_emu.analysis.tasks.base import Marks, thinned
from ge_emu.graph.dtypes import FLOATS
from ge_emu.runtime.feeds import Sample

_LEAST_SIDE = 16


@dataclass(frozen=True)
class Sketch:
    picture: np.ndarray  # rows, columns and channels, in the numbers that the model got
    size: tuple[int, int]  # its width and height before it was thinned
    marks: Marks | None

    @classmethod
    def of(
        cls, sample: Sample, marks: Marks | None, nv12_inputs: Collection[str]
    ) -> "Sketch | None":
        """None if no input looks like a picture."""
        for name, given in sample.items():
            array = sample.preprocessed.get(name, given)
            if not (
                isinstance(array, np.ndarray) and array.dtype in (*FLOATS, np.uint8) and array.size
            ):
                continue
            picture = array[0] if array.ndim == 4 else array
            if picture.ndim == 3 and len(picture) in (1, 3):
                picture = picture.transpose(1, 2, 0)
            if (
                picture.ndim == 3
                and picture.shape[2] in (1, 3)
                and min(picture.shape[:2]) >= _LEAST_SIDE
            ):
                if name in nv12_inputs and name not in sample.preprocessed:
                    picture = picture[: len(picture) * 2 // 3]
                is_bgr = sample.is_bgr and (name in sample.preprocessed or array.dtype != np.uint8)
                small = thinned(picture)[..., :: -1 if is_bgr else 1]
                return cls(small, (picture.shape[1], picture.shape[0]), marks)
        return None
