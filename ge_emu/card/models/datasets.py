"""Data buffers, tensor descs and datasets: how an application hands a model its memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ge_emu.card.card import Card
from ge_emu.card.errors import AclError, Code
from ge_emu.card.handles import Handle
from ge_emu.card.mistakes import Mistake
from ge_emu.graph.dtypes import GE_CODES

_COMPLEX_CODES = {"complex64": 16, "complex128": 17}
_ITEM_BYTES = {code: np.dtype(name).itemsize for name, code in (GE_CODES | _COMPLEX_CODES).items()}


def item_bytes(dtype_code: int) -> int:
    """The size of one element, or 0 for a code that names no type of fixed size."""
    return _ITEM_BYTES.get(dtype_code, 0)


@dataclass(eq=False)
class DataBuffer(Handle):
    """An address and a size. Nothing checks them until a model uses them."""

    noun = "data buffer"
    address: int
    size: int

    @property
    def is_empty(self) -> bool:
        """Whether it has neither, which asks a run to allocate the output."""
        return not (self.address or self.size)


@dataclass(eq=False)
class TensorDesc(Handle):
    """The type, shape and format of a tensor."""

    noun = "tensor desc"
    dtype_code: int
    dims: tuple[int, ...]
    format_code: int
    name: str = ""
    address: int = 0  # of its data, if the card made it to describe a fault
    followers: tuple["TensorDesc", ...] = ()  # the rest of an array of descs that starts here
    ranges: tuple[tuple[int, int], ...] = ()  # the least and the most of each axis, if stated

    @property
    def element_count(self) -> int:
        """The number of elements, or 0 if a size is open."""
        return 0 if min(self.dims, default=0) < 0 else math.prod(self.dims)

    @property
    def size(self) -> int:
        return self.element_count * item_bytes(self.dtype_code)

    def dim(self, axis: int) -> int:
        if not 0 <= axis < len(self.dims):
            raise AclError(Code.INVALID_PARAM, Mistake.NO_SUCH_AXIS, is_quiet=True, axis=axis)
        return self.dims[axis]

    def set_ranges(self, ranges: Sequence[Sequence[int]]) -> None:
        if any(len(ends) != 2 for ends in ranges):
            raise AclError(Code.INVALID_PARAM, Mistake.BAD_SHAPE_RANGE)
        self.ranges = tuple((low, high) for low, high in ranges)

    def dim_range(self, axis: int, room: int) -> tuple[int, int]:
        """The stated range of an axis, for a caller that has `room` for so many numbers."""
        if room < 2:
            raise AclError(Code.INVALID_PARAM, Mistake.BAD_SHAPE_RANGE)
        if not 0 <= axis < len(self.ranges):
            raise AclError(Code.INVALID_PARAM, Mistake.NO_SUCH_AXIS, is_quiet=True, axis=axis)
        return self.ranges[axis]

    def handle_at(self, index: int) -> int:
        """The handle of a desc in the array that starts here, or 0 if there is none."""
        descs = (self, *self.followers)
        return descs[index].handle if 0 <= index < len(descs) else 0

    def destroy(self, card: Card) -> None:
        card.unregister(self, *self.followers)


@dataclass(eq=False)
class ModelDataset(Handle):
    """The inputs or the outputs of a run. It owns its descs, but not its buffers."""

    noun = "dataset"
    buffers: list[int] = field(default_factory=list)  # handles, which may have gone stale
    descs: dict[int, TensorDesc] = field(default_factory=dict)  # by index

    def buffer_handle(self, index: int) -> int:
        """The handle of a buffer, or 0 if there is none."""
        return self.buffers[index] if 0 <= index < len(self.buffers) else 0

    def desc_handle(self, index: int) -> int:
        """The handle of a buffer's desc, or 0 if there is none."""
        return self.descs[index].handle if index in self.descs else 0

    def describe(self, card: Card, index: int, desc: TensorDesc) -> None:
        """Keep a copy of `desc` for a buffer. The copy's handle stays the same from run to run."""
        if not 0 <= index < len(self.buffers):
            raise AclError(Code.INVALID_PARAM, Mistake.NO_BUFFER_TO_DESCRIBE, index=index)
        kept = self.descs.setdefault(index, replace(desc, followers=()))
        kept.dtype_code = desc.dtype_code
        kept.dims = desc.dims
        kept.format_code = desc.format_code
        if kept.handle not in card.handles:
            card.register(kept, must_be_freed=False)

    def write_setting(self, card: Card, index: int, values: np.ndarray, subject: str) -> None:
        """Copy a gear, or AIPP's settings, into one of the buffers at once."""
        if not 0 <= index < len(self.buffers):
            raise AclError(Code.INVALID_PARAM, Mistake.NO_BUFFER_FOR_SETTING, subject, index=index)
        buffer = card.find(DataBuffer, self.buffers[index])
        card.require_context()
        size = values.nbytes
        if buffer.address and buffer.size < size:
            mistake = Mistake.SETTING_BUFFER_TOO_SMALL
            raise AclError(Code.GEAR_INPUT, mistake, subject, needed=size, size=buffer.size)
        # Writing the same values again does not race with a queued run.
        if card.span(buffer.address, size, subject).array.tobytes() != values.tobytes():
            span = card.idle_span(buffer.address, size, subject, writes=True)
            span.write(values.view(np.uint8))

    def destroy(self, card: Card) -> None:
        card.unregister(self, *self.descs.values())
