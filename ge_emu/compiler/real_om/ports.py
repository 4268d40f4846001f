"""What the tensor at a kernel's port means, whichever format the file stores it in.

Here a feature map in NC1HWC0 and a filter in FRACTAL_Z are plain arrays whose axes are NCHW. A
matrix in FRACTAL_NZ has its original shape. Every other tensor is as it is stored.
"""

import math
from dataclasses import dataclass

import numpy as np

from ge_emu.ascend_files.om_file import Descriptor
from ge_emu.base.limits import MAX_FOLDED_ELEMENTS, MAX_TENSOR_ELEMENTS
from ge_emu.graph import dims
from ge_emu.graph.dtypes import PROTO_NAMES, DType
from ge_emu.graph.layouts import PLAIN, Blocked, FractalNz, FractalZ, Layout

NCHW = "NCHW"
NHWC = "NHWC"
_AXIS_ORDERS = (NCHW, NHWC, "HWCN")
_PLAIN_FORMATS = (PLAIN, *_AXIS_ORDERS, "NCDHW", "NDHWC")


class Unreadable(Exception):
    """Something about a kernel is not known for certain. The message says what."""


def require(condition: object, unknown: str) -> None:
    if not condition:
        raise Unreadable(unknown)


@dataclass(frozen=True)
class OmPort:
    """An input or an output of a kernel."""

    desc: Descriptor
    dtype: DType
    format: str
    shape: tuple[int, ...]  # of the plain array

    @classmethod
    def of(cls, desc: Descriptor) -> "OmPort":
        require(desc.dtype in PROTO_NAMES, f"a tensor has the dtype number {desc.dtype}")
        for shape in (desc.shape, desc.origin_shape):
            require(min(shape, default=1) > 0, f"a tensor's shape {list(shape)} is not fixed")
            is_sane = len(shape) <= 8 and math.prod(shape) <= MAX_TENSOR_ELEMENTS
            require(is_sane, "a tensor is larger than any card")
        name = desc.format.partition(":")[0]
        port = cls(desc, np.dtype(PROTO_NAMES[desc.dtype]), name, _plain_shape(desc, name))
        layout = port.layout()
        if layout and name != FractalZ.name:  # whose shape depends on its consumer's groups
            require(layout.stored_shape(port.shape) == desc.shape, port.misfit)
        fits = not desc.size or desc.size >= math.prod(desc.shape) * port.dtype.itemsize
        require(fits, f"a tensor of {list(desc.shape)} has only {desc.size} bytes")
        return port

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_plain(self) -> bool:
        return self.format in _PLAIN_FORMATS

    @property
    def is_blocked(self) -> bool:
        return self.format == Blocked.name

    @property
    def axes(self) -> str:
        """The order of the plain array's axes, such as NHWC, or "" if it has none."""
        if self.format in (Blocked.name, FractalZ.name):
            return NCHW
        return self.format if self.format in _AXIS_ORDERS and len(self.shape) == 4 else ""

    @property
    def misfit(self) -> str:
        desc = self.desc
        return f"{list(desc.origin_shape)} cannot lie in {self.format} as {list(desc.shape)}"

    def layout(self, groups: int = 1) -> Layout | None:
        if self.is_plain:
            return None
        c0 = self.desc.shape[-1]
        if self.is_blocked:
            return Blocked(self.shape[1], c0)
        if self.format == FractalZ.name:
            return FractalZ(self.shape, groups, c0)
        return FractalNz(self.shape[-2:], c0)

    def unpack(self, data: bytes, groups: int = 1) -> np.ndarray:
        """The plain array of a constant that this port reads. `groups` is a filter's."""
        count = math.prod(self.desc.shape)
        require(len(data) >= count * self.dtype.itemsize, "a constant is compressed, or cut short")
        stored = np.frombuffer(data, self.dtype, count).reshape(self.desc.shape)
        layout = self.layout(groups)
        if layout is None:
            return stored
        require(layout.stored_shape(self.shape) == stored.shape, self.misfit)
        plain = np.ascontiguousarray(layout.unpack(stored))
        if self.format == FractalZ.name:
            has_all = np.count_nonzero(plain) == np.count_nonzero(stored)
            require(has_all, f"its filter is not laid out for {groups} groups")
        return plain

    def is_view_of(self, other: "OmPort") -> bool:
        """Whether reading the other's memory through this port only reshapes the plain array."""
        if (self.dtype, self.size) != (other.dtype, other.size):
            return False
        if self.is_plain and other.is_plain:
            return True
        if (self.format, self.shape) == (other.format, other.shape):
            return self.desc.shape == other.desc.shape
        if self.size > MAX_FOLDED_ELEMENTS // 16 or FractalZ.name in (self.format, other.format):
            return False
        return np.array_equal(self._places(), other._places())

    def _places(self) -> np.ndarray:
        """Where in memory each element of the plain array lies."""
        places = np.arange(math.prod(self.desc.shape)).reshape(self.desc.shape)
        layout = self.layout()
        return (layout.unpack(places) if layout else places).ravel()


def _plain_shape(desc: Descriptor, name: str) -> tuple[int, ...]:
    origin = desc.origin_shape
    if name in _PLAIN_FORMATS:
        return desc.shape
    unknown = f"its format {name} of {desc.origin_format} {list(origin)} is not read"
    require(desc.shape and desc.shape[-1] in (16, 32), unknown)
    if name == FractalNz.name:
        return tuple(dims.aligned(origin, max(len(origin), 2)))
    if name == Blocked.name and len(origin) < 4 and len(desc.shape) == 5:
        batch, _, height, width, _ = desc.shape
        channels, rest = divmod(math.prod(origin), batch * height * width)
        require(channels and not rest, unknown)
        return batch, channels, height, width
    is_image = len(origin) == 4 and desc.origin_format in _AXIS_ORDERS
    require(name in (Blocked.name, FractalZ.name) and is_image, unknown)
    return tuple(origin[desc.origin_format.index(axis)] for axis in NCHW)
