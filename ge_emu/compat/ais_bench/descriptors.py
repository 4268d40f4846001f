"""What an InferSession says of a model's tensors, and the tensors that stay "on the device"."""

import enum
from dataclasses import dataclass
from typing import Any

import numpy as np

from ge_emu.compiler.model import TensorSpec
from ge_emu.graph.dtypes import GE_CODES
from ge_emu.graph.layouts import FORMAT_CODES

DataType = enum.IntEnum("dtype", GE_CODES)  # type: ignore[misc]


@dataclass(frozen=True)
class Descriptor:
    name: str
    datatype: Any
    format: int
    shape: list[int]  # -1 where it can vary
    size: int  # in bytes, at the largest; 0 if that is open
    realsize: int  # in the chosen shapes, or the last run

    @classmethod
    def of(
        cls, name: str, spec: TensorSpec, largest: TensorSpec, realsize: int | None
    ) -> "Descriptor":
        shape, size = (
            [n if isinstance(n, int) else -1 for n in spec.shape or ()],
            largest.nbytes or 0,
        )
        kinds = DataType[str(spec.dtype)], FORMAT_CODES[spec.format]
        return cls(name, *kinds, shape, size, size if realsize is None else realsize)


class Tensor:
    """Stands for aclruntime's."""

    def __init__(self, array: np.ndarray) -> None:
        self._array, self.shape = array, list(array.shape)

    def to_host(self) -> None:
        """It is there already."""

    def to_device(self, device_id: int) -> None:
        """There is none."""

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._array, dtype) if copy else np.asarray(self._array, dtype)
