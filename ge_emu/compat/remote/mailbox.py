"""The shared memory through which the messages of one call travel, in both directions."""

from __future__ import annotations

from pickle import dumps, loads
from struct import Struct
from typing import Any, Callable, NamedTuple

PICKLE_PROTOCOL = 5  # the newest that Python 3.8 reads
_HEADER = Struct("=QQ")  # where the pickle starts and ends
DATA_START = _HEADER.size


class EncodedValue(NamedTuple):
    """A pickle of plain values, and the large runs of bytes that it names by their offsets."""

    pickle: bytes
    runs: list[memoryview]


class Mailbox:
    """Holds one message: a value, and the news that the sender has for the receiver.

    `resize` gives memory of at least so many bytes, in place of the memory that it gave before.
    """

    def __init__(self, resize: Callable[[int], memoryview]) -> None:
        self._resize = resize
        self.memory = memoryview(b"")

    def write(self, value: EncodedValue, news: object) -> None:
        pickle = dumps((value.pickle, news), PICKLE_PROTOCOL)
        end = DATA_START + sum(map(len, value.runs)) + len(pickle)
        if end > len(self.memory):
            self.memory = self._resize(end)
        start = DATA_START
        for run in value.runs:
            self.memory[start : start + len(run)] = run
            start += len(run)
        self.memory[start:end] = pickle
        _HEADER.pack_into(self.memory, 0, start, end)

    def read(self) -> tuple[bytes, Any]:
        """The value's pickle, and the news."""
        start, end = _HEADER.unpack_from(self.memory)
        return loads(self.memory[start:end])
