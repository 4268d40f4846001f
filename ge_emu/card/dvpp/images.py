"""DVPP's images: how one lies in memory, the checks of that memory, and its desc."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

import numpy as np

from ge_emu.card.card import Card
from ge_emu.card.content import Content
from ge_emu.card.dvpp.filters import Planes
from ge_emu.card.dvpp.formats import LAYOUTS, PixelFormat, PixelLayout
from ge_emu.card.errors import AclError, Code
from ge_emu.card.handles import Handle
from ge_emu.card.memory import MemoryKind, Span
from ge_emu.card.mistakes import Mistake
from ge_emu.card.streams import Use
from ge_emu.card.transfers import SOURCE
from ge_emu.graph.dims import ceil_div

Window = tuple[slice, slice]  # rows and columns, in pixels

# A desc's ret_code
SUCCEEDED = 0
FAILED = 1


def task_error(mistake: Mistake, subject: Hashable = "", /, **fields: object) -> AclError:
    """The error for a mistake that a card finds only as it does the queued work."""
    return AclError(Code.AI_CPU_EXCEPTION, mistake, subject, is_quiet=False, **fields)


def dvpp_uses(card: Card, address: int, size: int, subject: str, *, writes: bool) -> list[Use]:
    """The use of memory whose other checks wait until the work is done; none outside a block."""
    if not address:
        raise AclError(Code.INVALID_PARAM, Mistake.NULL_ADDRESS, subject)
    block = card.memory.block_at(address)
    if block is None:
        return []
    end = min(address + size, block.end)
    return [Use(block, subject, writes, address, max(end, address))]


def dvpp_span(card: Card, address: int, size: int, subject: str) -> Span:
    """The checked bytes at `address`, which must be DVPP's own kind of memory."""
    span = card.span(address, size, subject)
    if span.block is None:
        raise task_error(Mistake.HOST_MEMORY_FOR_DVPP, subject)
    if span.block.kind is not MemoryKind.DVPP:
        raise task_error(Mistake.OTHER_BLOCK_FOR_DVPP, subject, block=span.block)
    return span


@dataclass(frozen=True)
class DvppImage(Content):
    """An image in memory, as a desc states it or as DVPP wrote it. `span` checks its numbers."""

    address: int = 0
    size: int = 0  # of its buffer
    format: int = PixelFormat.NV12
    width: int = 0
    height: int = 0
    width_stride: int = 0  # in bytes
    height_stride: int = 0

    def __str__(self) -> str:
        strides = f"{self.width_stride} x {self.height_stride}"
        return f"a picture of {self.width} x {self.height} with strides of {strides}"

    @property
    def layout(self) -> PixelLayout:
        return LAYOUTS[self.format]

    @property
    def strides(self) -> tuple[int, int]:
        return self.width_stride, self.height_stride

    @property
    def stored_size(self) -> int:
        """The bytes that it takes, with its padding."""
        return self.layout.size(*self.strides)

    @property
    def whole(self) -> Window:
        return slice(0, self.height), slice(0, self.width)

    def planes(self, data: np.ndarray) -> Planes:
        """A view of each channel in `data`, without the padding."""
        layout = self.layout
        first_plane_size = self.width_stride * self.height_stride
        rows = data[:first_plane_size].reshape(self.height_stride, -1)
        rows = rows[: self.height, : self.width * layout.pixel_bytes]
        planes = {}
        if layout.is_packed:
            for name in dict.fromkeys(layout.order):
                step = len(layout.order) // layout.order.count(name)
                planes[name] = rows[:, layout.order.index(name) :: step]
            return planes
        planes["Y"] = rows
        chroma = data[first_plane_size : self.stored_size]
        for index, name in enumerate(layout.order):
            pairs = chroma.reshape(self.height_stride // layout.down, -1)
            end = 2 * (self.width // layout.across)
            planes[name] = pairs[: self.height // layout.down, index:end:2]
        return planes

    def crop(self, planes: Planes, window: Window) -> Planes:
        """The part of each of its planes that covers `window`."""
        rows, columns = window
        chroma_window = (
            slice(rows.start // self.layout.down, ceil_div(rows.stop, self.layout.down)),
            slice(columns.start // self.layout.across, ceil_div(columns.stop, self.layout.across)),
        )
        return {
            name: plane[chroma_window if name in "UV" else window] for name, plane in planes.items()
        }

    def uses(self, card: Card, subject: str, *, writes: bool) -> list[Use]:
        return dvpp_uses(card, self.address, self.size, subject, writes=writes)

    def span(self, card: Card, subject: str) -> Span:
        """The image's bytes, once its sizes, strides and memory are seen to agree."""
        layout = self.layout
        has_odd_rows = self.height % layout.down or self.height_stride % layout.down
        if self.width % layout.across or has_odd_rows:
            raise task_error(Mistake.ODD_IMAGE_SIZE, subject, image=self)
        is_too_wide = self.width * layout.pixel_bytes > self.width_stride
        if is_too_wide or self.height > self.height_stride or self.width_stride % layout.across:
            if layout.is_packed:
                raise task_error(Mistake.PACKED_IMAGE_EXCEEDS_STRIDE, subject, image=self)
            raise task_error(Mistake.IMAGE_EXCEEDS_STRIDE, subject, image=self)
        if self.size < self.stored_size:
            raise task_error(Mistake.IMAGE_EXCEEDS_BUFFER, subject, image=self)
        return dvpp_span(card, self.address, self.stored_size, subject)

    def read(self, card: Card, window: Window) -> Planes:
        """The planes of a source image, of which `window` is about to be used."""
        even = self._with_even_sides()
        fits_strides = self.width <= even.width and self.height <= even.height
        span = (even if fits_strides else self).span(card, SOURCE)
        written = span.content
        if isinstance(written, DvppImage) and written.strides != self.strides:
            card.report(Mistake.SOURCE_WITH_OTHER_STRIDES, image=self, written=written)
        else:
            self._check_written(card, span, window)
        return even.planes(span.array)

    def _with_even_sides(self) -> "DvppImage":
        """The image with an odd side rounded up, as far as its stride has room.

        Huawei's samples give VPC a source of odd height, and say that they pass on a 310.
        """
        return replace(
            self,
            width=min(self.width + self.width % self.layout.across, self.width_stride),
            height=min(self.height + self.height % self.layout.down, self.height_stride),
        )

    def _check_written(self, card: Card, span: Span, window: Window) -> None:
        mask = span.unwritten()
        if mask is None:
            return
        planes = self.crop(self.planes(mask), window).values()
        if all(plane.all() for plane in planes):
            card.report(Mistake.UNWRITTEN_PICTURE)
        elif any(plane.any() for plane in planes):
            card.report(Mistake.UNWRITTEN_PIXELS)

    def after_copy(self, target: int, size: int) -> "DvppImage | None":
        """The same image at `target`, if the copy has all of it."""
        return replace(self, address=target) if size >= self.stored_size else None

    def check_reading(self, card: Card, span: Span) -> None:
        layout = self.layout
        row_bytes = self.width * layout.pixel_bytes
        has_chroma_plane = not layout.is_packed and self.format != PixelFormat.GREY
        has_gaps = self.width_stride > row_bytes or (
            has_chroma_plane and self.height_stride > self.height
        )
        if has_gaps and span.size == layout.size(row_bytes, self.height):
            card.report(Mistake.PADDED_IMAGE_READ_AS_DENSE, size=span.size, image=self)
        elif span.size >= self.stored_size:
            self._check_written(card, Span(self.address, self.stored_size, span.block), self.whole)


@dataclass(eq=False)
class PicDesc(Handle):
    """The application's description of an image. The JPEG decoder writes into it too."""

    noun = "picture desc"
    image: DvppImage = field(default_factory=DvppImage)
    ret_code: int = SUCCEEDED
    decoded_strides: tuple[int, int] | None = None  # what the decoder last wrote
    # False from when the decoder overrules the stated strides until the application reads them.
    are_strides_known: bool = True

    def read_strides(self) -> tuple[int, int]:
        """The width and height strides, for the application."""
        self.are_strides_known = True
        return self.image.strides
