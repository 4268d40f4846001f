"""The Python objects whose addresses an application has taken.

pyACL keeps no reference to them. We do, for a while: an object that we alone hold would be gone on
a card, and a later use of its address is then a report and not a crash.
"""

import bisect
from dataclasses import dataclass
from typing import Protocol

from ge_emu.card.content import HostBuffer

# Dead objects are swept out each time that this many more bytes have been registered. Each object
# counts for a little more than its size, and each one that stays puts the next sweep off a little.
_BYTES_BETWEEN_SWEEPS = 2**22
_OVERHEAD_BYTES = 2**14
_DELAY_BYTES = 2**12


class BufferOwner(Protocol):
    """Keeps one object of the application alive."""

    @property
    def is_dead(self) -> bool:
        """Whether nothing else does."""


@dataclass(eq=False)
class PythonBuffer(HostBuffer):
    """A `bytes`, or an array that owns its memory."""

    owner: BufferOwner
    was_used: bool = False  # whether a call has been given its address

    @property
    def is_dead(self) -> bool:
        return self.owner.is_dead


@dataclass
class _Quota:
    """How many more dead objects a sweep keeps, and how many more of their bytes."""

    count: int
    size: int

    def admits(self, size: int) -> bool:
        """Whether there is any room left. The object is counted either way."""
        has_room = self.count > 0 and self.size > 0
        self.count -= 1
        self.size -= size
        return has_room


class HostBuffers:
    """Keeps every such object that the application holds, and the newest of those that it drops."""

    def __init__(self) -> None:
        self._buffers: dict[int, PythonBuffer] = {}  # by start, the oldest first
        self._starts: list[int] = []  # sorted
        self._bytes_until_sweep = _BYTES_BETWEEN_SWEEPS

    def register(self, buffer: PythonBuffer) -> None:
        earlier = self._buffers.pop(buffer.start, None)
        if earlier is None:
            bisect.insort(self._starts, buffer.start)
        else:
            # A view may still hold the earlier record. A second record would be one more reference
            # to the object, which would then never look dead.
            earlier.owner = buffer.owner
            earlier.call = buffer.call
            earlier.content = buffer.content
        self._buffers[buffer.start] = earlier or buffer
        self._bytes_until_sweep -= buffer.size + _OVERHEAD_BYTES
        if self._bytes_until_sweep < 0:
            self._sweep()

    def owner_at(self, start: int) -> BufferOwner | None:
        buffer = self._buffers.get(start)
        return buffer.owner if buffer else None

    def use(self, address: int) -> PythonBuffer | None:
        """The buffer that holds `address`, now marked as used; or None."""
        index = bisect.bisect(self._starts, address)
        buffer = self._buffers.get(self._starts[index - 1]) if index else None
        if buffer is None or address >= buffer.start + buffer.size:
            return None
        buffer.was_used = True
        return buffer

    def _sweep(self) -> None:
        """Drop the older dead objects. More stay of those whose address has yet to be used."""
        used_quota = _Quota(count=4, size=2**24)
        unused_quota = _Quota(count=256, size=2**28)
        for buffer in reversed(list(self._buffers.values())):
            quota = used_quota if buffer.was_used else unused_quota
            if buffer.is_dead and not quota.admits(buffer.size):
                self._buffers.pop(buffer.start, None)
        self._starts = sorted(self._buffers)
        self._bytes_until_sweep = _BYTES_BETWEEN_SWEEPS + _DELAY_BYTES * len(self._buffers)
