"""The calls that create and wait for streams, events and callbacks.

A `stream_handle` of 0 stands for the current context's default stream.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from ge_emu.card.callbacks import Callback, call_back
from ge_emu.card.card import Card
from ge_emu.card.errors import AclError, Code
from ge_emu.card.handles import Handle
from ge_emu.card.mistakes import Mistake
from ge_emu.card.streams import CallbackMode, Stream, StreamTask

NO_TIMEOUT = -1
_LONGEST_TIMEOUT = 2**31  # milliseconds


def create_stream(card: Card) -> int:
    context = card.require_context()
    stream = Stream(context)
    context.streams.append(stream)
    return card.register(stream)


def destroy_stream(card: Card, stream: Stream, *, drops_work: bool = False) -> None:
    """Destroy a stream once its work is done, unless it `drops_work`."""
    late_error = card.check_clean_up(stream.context, Stream.noun, Code.STREAM_CONTEXT)
    if drops_work:
        card.scheduler.discard(stream)
    card.end_stream(stream)
    card.unregister(stream)
    if late_error:
        raise late_error


def synchronise_stream(card: Card, stream_handle: int, milliseconds: int = NO_TIMEOUT) -> None:
    _synchronise(card, [_stream_in_clean_up(card, stream_handle)], _seconds(milliseconds))


def poll_stream(card: Card, stream_handle: int) -> bool:
    """Whether all its work is done. This moves the work on, since a poller never synchronises."""
    tasks = card.stream(stream_handle).tasks
    return not tasks or card.scheduler.advance(tasks[-1]) is None


def synchronise_device(card: Card) -> None:
    """Wait for the streams of every context on the current device."""
    device = _stream_in_clean_up(card, 0).context.device
    contexts = [context for context in card.contexts if context.device == device]
    _synchronise(card, [stream for context in contexts for stream in context.streams], None)


def _synchronise(card: Card, streams: Sequence[Stream], seconds: float | None) -> None:
    """Drain the streams, and raise the first failure of their tasks."""
    failures = []
    for stream in streams:
        card.scheduler.drain(stream, seconds)
        if stream.failure:
            failures.append(stream.failure)
        stream.failure = None
    if failures:
        raise failures[0].quietly()  # each was reported as it happened


def _stream_in_clean_up(card: Card, stream_handle: int) -> Stream:
    """The stream for a call that applications also make as they clean up, perhaps too late."""
    owner = card.find(Stream, stream_handle).context if stream_handle else None
    late_error = card.check_clean_up(owner, Stream.noun, Code.STREAM_CONTEXT)
    if late_error:
        raise late_error
    return card.stream(stream_handle)


def _seconds(milliseconds: int) -> float | None:
    """A timeout in seconds, or None for no timeout."""
    if milliseconds == NO_TIMEOUT:
        return None
    if milliseconds <= 0:
        raise AclError(Code.INVALID_PARAM, Mistake.BAD_TIMEOUT, milliseconds=milliseconds)
    return min(milliseconds, _LONGEST_TIMEOUT) / 1000


@dataclass(eq=False)
class StreamEvent(Handle):
    """A point in a stream, for which a thread or another stream can wait."""

    noun = "event"
    record: StreamTask | None = None  # the task that marks the point

    @property
    def reached_at(self) -> float | None:
        """The time at which the stream got there, or None if it has not."""
        return self.record.ended_at if self.record else None


def create_event(card: Card) -> int:
    card.require_context()
    return card.register(StreamEvent())


def record_event(card: Card, event: StreamEvent, stream_handle: int) -> None:
    event.record = card.scheduler.submit(StreamTask(card.stream(stream_handle), card.call))


def reset_event(card: Card, event: StreamEvent, stream_handle: int) -> None:
    card.stream(stream_handle)  # for its checks
    event.record = None


def queue_wait(card: Card, stream_handle: int, event: StreamEvent) -> None:
    """Make the stream's later tasks wait for the event, as it is recorded now."""
    card.scheduler.submit(StreamTask(card.stream(stream_handle), card.call, awaited=event.record))


def synchronise_event(card: Card, event: StreamEvent, milliseconds: int = NO_TIMEOUT) -> None:
    card.require_context()
    seconds = _seconds(milliseconds)
    record = event.record
    if record:
        card.scheduler.wait(record, seconds)
        if record.stream.failure:
            raise record.stream.failure.quietly()


def poll_event(card: Card, event: StreamEvent) -> bool:
    """Whether the event is complete. This moves the work on, since a poller never synchronises."""
    return event.record is None or card.scheduler.advance(event.record) is None


def elapsed_milliseconds(start: StreamEvent, end: StreamEvent) -> float:
    """The time between two events on this host, which says nothing of a card's."""
    if start.reached_at is None or end.reached_at is None:
        raise AclError(Code.EVENT_NOT_COMPLETE, Mistake.EVENTS_NOT_COMPLETE)
    return 1000 * (end.reached_at - start.reached_at)


def subscribe(card: Card, thread: int, stream_handle: int) -> None:
    """Make `thread` the one that runs the stream's callbacks."""
    stream = card.stream(stream_handle)
    if stream.subscriber is not None:
        raise AclError(Code.STREAM_SUBSCRIBE, Mistake.ALREADY_SUBSCRIBED)
    card.scheduler.subscribe(stream, thread)


def unsubscribe(card: Card, thread: int, stream_handle: int) -> None:
    stream = _stream_in_clean_up(card, stream_handle)
    if stream.subscriber != thread:
        is_harmless = stream.subscriber is None
        raise AclError(Code.THREAD_SUBSCRIBE, Mistake.OTHER_THREAD_SUBSCRIBED, is_quiet=is_harmless)
    card.scheduler.unsubscribe(stream)


def launch_callback(
    card: Card, callback: Callback, argument: object, block_type: int, stream_handle: int
) -> None:
    """Queue a callback. The subscribed thread will call it, with the card unlocked."""
    if block_type not in (CallbackMode.NON_BLOCKING, CallbackMode.BLOCKING):
        raise AclError(Code.INVALID_PARAM, Mistake.NO_SUCH_BLOCK_TYPE, block_type=block_type)
    stream = card.stream(stream_handle)
    if stream.subscriber is None:
        raise AclError(Code.STREAM_NOT_SUBSCRIBED, Mistake.NO_THREAD_SUBSCRIBED)
    mode = CallbackMode(block_type)
    run = partial(call_back, card, card.call, callback, argument)
    card.scheduler.submit(
        StreamTask(stream, card.call, run, failure_code=Code.REPORT_TIMEOUT, callback_mode=mode)
    )


def run_callbacks(card: Card, milliseconds: int) -> None:
    """Run this thread's callbacks that are due, after waiting so long for the first."""
    card.scheduler.run_callbacks(_seconds(milliseconds), card.unlocked)
