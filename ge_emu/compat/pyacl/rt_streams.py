"""`acl.rt`: streams, events and callbacks."""

from ge_emu.card import synchronisation
from ge_emu.card.card import Card
from ge_emu.card.streams import Stream
from ge_emu.card.synchronisation import StreamEvent
from ge_emu.compat.pyacl.callbacks import as_callback
from ge_emu.compat.pyacl.calls import RT, Unsigned

ACL_EVENT_RECORDED_STATUS_NOT_READY = 0
ACL_EVENT_RECORDED_STATUS_COMPLETE = 1
# A stream's status has the opposite numbers, and so has an event's in the older call.
ACL_STATUS_COMPLETE = 0
ACL_STATUS_NOT_READY = 1


@RT.call(on_error=0)
def create_stream(card: Card) -> int:
    return synchronisation.create_stream(card)


@RT.call(on_error=0)
def create_stream_with_config(card: Card, priority: int, flags: int) -> int:
    """Create a stream. Its priority and flags have no effect here."""
    return synchronisation.create_stream(card)


@RT.call(cleans_up=True)
def destroy_stream(card: Card, stream: Stream) -> None:
    synchronisation.destroy_stream(card, stream)


@RT.call(cleans_up=True)
def destroy_stream_force(card: Card, stream: Stream) -> None:
    synchronisation.destroy_stream(card, stream, drops_work=True)


@RT.call(on_error=0)
def stream_query(card: Card, stream: Unsigned) -> int:
    is_complete = synchronisation.poll_stream(card, stream)
    return ACL_STATUS_COMPLETE if is_complete else ACL_STATUS_NOT_READY


@RT.call(cleans_up=True)
def synchronize_stream(card: Card, stream: Unsigned) -> None:
    synchronisation.synchronise_stream(card, stream)


@RT.call()
def synchronize_stream_with_timeout(card: Card, stream: Unsigned, milliseconds: int) -> None:
    synchronisation.synchronise_stream(card, stream, milliseconds)


@RT.call(cleans_up=True)
def synchronize_device(card: Card) -> None:
    synchronisation.synchronise_device(card)


@RT.call(on_error=0)
def create_event(card: Card) -> int:
    return synchronisation.create_event(card)


@RT.call(on_error=0)
def create_event_with_flag(card: Card, flag: int) -> int:
    """Create an event. Every event here can be both waited for and timed, whatever its flag."""
    return synchronisation.create_event(card)


@RT.call(cleans_up=True)
def destroy_event(card: Card, event: StreamEvent) -> None:
    card.unregister(event)


@RT.call()
def record_event(card: Card, event: StreamEvent, stream: Unsigned) -> None:
    synchronisation.record_event(card, event, stream)


@RT.call()
def reset_event(card: Card, event: StreamEvent, stream: Unsigned) -> None:
    synchronisation.reset_event(card, event, stream)


@RT.call()
def stream_wait_event(card: Card, stream: Unsigned, event: StreamEvent) -> None:
    synchronisation.queue_wait(card, stream, event)


@RT.call()
def synchronize_event(card: Card, event: StreamEvent) -> None:
    synchronisation.synchronise_event(card, event)


@RT.call()
def synchronize_event_with_timeout(card: Card, event: StreamEvent, milliseconds: int) -> None:
    synchronisation.synchronise_event(card, event, milliseconds)


@RT.call(on_error=0)
def query_event(card: Card, event: StreamEvent) -> int:
    return ACL_STATUS_COMPLETE if synchronisation.poll_event(card, event) else ACL_STATUS_NOT_READY


@RT.call(on_error=0)
def query_event_status(card: Card, event: StreamEvent) -> int:
    if synchronisation.poll_event(card, event):
        return ACL_EVENT_RECORDED_STATUS_COMPLETE
    return ACL_EVENT_RECORDED_STATUS_NOT_READY


@RT.call(on_error=0)
def event_elapsed_time(card: Card, start: StreamEvent, end: StreamEvent) -> float:
    return synchronisation.elapsed_milliseconds(start, end)


@RT.call()
def subscribe_report(card: Card, thread: Unsigned, stream: Unsigned) -> None:
    synchronisation.subscribe(card, thread, stream)


@RT.call(cleans_up=True)
def unsubscribe_report(card: Card, thread: Unsigned, stream: Unsigned) -> None:
    synchronisation.unsubscribe(card, thread, stream)


@RT.call(cleans_up=True)
def process_report(card: Card, milliseconds: int) -> None:
    synchronisation.run_callbacks(card, milliseconds)


@RT.call()
def launch_callback(
    card: Card, callback: object, argument: object, block_type: int, stream: Unsigned
) -> None:
    synchronisation.launch_callback(card, as_callback(card, callback), argument, block_type, stream)
