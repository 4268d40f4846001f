"""The server's end of one thread's socket. native/ascendcl/channel.h is the other end."""

import enum
import select
import socket
import struct
from collections.abc import Callable
from typing import NamedTuple

PROTOCOL_VERSION = 1
GREETING = struct.Struct("=QQ")  # the protocol's version, and the thread's id
_REQUEST = struct.Struct("=QQ160s64s")
_ORDER = struct.Struct("=5Q")
_ANSWER = struct.Struct("=Q")
_INTERRUPTION = b"!"


class OrderKind(enum.IntEnum):
    """What the server tells a thread that is in a call. Most take an address, size and offset."""

    REPLY = 0  # the call ends, with this result
    CALL = 1  # call a function of the program, with up to three arguments
    PROBE = 2  # answer whether these bytes are mapped
    MEASURE = 3  # answer the bytes of this string, with its zero
    READ = 4  # copy these bytes into the shared file
    WRITE = 5  # copy these bytes out of the shared file
    SHARE = 6  # map a part of the shared file, and answer where
    RESERVE = 7  # reserve addresses that fault, and answer where


class CallRequest(NamedTuple):
    """One call, as the library sends it."""

    name: str
    caller: int  # the return address
    origin: int  # if that is in a library, the nearest in the executable; or 0
    arguments: bytes  # each lies at the start of its own 8 bytes

    @property
    def words(self) -> list[int]:
        return memoryview(self.arguments).cast("Q").tolist()


class CallReply(NamedTuple):
    """The end of one call."""

    word: int
    is_card_in_use: bool  # if it is not, a process that is forked now may start a card of its own


class ThreadGone(BaseException):
    """The program's thread has ended. Like Ctrl-C, this leaves queued work for the next wait."""


class ThreadChannel:
    """Serves the calls of one thread of the program. Only one thread of the server may use it."""

    def __init__(
        self, connection: socket.socket, thread: int, serve: Callable[[CallRequest], CallReply]
    ) -> None:
        self.thread = thread
        self._socket = connection
        self._serve = serve
        self._is_interrupted = False

    def serve_calls(self) -> int:
        """Serve calls until an answer comes, and return that. A callback may make calls too."""
        while True:
            try:
                message = self._socket.recv(_REQUEST.size)
            except OSError:
                raise ThreadGone from None
            if message == _INTERRUPTION:
                self._is_interrupted = True
                continue
            if len(message) == _ANSWER.size:
                return _ANSWER.unpack(message)[0]
            if len(message) != _REQUEST.size:
                raise ThreadGone
            self._is_interrupted = False
            caller, origin, arguments, name = _REQUEST.unpack(message)
            request = CallRequest(name.rstrip(b"\0").decode(), caller, origin, arguments)
            self._send(OrderKind.REPLY, *self._serve(request))

    def order(self, kind: OrderKind, *words: int) -> int:
        """Have the thread do something, and return its answer."""
        self._send(kind, *words)
        return self.serve_calls()

    def _send(self, kind: OrderKind, a: int = 0, b: int = 0, c: int = 0, d: int = 0) -> None:
        try:
            self._socket.send(_ORDER.pack(kind, a, b, c, d))
        except OSError:
            raise ThreadGone from None

    @property
    def is_open(self) -> bool:
        """Whether the thread still has its end. Any thread of the server may ask."""
        return not self._has_event(select.POLLRDHUP)

    @property
    def has_left_call(self) -> bool:
        """Whether the thread has ended in its call, or has interrupted that to make another."""
        return self._is_interrupted or self._has_event(select.POLLIN)

    def _has_event(self, event: int) -> bool:
        """Whether the socket shows this event now, or is closed."""
        descriptor = self._socket.fileno()
        if descriptor < 0:
            return True
        poller = select.poll()
        poller.register(descriptor, event)
        return bool(poller.poll(0))

    def close(self) -> None:
        self._socket.close()
