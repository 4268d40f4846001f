"""What the decoder's and the encoder's channels share: settings, callbacks and the end of a stream.

A send does the coding, and then makes a callback due on the channel's thread. That thread writes
the result just before the callback, so a result that is read earlier is never there.
"""

import abc
import contextlib
import enum
import importlib
from collections.abc import Callable, Collection
from typing import ClassVar, Generic, TypeVar

from ge_emu.card.callbacks import Callback, call_back
from ge_emu.card.card import Card
from ge_emu.card.errors import AclError, Code
from ge_emu.card.handles import Handle
from ge_emu.card.mistakes import Mistake
from ge_emu.card.reports import CallSite
from ge_emu.card.streams import CallbackMode, Stream, StreamTask

T = TypeVar("T")

# The callbacks that may be due before a send waits.
_MOST_DUE = 16
# The callbacks' own thread cannot wait for them. It may send all that other channels have due.
_MOST_DUE_TO_SENDER = 512
_WIDE_SETTINGS = ("THREAD_ID", "CALLBACK", "BUF_ADDR")  # of 8 bytes, where the others have 4


class OpenChannel(abc.ABC):
    """A channel from its creation to its destruction. It has a stream of its own for callbacks."""

    def __init__(self, card: Card, thread: int, callback: Callback) -> None:
        self._card = card
        self._thread = thread
        self._callback = callback
        # The context does not list it, since a synchronise of the device must not wait for it.
        self._stream = Stream(card.require_context())
        self._is_coding = False
        self._takes_sends = True
        self.device = self._stream.context.device
        self.is_closed = False

    def subscribe(self) -> None:
        self._card.scheduler.subscribe(self._stream, self._thread)

    def check_context(self) -> None:
        self._card.check_context(self._stream.context, "channel", Code.STREAM_CONTEXT)

    @abc.abstractmethod
    def _finish_coding(self) -> None:
        """Make the callbacks due of all that the codec still holds."""

    def end_stream(self) -> None:
        """Wait until every send has had its callback. A new stream may follow."""
        self._check_outside_callback()
        if not self._card.scheduler.is_ending():  # or no callback can run, nor a sender finish
            self._finish_coding()
            self._wait_for_callbacks(most_left=0)

    def close(self) -> None:
        """End the stream and the channel. Inside a callback this fails, and leaves it open."""
        self._check_outside_callback()
        self._takes_sends = False
        try:
            self.end_stream()
        except AclError:
            self._release()
            raise
        self._release()

    def _check_outside_callback(self) -> None:
        scheduler = self._card.scheduler
        if scheduler.is_in_callback(self._stream) and scheduler.current_thread() == self._thread:
            raise AclError(Code.REPORT_TIMEOUT, Mistake.VIDEO_ENDS_IN_CALLBACK)

    def _release(self) -> None:
        self.is_closed = True
        self._card.scheduler.unsubscribe(self._stream)

    def _wait_for_room(self) -> None:
        """Hold a sender back, until the codec is free and few enough callbacks are due."""
        is_own_thread = self._card.scheduler.current_thread() == self._thread
        self._wait_for_callbacks(_MOST_DUE_TO_SENDER if is_own_thread else _MOST_DUE)
        self._card.lock.wait_for(lambda: not self._is_coding)
        if not self._takes_sends:  # another thread has begun to destroy the channel
            raise AclError(Code.INVALID_PARAM, Mistake.VIDEO_CHANNEL_NOT_CREATED)

    def _wait_for_callbacks(self, most_left: int) -> None:
        self._card.scheduler.wait_for_callbacks(self._stream, most_left)
        failure = self._stream.failure
        self._stream.failure = None
        if failure:
            raise failure.quietly()  # it was reported as it happened

    def _code(self, work: Callable[[], T]) -> T:
        """Use the codec with the card unlocked, one thread at a time."""
        card = self._card
        card.lock.wait_for(lambda: not self._is_coding)
        try:
            self._is_coding = True
            return card.unlocked(work)
        finally:
            self._is_coding = False
            card.lock.notify_all()

    def _make_due(self, call: CallSite, deliver: Callable[[], None]) -> None:
        """Have the channel's thread run `deliver`, with the card locked, as part of `call`."""
        card = self._card

        def run() -> None:
            with card.entered(call):
                deliver()

        mode = CallbackMode.NON_BLOCKING
        task = StreamTask(
            self._stream, call, run, failure_code=Code.REPORT_TIMEOUT, callback_mode=mode
        )
        card.scheduler.advance(card.scheduler.submit(task))

    def _call_back(self, source: int, target: int, user_data: object) -> None:
        card = self._card
        call = card.call
        card.unlocked(lambda: call_back(card, call, self._callback, source, target, user_data))

    def _report_failure(self, error: AclError) -> None:
        """Report a frame's failure, for which no call returns a code."""
        self._card.report(error.mistake, error.subject, **error.fields)


Channel = TypeVar("Channel", bound=OpenChannel)


class VideoChannelDesc(Handle, abc.ABC, Generic[Channel]):
    """The settings of a channel, and the channel itself while it is created."""

    # The settings, numbered as AscendCL's Param calls number them. One is named CALLBACK.
    setting_type: ClassVar[type[enum.IntEnum]]

    def __init__(self) -> None:
        self.settings: dict[int, int] = dict.fromkeys(self.setting_type, 0)
        self.callback: Callback | None = None
        self.channel: Channel | None = None

    @abc.abstractmethod
    def _allowed_values(self, card: Card, setting: int) -> Collection[int] | None:
        """What the chip takes for a setting, or None for any value. Fails if it lacks it."""

    @abc.abstractmethod
    def _open(self, card: Card, callback: Callback) -> Channel:
        """Make a channel with these settings."""

    def set(self, card: Card, setting: int, value: int) -> None:
        """Change a setting other than the callback. A created channel keeps what it had."""
        value %= 256 ** self.parameter_bytes(setting)
        allowed = self._allowed_values(card, setting)
        if allowed is not None and value not in allowed:
            raise AclError(
                Code.INVALID_PARAM,
                Mistake.BAD_VIDEO_SETTING,
                self._setting_name(setting),
                chip=card.chip.name,
                value=value,
                allowed=_described(allowed),
            )
        self.settings[setting] = value

    def is_callback(self, setting: int) -> bool:
        return self._setting_name(setting) == "CALLBACK"

    def parameter(self, setting: int) -> int | Callback | None:
        """The value of a setting, which may be the callback."""
        return self.callback if self.is_callback(setting) else self.settings[setting]

    def parameter_bytes(self, setting: int) -> int:
        """The size of a setting in C."""
        return 8 if self._setting_name(setting) in _WIDE_SETTINGS else 4

    def _setting_name(self, setting: int) -> str:
        if setting not in self.settings:
            raise AclError(Code.INVALID_PARAM, Mistake.NO_SUCH_VIDEO_SETTING, setting=setting)
        return self.setting_type(setting).name

    def create_channel(self, card: Card) -> None:
        card.require_context()
        if self.callback is None:
            raise AclError(Code.INVALID_PARAM, Mistake.VIDEO_WITHOUT_CALLBACK)
        try:
            card.unlocked(lambda: importlib.import_module("ge_emu.card.video.codecs"))
        except ImportError as error:
            raise AclError(Code.FEATURE_UNSUPPORTED, Mistake.NO_PYAV, error=error) from None
        if self.channel:
            raise AclError(Code.INVALID_PARAM, Mistake.VIDEO_CHANNEL_EXISTS)
        self.channel = self._open(card, self.callback)
        self.channel.subscribe()

    def require_channel(self) -> Channel:
        """The channel, for a send from the context that created it."""
        if self.channel is None:
            raise AclError(Code.INVALID_PARAM, Mistake.VIDEO_CHANNEL_NOT_CREATED)
        self.channel.check_context()
        return self.channel

    def destroy_channel(self) -> None:
        channel = self.channel
        if channel is None:
            return
        try:
            channel.close()
        finally:
            if channel.is_closed:
                self.channel = None

    def destroy(self, card: Card) -> None:
        if self.channel:
            card.report(Mistake.VIDEO_CHANNEL_OUTLIVES_DESC)
            with contextlib.suppress(AclError):
                self.destroy_channel()
        card.unregister(self)


def unsupported(card: Card, setting: enum.IntEnum) -> AclError:
    """The error for a setting that the chip lacks.

    It is quiet, since correct programs make such calls on every chip and ignore the failure.
    """
    mistake = Mistake.CHIP_LACKS_VIDEO_SETTING
    return AclError(
        Code.FEATURE_UNSUPPORTED, mistake, setting.name, is_quiet=True, chip=card.chip.name
    )


def _described(allowed: Collection[int]) -> str:
    if isinstance(allowed, range):
        return f"{allowed.start} to {allowed.stop - 1}"
    return ", ".join(str(int(value)) for value in sorted(allowed))
