"""Contexts, their streams, and the tasks that wait on a stream."""

import enum
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from ge_emu.card.errors import AclError, Code
from ge_emu.card.handles import Handle
from ge_emu.card.memory import MemoryBlock, Span
from ge_emu.card.reports import CallSite


class DeviceContext(Handle):
    """A context, which owns streams and loaded models on one device."""

    noun = "context"

    def __init__(self, device: int) -> None:
        self.device = device
        self.default_stream = Stream(self)
        self.streams = [self.default_stream]
        self.is_destroyed = False


@dataclass(eq=False)
class Stream(Handle):
    """A queue of tasks, which run in order. Only the `Scheduler` adds and removes them."""

    noun = "stream"
    context: DeviceContext
    tasks: deque["StreamTask"] = field(default_factory=deque)
    callbacks: deque["StreamTask"] = field(default_factory=deque)  # those among the tasks
    submitted: int = 0  # how many tasks it has been given
    # For each other stream, the number of its last task that a new task here waits for.
    follows: dict["Stream", int] = field(default_factory=dict)
    is_busy: bool = False  # with its first task
    failure: AclError | None = None  # the first since the last synchronise
    subscriber: int | None = None  # the thread that runs its callbacks


class Resource(Protocol):
    """A block or a model: something that tasks use, and that knows its queued uses."""

    pending: dict[Stream, deque["QueuedUse"]]


@dataclass(eq=False)
class Use:
    """A read or a write of a block's bytes from `start` to `end`, or a run of a model."""

    resource: Resource
    subject: str  # what a report calls it
    writes: bool
    start: int = 0
    end: int = 1
    overwrites: bool = False  # it writes every one of its bytes
    checksum: int | None = None  # of its bytes when it was queued, if the CPU could change them

    def clashes(self, other: "Use") -> bool:
        """Whether the order of two uses of one resource matters."""
        return (self.writes or other.writes) and self.start < other.end and other.start < self.end

    def current_checksum(self) -> int:
        assert isinstance(self.resource, MemoryBlock)
        return zlib.crc32(self.resource.view(self.start, self.end - self.start).data)


def uses_of(span: Span, subject: str, *, writes: bool, overwrites: bool = False) -> list[Use]:
    """The one use of a span, or none if it lies in no block. Only blocks are tracked."""
    if span.block is None:
        return []
    return [Use(span.block, subject, writes, span.address, span.address + span.size, overwrites)]


class CallbackMode(enum.IntEnum):
    """Whether a stream's later tasks wait for a callback. The numbers are AscendCL's."""

    NON_BLOCKING = 0
    BLOCKING = 1


def do_nothing() -> None:
    """Stand in for the work of a task that only marks a point in its stream."""


@dataclass(eq=False)
class StreamTask:
    """Work on a stream: a copy, a model's run, a DVPP operation, an event or a callback."""

    stream: Stream
    call: CallSite  # that queued it
    run: Callable[[], object] = do_nothing
    uses: Sequence[Use] = ()
    failure_code: Code = Code.COPY_FAILED  # what the synchronise returns if it fails
    awaited: "StreamTask | None" = None  # an event's record, which must end first
    callback_mode: CallbackMode | None = None  # None unless it is a callback
    number: int = 0  # within its stream, from 1
    follows: dict[Stream, int] = field(default_factory=dict)  # its stream's, when it was queued
    thread: int | None = None  # that runs it
    ended_at: float | None = None

    @property
    def is_blocking_callback(self) -> bool:
        return self.callback_mode is CallbackMode.BLOCKING

    def is_after(self, other: "StreamTask") -> bool:
        """Whether `other` is this task, or is sure to end before this one starts."""
        if other.stream is self.stream:
            return other.number <= self.number
        return other.number <= self.follows.get(other.stream, 0)


class QueuedUse(NamedTuple):
    """A use by a task that has not yet ended."""

    task: StreamTask
    use: Use
