"""What an InferSession says of a model's tensors, and the tensors that stay "on the device"."""

import enum
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ge_emu.compiler.model import TensorSpec
from ge_emu.schema.dtypes import GE_CODES

DataType = enum.IntEnum("dtype", GE_CODES)  # type: ignore[misc]


@dataclass(frozen=True)
class Descriptor:
    name: str
    datatype: Any
    format: int
    shape: list[int]  # -1 where it can vary
    size: int  # in bytes, at the largest; 0 if that is open
    realsize: int  # in the last run

    @classmethod
    def of(cls, spec: TensorSpec, format: int, size: int, realsize: int | None) -> "Descriptor":
        shape = [n if isinstance(n, int) else -1 for n in spec.shape or ()]
        datatype = DataType[str(spec.dtype)]
        return cls(spec.name, datatype, format, shape, size, size if realsize is None else realsize)


def fixed_bytes(spec: TensorSpec) -> int | None:
    sizes = [n for n in spec.shape or () if isinstance(n, int)]
    if spec.dtype is None or spec.shape is None or len(sizes) < len(spec.shape):
        return None
    return math.prod(sizes) * spec.dtype.itemsize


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
