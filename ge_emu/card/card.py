"""The card as one process of an application sees it: devices, contexts and handles."""

import contextlib
import itertools
import threading
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

from ge_emu.card.application import Application
from ge_emu.card.errors import AclError, Code, SegmentationFault
from ge_emu.card.handles import Handle
from ge_emu.card.memory import Memory, Span
from ge_emu.card.mistakes import Mistake
from ge_emu.card.reports import CallSite, CardReport, Reporter
from ge_emu.card.scheduler import Scheduler
from ge_emu.card.settings import CardSettings
from ge_emu.card.streams import DeviceContext, Stream, StreamTask, Use, uses_of

if TYPE_CHECKING:
    from ge_emu.card.acl_json import AclJson
    from ge_emu.card.models.faults import TaskFault
    from ge_emu.card.models.loaded_model import LoadedModel

H = TypeVar("H", bound=Handle)
T = TypeVar("T")

# Above every address, so that neither is taken for the other. No number is given out twice.
_handle_numbers = itertools.count(2**60, 64)
_FIRST_DYNAMIC_MODEL_ID = 2**31
_KEPT_FAULTS = 64


class _ThreadState(threading.local):
    call = CallSite("", "", 0)  # the one being served
    context: DeviceContext | None = None
    default_context: DeviceContext | None = None  # of the device that the thread last set
    last_error: CardReport | None = None


class Card:
    """Owns all that one process has on the card: contexts, handles, memory, streams and models.

    A binding uses it only inside `entered`, which holds the lock and names the call site for
    reports. Each thread has its own current context, so a binding must always serve one thread of
    the application on the same thread of its own.
    """

    def __init__(self, settings: CardSettings, application: Application) -> None:
        self.settings = settings
        self.chip = settings.chip
        self.lock = self._new_lock()
        self.thread = _ThreadState()
        self.reporter = Reporter((settings.folder, *settings.outer), application.names_for)
        self.memory = Memory(settings, application, self.reporter)
        self.scheduler = Scheduler(self.lock, application, self.reporter)
        self.handles: dict[int, Handle] = {}
        self.contexts: list[DeviceContext] = []
        self.models: dict[int, LoadedModel] = {}  # by id
        self.acl_json: AclJson | None = None
        self.exception_callback: Callable[[int], object] | None = None
        self.faults: deque[TaskFault] = deque(maxlen=_KEPT_FAULTS)  # that it has been told of
        self.is_initialised = False
        self.is_finalised = False
        self._default_contexts: dict[int, DeviceContext] = {}  # by device
        self._times_set: Counter[int] = Counter()  # by device
        self._static_model_ids = itertools.count(1)
        self._dynamic_model_ids = itertools.count(_FIRST_DYNAMIC_MODEL_ID)

    def _new_lock(self) -> threading.Condition:
        return threading.Condition()

    # Serving a call

    def entered(self, call: CallSite) -> contextlib.AbstractContextManager[None]:
        """A context that holds the lock, and in which reports name `call`."""
        return self._serving(call)

    @contextlib.contextmanager
    def _serving(self, call: CallSite) -> Iterator[None]:
        with self.lock:
            outer = self.thread.call
            self.thread.call = call
            try:
                yield
            finally:
                self.thread.call = outer

    def unlocked(self, work: Callable[[], T]) -> T:
        """Do slow work, and let other threads use the card meanwhile.

        It is no context manager, since Ctrl-C inside one's `__enter__` would leave the lock off.
        """
        try:
            self.lock.release()
            return work()
        finally:
            self.lock.acquire()

    @property
    def call(self) -> CallSite:
        """The call that this thread is serving."""
        return self.thread.call

    def report(self, mistake: Mistake, subject: Hashable = "", /, **fields: object) -> None:
        """Report a mistake of the current call, for which a card returns no error."""
        self.reporter.report(self.call, mistake, subject, **fields)

    def record_failure(self, error: AclError) -> None:
        """Keep the current call's failure as the thread's last, and report it unless quiet."""
        report = CardReport.of_error(self.call, error)
        self.thread.last_error = report
        if not error.is_quiet:
            self.reporter.add(report)

    def take_last_error(self) -> CardReport | None:
        """Return the calling thread's last failure, and forget it."""
        report = self.thread.last_error
        self.thread.last_error = None
        return report

    # Start and end

    def initialise(self, acl_json: "AclJson | None") -> None:
        self.acl_json = acl_json
        self.is_initialised = True
        self.is_finalised = False

    def finalise(self) -> None:
        self.acl_json = None
        self.is_initialised = False
        self.is_finalised = True

    def end(self) -> None:
        """Make the reports that had to wait, as the process ends."""
        with self.entered(self.call):
            self.memory.check_views()
            for model in self.models.values():
                model.output_reads.check(self.reporter)
            self.memory.log.mark_ended()
            if not self.settings.folder:  # there is no `exec` to list them
                for leak in self.memory.log.leaks():
                    self.reporter.add(leak)

    def close(self, call: CallSite) -> None:
        """End the card, and give the host its memory back, in a process that goes on."""
        self.end()
        with self.entered(call):
            self.memory.close(call)
            self.scheduler.subscribed.clear()

    # Addresses

    def span(self, address: int, size: int, subject: str) -> Span:
        """The checked bytes at `address`. `subject` names them in a report."""
        return self.memory.span(self.call, address, size, subject)

    def clipped_span(self, address: int, size: int, subject: str) -> Span:
        """The checked bytes at `address`, less an overrun that a card lets pass."""
        return self.memory.clipped_span(self.call, address, size, subject)

    def idle_span(self, address: int, size: int, subject: str, *, writes: bool) -> Span:
        """The checked bytes for a use that happens at once, and not on a stream."""
        span = self.span(address, size, subject)
        self.check_idle(uses_of(span, subject, writes=writes))
        return span

    def host_span(self, address: int, size: int, subject: str, *, is_read: bool = True) -> Span:
        """The checked bytes that the CPU is about to read, or else to get a view of."""
        span = self.span(address, size, subject)
        if span.is_on_device and not self.settings.is_board:
            self.report(Mistake.CPU_TOUCHES_DEVICE_MEMORY, subject)
            raise SegmentationFault(subject)
        if is_read:
            self.check_idle(uses_of(span, subject, writes=False))
        return span

    def check_idle(self, uses: Sequence[Use]) -> None:
        """Report each of these immediate uses that races with queued work."""
        for use in uses:
            self.scheduler.check_idle(self.call, use)

    def check_reading(self, span: Span) -> None:
        """Report a mistake in bytes that the application is about to look at."""
        content = span.content
        if content:
            content.check_reading(self, span)
        else:
            self.check_written(span)

    def check_written(self, span: Span) -> None:
        """Report a read of which no byte has been written, and which no queued task may write."""
        block = span.block
        if block and not block.pending and span.size:
            mask = span.unwritten()
            if mask is not None and mask.all():
                self.report(Mistake.UNWRITTEN_BLOCK, block.allocated_by, block=block)

    # Handles

    def register(self, thing: Handle, must_be_freed: bool = True) -> int:
        """Give `thing` a handle, and return that."""
        thing.handle = next(_handle_numbers)
        if must_be_freed:
            thing.allocation = self.memory.reserve(self.call, thing.noun, None, 0)
        self.handles[thing.handle] = thing
        return thing.handle

    def find(self, kind: type[H], handle: int) -> H:
        """The live object of this type that `handle` stands for."""
        thing = self.handles.get(handle)
        if isinstance(thing, kind):
            return thing
        if not handle:
            raise AclError(Code.INVALID_PARAM, Mistake.NULL_HANDLE, kind.noun)
        if thing is None:
            raise AclError(Code.INVALID_PARAM, Mistake.STALE_HANDLE, kind.noun)
        raise AclError(
            Code.INVALID_PARAM, Mistake.HANDLE_OF_OTHER_TYPE, kind.noun, found=thing.noun
        )

    def unregister(self, *things: Handle) -> None:
        """End these objects' handles."""
        for thing in things:
            if self.handles.pop(thing.handle, None) and thing.allocation:
                self.memory.release(thing.allocation)

    def new_model_id(self, is_dynamic: bool) -> int:
        """The next id. As on a card, models with open shapes are counted apart."""
        return next(self._dynamic_model_ids if is_dynamic else self._static_model_ids)

    # Devices and contexts

    def check_device(self, device: int) -> None:
        count = self.settings.devices
        if not 0 <= device < count:
            raise AclError(Code.INVALID_DEVICE, Mistake.NO_SUCH_DEVICE, device=device, count=count)

    def set_device(self, device: int) -> None:
        """Make the device's default context this thread's, creating it if need be."""
        if device not in self._default_contexts:
            self._default_contexts[device] = self.create_context(device)
        self._times_set[device] += 1
        self.thread.context = self._default_contexts[device]
        self.thread.default_context = self._default_contexts[device]

    def reset_device(self, device: int) -> None:
        """Undo one `set_device`. The last reset destroys the default context."""
        self.check_device(device)
        if not self._times_set[device]:
            mistake = Mistake.DEVICE_NOT_SET
            raise AclError(Code.CONTEXT_RELEASE, mistake, is_quiet=True, device=device)
        self._times_set[device] -= 1
        if not self._times_set[device]:
            self._end_context(self._default_contexts.pop(device))

    def context_if_any(self) -> DeviceContext | None:
        """The calling thread's context or, if that is destroyed, its default one; or None."""
        for context in (self.thread.context, self.thread.default_context):
            if context and not context.is_destroyed:
                return context
        return None

    def require_context(self) -> DeviceContext:
        """The calling thread's context, for a call that needs one."""
        if context := self.context_if_any():
            return context
        if self.thread.context:
            raise AclError(Code.CONTEXT_NULL, Mistake.CURRENT_CONTEXT_DESTROYED)
        if self.contexts:
            raise AclError(Code.CONTEXT_NULL, Mistake.NO_CONTEXT_IN_THREAD)
        raise AclError(Code.CONTEXT_NULL, Mistake.NO_CONTEXT)

    def probe_context(self) -> DeviceContext:
        """The calling thread's context, for a call that asks whether there is one."""
        if context := self.context_if_any():
            return context
        raise AclError(Code.CONTEXT_NULL, Mistake.NO_CONTEXT_TO_GET, is_quiet=True)

    def create_context(self, device: int) -> DeviceContext:
        """A new context, which becomes this thread's."""
        self.check_device(device)
        context = DeviceContext(device)
        self.thread.context = context
        self.register(context, must_be_freed=False)
        self.contexts.append(context)
        return context

    def set_context(self, context: DeviceContext) -> None:
        if context.is_destroyed:  # applications set it ahead of their clean-up, however late
            raise AclError(Code.CONTEXT_NULL, Mistake.DESTROYED_CONTEXT_SET, is_quiet=True)
        self.thread.context = context

    def destroy_context(self, context: DeviceContext) -> None:
        """Destroy a context that the application created."""
        if context.is_destroyed or context is self._default_contexts.get(context.device):
            raise AclError(Code.RT_PARAM_INVALID, Mistake.CONTEXT_NOT_DESTROYABLE, is_quiet=True)
        self._end_context(context)

    def _end_context(self, context: DeviceContext) -> None:
        for stream in context.streams[::-1]:
            self.end_stream(stream)
        if context.is_destroyed:  # by another thread, while this one waited for a stream
            return
        context.is_destroyed = True
        self.contexts.remove(context)
        for model in self.models.values():
            if model.context is context and model.allocation:
                self.memory.log.reclaim(model.allocation)
        if all(other.device != context.device for other in self.contexts):
            self.memory.reset_device(context.device, self.call)

    def check_context(self, owner: DeviceContext | None, noun: str, code: Code) -> None:
        """Fail unless the thread has a context, and that is `owner`. None stands for any."""
        current = self.require_context()
        if owner is None or owner is current:
            return
        mistake = Mistake.OF_DESTROYED_CONTEXT if owner.is_destroyed else Mistake.OF_OTHER_CONTEXT
        raise AclError(code, mistake, noun)

    def check_clean_up(
        self, owner: DeviceContext | None = None, noun: str = "", code: Code = Code.CONTEXT_NULL
    ) -> AclError | None:
        """Do `check_context` for a call that cleans up, unless the context has gone.

        A call after that fails on a card, but does no harm. So this returns its quiet error, which
        the caller raises once it has cleaned up.
        """
        has_context = self.context_if_any() is not None
        is_late = (
            not self.contexts
            or (self.thread.context is not None and not has_context)
            or (owner is not None and owner.is_destroyed)
        )
        if not is_late:
            self.check_context(owner, noun, code)
            return None
        late_code = code if has_context else Code.CONTEXT_NULL
        return AclError(late_code, Mistake.CLEAN_UP_AFTER_CONTEXT, is_quiet=True)

    # Streams

    def stream(self, handle: int) -> Stream:
        """The current context's stream with this handle. 0 stands for its default stream."""
        context = self.require_context()
        if not handle:
            return context.default_stream
        stream = self.find(Stream, handle)
        self.check_context(stream.context, Stream.noun, Code.STREAM_CONTEXT)
        return stream

    def submit(
        self, stream: Stream, work: Callable[[], object], uses: Sequence[Use], failure_code: Code
    ) -> StreamTask:
        """Queue work. Its reports will name the current call, and not the one that waits."""
        call = self.call

        def run() -> None:
            outer = self.thread.call
            self.thread.call = call
            try:
                work()
            finally:
                self.thread.call = outer

        return self.scheduler.submit(StreamTask(stream, call, run, uses, failure_code))

    def end_stream(self, stream: Stream) -> None:
        """Finish a stream's work and callbacks, and take it from its context."""
        self.scheduler.drain(stream)
        self.scheduler.unsubscribe(stream)
        if stream in stream.context.streams:
            stream.context.streams.remove(stream)
