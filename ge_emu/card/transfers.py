"""The calls that allocate, free, copy and fill memory."""

import enum
from collections.abc import Callable, Sequence

import numpy as np

from ge_emu.card.card import Card
from ge_emu.card.errors import AclError, Code
from ge_emu.card.memory import MemoryKind, Span
from ge_emu.card.mistakes import Mistake
from ge_emu.card.streams import Stream, Use, uses_of

# What reports call the two ends of a copy, or of a DVPP operation.
SOURCE = "the source"
DESTINATION = "the destination"
_MEMORY_ATTRIBUTES = 18  # the members of aclrtMemAttr


class CopyKind(enum.IntEnum):
    """The direction that a copy states. The addresses decide the real one."""

    HOST_TO_HOST = 0
    HOST_TO_DEVICE = 1
    DEVICE_TO_HOST = 2
    DEVICE_TO_DEVICE = 3
    DEFAULT = 4
    HOST_TO_BUFFER_TO_DEVICE = 5


class _Place(enum.Enum):
    """Where one end of a copy lies. The value is what a report calls it."""

    DEVICE = "device memory"
    PINNED = "pinned host memory"
    PLAIN = "plain host memory"

    @classmethod
    def of(cls, span: Span) -> "_Place":
        if span.block is None:
            return cls.PLAIN
        return cls.DEVICE if span.is_on_device else cls.PINNED


_COPY_KINDS = frozenset(CopyKind)
# Whether each kind says that its source is on a device, and whether its destination is.
_DIRECTIONS = {
    CopyKind.HOST_TO_HOST: (False, False),
    CopyKind.HOST_TO_DEVICE: (False, True),
    CopyKind.DEVICE_TO_HOST: (True, False),
    CopyKind.DEVICE_TO_DEVICE: (True, True),
}


def allocate(card: Card, kind: MemoryKind, size: int) -> int:
    """Allocate a block for the current context's device, and return its address."""
    return card.memory.allocate(card.call, kind, card.require_context().device, size).address


def free(card: Card, kind: MemoryKind, address: int) -> None:
    block = card.memory.block_to_free(kind, address)
    late_error = card.check_clean_up()
    use = Use(block, "this block", writes=True, start=block.address, end=block.end)
    card.scheduler.check_idle(card.call, use, is_freeing=True)
    card.memory.free(block, card.call)
    if late_error:
        raise late_error


def memory_info(card: Card, attribute: int) -> tuple[int, int]:
    """The free and the total bytes of the current device. Every attribute gives the same."""
    if not 0 <= attribute < _MEMORY_ATTRIBUTES:
        raise AclError(Code.INVALID_PARAM, Mistake.NO_SUCH_MEMORY_ATTRIBUTE, attribute=attribute)
    return card.memory.free_bytes(card.require_context().device), card.settings.memory_bytes


def copy(card: Card, target: int, limit: int, source: int, count: int, kind: int) -> None:
    """Copy `count` bytes at once. `limit` is the room that the application states for `target`."""
    if not count:
        return
    card.require_context()
    _check_kind(kind)
    _check_count(count, limit)
    source_span = card.clipped_span(source, count, SOURCE)
    target_span = card.clipped_span(target, count, DESTINATION)
    card.check_idle(uses_of(source_span, SOURCE, writes=False))
    card.check_idle(uses_of(target_span, DESTINATION, writes=True))
    _copy_bytes(card, target_span, source_span)


def copy_async(
    card: Card, target: int, limit: int, source: int, count: int, kind: int, stream_handle: int
) -> None:
    """Queue a copy on a stream."""
    if not count:
        return
    _check_kind(kind)
    _check_count(count, limit)
    stream = card.stream(stream_handle)

    def spans() -> tuple[Span, Span]:
        """Check both ends. The copy does so again, since one may be freed by then."""
        target_span = card.clipped_span(target, count, DESTINATION)
        return target_span, card.clipped_span(source, count, SOURCE)

    target_span, source_span = spans()
    if not card.settings.is_board:
        _check_direction(CopyKind(kind), _Place.of(source_span), _Place.of(target_span))
    uses = uses_of(target_span, DESTINATION, writes=True, overwrites=True)
    uses += uses_of(source_span, SOURCE, writes=False)
    is_pinned = target_span.block is not None and source_span.block is not None
    _submit(card, stream, lambda: _copy_bytes(card, *spans()), uses, is_pinned)


def fill(card: Card, target: int, limit: int, value: int, count: int) -> None:
    """Set `count` bytes to `value` at once."""
    if not count:
        return
    card.require_context()
    _check_count(count, limit)
    span = card.clipped_span(target, count, DESTINATION)
    card.check_idle(uses_of(span, DESTINATION, writes=True))
    _fill_bytes(span, value)


def fill_async(
    card: Card, target: int, limit: int, value: int, count: int, stream_handle: int
) -> None:
    """Queue a fill on a stream."""
    if not count:
        return
    _check_count(count, limit)
    stream = card.stream(stream_handle)

    def work() -> None:
        _fill_bytes(card.clipped_span(target, count, DESTINATION), value)

    span = card.clipped_span(target, count, DESTINATION)
    _submit(card, stream, work, uses_of(span, DESTINATION, writes=True), span.block is not None)


def _check_direction(kind: CopyKind, source: _Place, target: _Place) -> None:
    """Refuse a queued copy whose kind a PCIe card does not take for these two ends.

    The runtime corrects the kind if it knows both ends. It does not know plain memory, so there it
    believes the kind, unless that contradicts the other end.
    """
    ends = source, target
    direction = source is _Place.DEVICE, target is _Place.DEVICE
    is_wrong = False
    if kind is CopyKind.HOST_TO_BUFFER_TO_DEVICE:
        is_wrong = direction != _DIRECTIONS[CopyKind.HOST_TO_DEVICE]
    elif kind is not CopyKind.DEFAULT and _Place.PLAIN in ends:
        sides = zip(ends, direction, _DIRECTIONS[kind])
        is_wrong = any(end is not _Place.PLAIN and real != said for end, real, said in sides)
        direction = _DIRECTIONS[kind]
    if is_wrong:
        raise AclError(
            Code.RT_PARAM_INVALID,
            Mistake.WRONG_COPY_KIND,
            kind=int(kind),
            source=source.value,
            target=target.value,
        )
    if not any(direction):
        raise AclError(Code.RT_FEATURE_UNSUPPORTED, Mistake.HOST_COPY_ON_STREAM)


def _check_kind(kind: int) -> None:
    if kind not in _COPY_KINDS:
        raise AclError(Code.INVALID_PARAM, Mistake.NO_SUCH_COPY_KIND, kind=kind)


def _check_count(count: int, limit: int) -> None:
    if count > limit:
        raise AclError(Code.RT_PARAM_INVALID, Mistake.COUNT_ABOVE_LIMIT, count=count, limit=limit)


def _submit(
    card: Card, stream: Stream, work: Callable[[], None], uses: Sequence[Use], is_pinned: bool
) -> None:
    """Queue a transfer. Wait for it if memory is unpinned, as a device cannot come back to that."""
    task = card.submit(stream, work, uses, Code.COPY_FAILED)
    if not is_pinned:
        card.scheduler.wait(task)


def _copy_bytes(card: Card, target: Span, source: Span) -> None:
    """Copy what both ends hold. Past a source's end, a card would copy whatever lies there."""
    size = min(source.size, target.size)
    if source.is_on_device and not target.is_on_device:
        card.check_reading(source)
    content = source.content
    target.write(source.array[:size])
    if size < target.size:
        target.forget_from(size)
    target.set_content(content.after_copy(target.address, size) if content else None)


def _fill_bytes(span: Span, value: int) -> None:
    span.write(np.broadcast_to(np.uint8(value % 256), span.size))
    span.set_content(None)
