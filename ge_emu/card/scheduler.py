"""Runs the streams' tasks, but only once something waits for them.

There are no worker threads. The thread that synchronises, or that asks for its callbacks, does the
work. So a result that the application has not waited for is never there, on every run.
"""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator

from ge_emu.base.errors import GeError
from ge_emu.card import pages
from ge_emu.card.application import Application
from ge_emu.card.errors import AclError, Code
from ge_emu.card.memory import MemoryBlock
from ge_emu.card.mistakes import Mistake
from ge_emu.card.reports import CallSite, CardReport, Reporter
from ge_emu.card.streams import QueuedUse, Stream, StreamTask, Use, do_nothing

# Seconds for which a live thread may leave a callback waiting, and a stream with it.
PATIENCE = 10.0
_POLL_SECONDS = 0.02
# What each reason for a stuck callback is reported as, if its stream is being unsubscribed.
_ON_UNSUBSCRIBING = {
    Mistake.SUBSCRIBER_WAITS: Mistake.UNSUBSCRIBED_WHILE_WAITING,
    Mistake.SUBSCRIBER_ENDED: Mistake.UNSUBSCRIBED_AFTER_END,
    Mistake.SUBSCRIBER_IDLE: Mistake.UNSUBSCRIBED_WHILE_IDLE,
}

Unlocked = Callable[[Callable[[], object]], object]  # calls a function with the lock released


class Scheduler:
    """Owns the order of all streams' tasks, and reports uses of memory that race with them.

    Every method is called with the card's lock held. A wait for a callback that cannot come is a
    report, and not a hang. A task that Ctrl-C interrupts stays queued for the next wait.
    """

    def __init__(
        self, lock: threading.Condition, application: Application, reporter: Reporter
    ) -> None:
        self._lock = lock
        self._application = application
        self._reporter = reporter
        self.subscribed: dict[Stream, None] = {}  # an ordered set
        self._due: dict[int, deque[StreamTask]] = defaultdict(deque)  # callbacks, by thread
        self._running: list[StreamTask] = []  # all callbacks that are running
        self._last_listened: dict[int, float] = {}  # when each thread was last in `run_callbacks`

    @property
    def _blocking(self) -> list[StreamTask]:
        """The blocking callbacks that are running."""
        return [task for task in self._running if task.is_blocking_callback]

    def submit(self, task: StreamTask) -> StreamTask:
        """Queue a task on its stream, and report its races with other streams."""
        stream = task.stream
        if task.awaited:
            _follow(stream, task.awaited)
        stream.submitted += 1
        task.number = stream.submitted
        task.follows = stream.follows
        # A callback or another stream's work may rightly touch the memory before this task does.
        is_undisturbed = not (stream.callbacks or stream.follows)
        for use in task.uses:
            self._check_other_streams(task, use)
            if is_undisturbed:
                _note_checksum(use)
        if is_undisturbed and not self._blocking:
            _erase_old_results(task)
        for use in task.uses:
            use.resource.pending.setdefault(stream, deque()).append(QueuedUse(task, use))
        stream.tasks.append(task)
        if task.callback_mode is not None:
            stream.callbacks.append(task)
            self._lock.notify_all()
        return task

    def _check_other_streams(self, task: StreamTask, use: Use) -> None:
        for other in _clashing_uses(use, skipped_stream=task.stream):
            if not task.is_after(other.task):
                mistake = Mistake.IN_USE_ON_OTHER_STREAM
                self._reporter.report(task.call, mistake, use.subject, queued_by=other.task.call)
                return

    def check_idle(self, call: CallSite, use: Use, is_freeing: bool = False) -> None:
        """Report a use that happens at once, if queued work races with it.

        Work behind a blocking callback that is running cannot start, so only a free harms it.
        """
        for other in _clashing_uses(use):
            is_held_back = any(other.task.is_after(callback) for callback in self._blocking)
            if is_held_back and not is_freeing:
                continue
            if not isinstance(use.resource, MemoryBlock):
                mistake = Mistake.RUN_IS_PENDING
            elif other.use.writes:
                mistake = Mistake.WRITE_IS_PENDING
            else:
                mistake = Mistake.READ_IS_PENDING
            self._reporter.report(call, mistake, use.subject, queued_by=other.task.call)
            return

    def advance(self, last: StreamTask) -> Stream | None:
        """Do the work up to and including `last`. Returns the stream that holds it up, or None."""
        goals = [last]  # each waits for the next, which is on another stream
        while goals:
            if goals[-1].ended_at is not None:
                goals.pop()
                continue
            stream = goals[-1].stream
            task = stream.tasks[0]
            if stream.is_busy:
                return stream
            if task.awaited and task.awaited.ended_at is None:
                goals.append(task.awaited)
            elif task.callback_mode is None:
                self._run(task)
            elif stream.subscriber is None:
                self._finish(task)
            else:
                self._due[stream.subscriber].append(task)
                self._lock.notify_all()
                stream.is_busy = True
                if not task.is_blocking_callback:
                    self._finish(task)
        return None

    def _run(self, task: StreamTask) -> None:
        """Do a task. If Ctrl-C or another signal's exception ends it early, it stays queued."""
        stream = task.stream
        has_run = False
        try:
            task.thread = self._application.current_thread()
            stream.is_busy = True
            try:
                self._check_unchanged(task)
                task.run()
            except AclError as error:
                self._fail(task, error.with_code(task.failure_code))
            except GeError:  # it would fail in the same way again
                has_run = True
                raise
            has_run = True
            self._finish(task)
        except BaseException:
            if has_run:
                self._finish(task)
            else:
                stream.is_busy = False
                task.thread = None
                self._lock.notify_all()
            raise

    def _check_unchanged(self, task: StreamTask) -> None:
        for use in task.uses:
            is_live_block = isinstance(use.resource, MemoryBlock) and not use.resource.freed_by
            if (
                use.checksum is not None
                and is_live_block
                and use.checksum != use.current_checksum()
            ):
                self._reporter.report(task.call, Mistake.CHANGED_WHILE_QUEUED, use.subject)
            use.checksum = None  # the task itself may change those bytes, and then be run again

    def _fail(self, task: StreamTask, error: AclError) -> None:
        """Report a task's failure, and keep it for the stream's next synchronise."""
        if task.stream.failure is None:
            task.stream.failure = error
        self._reporter.add(CardReport.of_error(task.call, error))

    def _finish(self, task: StreamTask) -> None:
        """Take a stream's first task off it. This may be called again if it was interrupted."""
        stream = task.stream
        for use in task.uses:
            pending = use.resource.pending.get(stream)
            if pending and pending[0].use is use:
                pending.popleft()
            if not pending:
                use.resource.pending.pop(stream, None)
        for queue in (stream.callbacks, stream.tasks):
            if queue and queue[0] is task:
                queue.popleft()
        task.uses = ()
        if task.callback_mode is None:  # an event may keep the task, but not a run's results
            task.run = do_nothing
        task.awaited = None
        stream.is_busy = False
        task.ended_at = time.perf_counter()
        self._lock.notify_all()

    def wait(self, last: StreamTask, seconds: float | None = None) -> None:
        """Do the work up to and including `last`, waiting for other threads where it must.

        `seconds` limits the wait for callbacks alone, since this host's speed is not a card's.
        """
        since = time.monotonic()
        waited_for = None
        while busy_stream := self.advance(last):
            task = busy_stream.tasks[0]
            if task is not waited_for:
                since = time.monotonic()
                waited_for = task
            self._check_can_end(task)
            is_overdue = seconds is not None and time.monotonic() - since > seconds
            if task.is_blocking_callback and is_overdue:
                raise AclError(Code.STREAM_TIMEOUT, Mistake.TIMED_OUT, is_quiet=True)
            subscriber = busy_stream.subscriber
            if task.thread is None and subscriber is not None:  # a callback that has not started
                mistake = self._why_stuck(subscriber, since)
                if mistake:
                    self._drop_callback(task, subscriber, mistake)
                    continue
            self._lock.wait(_POLL_SECONDS)

    def _check_can_end(self, task: StreamTask) -> None:
        """Refuse to wait for a task that this thread is in, or whose thread has been stopped."""
        if task.thread is None:
            return
        is_ending = self._application.is_ending()
        if is_ending or task.thread == self._application.current_thread():
            mistake = Mistake.WAITS_FOR_ITSELF
            raise AclError(Code.REPORT_TIMEOUT, mistake, is_quiet=is_ending, queued_by=task.call)

    def drain(self, stream: Stream, seconds: float | None = None) -> None:
        """Wait for all that is queued on `stream`."""
        if stream.tasks:
            self.wait(stream.tasks[-1], seconds)

    def discard(self, stream: Stream) -> None:
        """Drop the tasks of `stream` that have not started, and wait for one that has."""
        while stream.tasks:
            if stream.is_busy:
                self.wait(stream.tasks[0])
            else:
                self._finish(stream.tasks[0])

    def wait_for_callbacks(self, stream: Stream, most_left: int) -> None:
        """Wait until at most so many of a stream's callbacks are due or running.

        If their thread will never run them, they are all dropped, and the stream fails.
        """
        since = time.monotonic()
        while (subscriber := stream.subscriber) is not None:
            due = [task for task in self._due[subscriber] if task.stream is stream]
            if len(due) + self.is_in_callback(stream) <= most_left:
                return
            if mistake := self._why_stuck(subscriber, since):
                for task in due:
                    self._drop_callback(task, subscriber, mistake)
                return
            self._lock.wait(_POLL_SECONDS)

    def is_in_callback(self, stream: Stream) -> bool:
        """Whether one of the stream's callbacks is running."""
        return any(task.stream is stream for task in self._running)

    def current_thread(self) -> int:
        return self._application.current_thread()

    def is_ending(self) -> bool:
        return self._application.is_ending()

    def _why_stuck(self, subscriber: int, since: float) -> Mistake | None:
        """The reason why this thread will never run its callbacks, or None if it still may."""
        if subscriber == self._application.current_thread():
            return Mistake.SUBSCRIBER_WAITS
        if self._application.is_ending() or not self._application.is_alive(subscriber):
            return Mistake.SUBSCRIBER_ENDED
        if time.monotonic() - max(since, self._last_listened.get(subscriber, 0)) > PATIENCE:
            return Mistake.SUBSCRIBER_IDLE
        return None

    def _drop_callback(self, task: StreamTask, subscriber: int, mistake: Mistake) -> None:
        self._due[subscriber].remove(task)
        if not self._application.is_ending():
            self._fail(task, AclError(task.failure_code, mistake))
        if task.ended_at is None:
            self._finish(task)

    def subscribe(self, stream: Stream, thread: int) -> None:
        self._application.expect_thread(thread)
        stream.subscriber = thread
        self.subscribed[stream] = None

    def unsubscribe(self, stream: Stream) -> None:
        """End a stream's subscription, after the callbacks that a card would have run by now."""
        subscriber = stream.subscriber
        since = time.monotonic()
        if subscriber is None:
            return
        if stream.callbacks and not any(task.stream is stream for task in self._blocking):
            self.wait(stream.callbacks[-1])
        while due := [task for task in self._due[subscriber] if task.stream is stream]:
            mistake = self._why_stuck(subscriber, since)
            if mistake:
                self._drop_callback(due[0], subscriber, _ON_UNSUBSCRIBING[mistake])
            else:
                self._lock.wait(_POLL_SECONDS)
        stream.subscriber = None
        self.subscribed.pop(stream, None)
        self._lock.notify_all()

    def run_callbacks(self, seconds: float | None, unlocked: Unlocked) -> None:
        """Run this thread's callbacks that are due, after waiting up to `seconds` for the first."""
        thread = self._application.current_thread()
        due = self._due[thread]
        before = self._last_listened.get(thread, 0)
        self._last_listened[thread] = float("inf")
        try:
            self._wait_for_callback(thread, seconds)
            for _ in range(len(due)):
                if due:  # a callback may have run or dropped the later ones
                    self._run_callback(due.popleft(), unlocked)
        finally:
            self._last_listened[thread] = max(before, time.monotonic())

    def _wait_for_callback(self, thread: int, seconds: float | None) -> None:
        """Advance the streams of `thread` until one of their callbacks is due."""
        deadline = None if seconds is None else time.monotonic() + seconds
        due = self._due[thread]
        if due:  # a video channel may always have one due, and must not starve the other streams
            for stream in list(self.subscribed):
                if stream.subscriber == thread and stream.callbacks:
                    self.advance(stream.callbacks[0])
        while not due:
            if self._application.has_left_call():
                raise AclError(Code.REPORT_TIMEOUT, Mistake.NO_CALLBACK_DUE, is_quiet=True)
            streams = [stream for stream in list(self.subscribed) if stream.subscriber == thread]
            if not streams:
                # The application's loop would spin without this pause.
                self._lock.wait(min(seconds or _POLL_SECONDS, _POLL_SECONDS) / 4)
                raise AclError(Code.THREAD_SUBSCRIBE, Mistake.THREAD_NOT_SUBSCRIBED, is_quiet=True)
            for stream in streams:
                if stream.callbacks and not due:
                    self.advance(stream.callbacks[0])
            if not due:
                self._pause_until(deadline)

    def _pause_until(self, deadline: float | None) -> None:
        """Let other threads run for a moment, or fail if no callback can come in time."""
        left = _POLL_SECONDS if deadline is None else deadline - time.monotonic()
        if left <= 0:
            raise AclError(Code.REPORT_TIMEOUT, Mistake.NO_CALLBACK_DUE, is_quiet=True)
        if deadline is None and not self._application.has_other_threads():
            raise AclError(Code.REPORT_TIMEOUT, Mistake.NO_CALLBACK_POSSIBLE)
        self._lock.wait(min(left, _POLL_SECONDS))

    def _run_callback(self, task: StreamTask, unlocked: Unlocked) -> None:
        task.thread = self._application.current_thread()
        self._running.append(task)
        try:
            unlocked(task.run)
        finally:
            self._running.remove(task)
            if task.is_blocking_callback:
                self._finish(task)
            self._lock.notify_all()


def _follow(stream: Stream, awaited: StreamTask) -> None:
    """Make the new tasks of `stream` come after `awaited`, and after all that it follows."""
    follows = {**awaited.follows, awaited.stream: awaited.number}
    for other, number in stream.follows.items():
        follows[other] = max(number, follows.get(other, 0))
    stream.follows = {other: number for other, number in follows.items() if other.tasks}


def _clashing_uses(use: Use, skipped_stream: Stream | None = None) -> Iterator[QueuedUse]:
    """The queued uses of the same resource whose order with `use` matters."""
    for stream, queued in list(use.resource.pending.items()):
        if stream is not skipped_stream:
            yield from (other for other in list(queued) if other.use.clashes(use))


def _note_checksum(use: Use) -> None:
    """Record the bytes that a task will read, if the CPU could change them unseen meanwhile."""
    block = use.resource
    if isinstance(block, MemoryBlock) and block.is_exposed and not use.writes and not block.pending:
        use.checksum = use.current_checksum()


def _erase_old_results(task: StreamTask) -> None:
    """Put the pattern where `task` will write, if nothing else needs those bytes.

    A view would otherwise show the last frame's result, which looks like a good one.
    """
    for use in task.uses:
        block = use.resource
        if not (use.overwrites and isinstance(block, MemoryBlock)) or block.pending:
            continue
        overlapping = [
            other for other in task.uses if other.resource is block and use.clashes(other)
        ]
        if overlapping == [use]:
            pages.fill_with_pattern(block.view(use.start, use.end - use.start))
            block.written = range(0)
