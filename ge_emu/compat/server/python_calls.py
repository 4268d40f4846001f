"""Serves a Python that lacks ge-emu, whose end is `remote/client.py`.

The library only knows requests and replies. So a question to the program goes out as the reply to
its call, and the answer comes as a new request.
"""

import contextlib
import io
import sys
import threading
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ge_emu.compat import pyacl
from ge_emu.compat.remote.descriptions import describe_class
from ge_emu.compat.remote.in_program import running_threads
from ge_emu.compat.remote.mailbox import EncodedValue, Mailbox
from ge_emu.compat.remote.peer import Message, Peer, outcome
from ge_emu.compat.server.program import RemoteProgram
from ge_emu.compat.server.shared_file import SharedSlab

_LEAST_MAILBOX_BYTES = 2**16
_LONGEST_SILENCE = 0.015  # seconds
_SIZE_BYTES = 8  # of the word before a mailbox, which has its size


class _Answered(BaseException):
    """Ends the wait for the program's answer, which is now in the mailbox."""


class CallAbandoned(BaseException):
    """The program has left its call, as on Ctrl-C. Queued work stays for the next wait."""


class _ServerMailbox(Mailbox):
    def __init__(self, program: RemoteProgram) -> None:
        super().__init__(self.grow)
        self._program = program
        self._slab: SharedSlab | None = None
        self.address = 0  # in the program

    def grow(self, size: int) -> memoryview:
        slab = self._program.share(max(2 * size, _LEAST_MAILBOX_BYTES))
        if self._slab:
            self._slab.discard()
        self._slab = slab
        data = slab.view(slab.start, slab.length)
        data[:_SIZE_BYTES].view(np.uint64)[0] = slab.length - _SIZE_BYTES
        self.address = slab.start + _SIZE_BYTES
        self.memory = data[_SIZE_BYTES:].data
        return self.memory


@dataclass
class PythonCall:
    """A call that is being served, and what the program has yet to hear of it."""

    mailbox: _ServerMailbox
    caller: tuple[str, int] = ("", 0)  # its file and line
    output: str = ""
    warned: list[tuple[str, str]] = field(default_factory=list)  # each text and category
    last_heard: float = 0.0
    threads: list[int] | None = None  # Python's, once the call has had to wait


class _ThreadsCall(threading.local):
    call: PythonCall | None = None  # the innermost


class _ProgramOutput(io.TextIOBase):
    """The server's stdout. What a call prints goes to the program's `sys.stdout`."""

    def __init__(self, peer: "PythonPeer") -> None:
        self._peer = peer

    def write(self, text: str) -> int:
        if self._peer.call:
            self._peer.call.output += text
        return len(text)


class PythonPeer(Peer):
    """The server's end. A request names a mailbox by its number, and gets back its address."""

    def __init__(self, program: RemoteProgram, note_deaths: Callable[[list[int]], None]) -> None:
        super().__init__()
        self._program = program
        self._note_deaths = note_deaths
        self._mailboxes: dict[int, _ServerMailbox] = {}
        self._thread = _ThreadsCall()
        self.is_finalizing = False  # whether the program's Python is

    @property
    def call(self) -> PythonCall | None:
        """The call from Python that this thread is serving, if any."""
        return self._thread.call

    def caller(self) -> tuple[str, int]:
        """The file and the line of that call."""
        return self.call.caller if self.call else ("", 0)

    def _mailbox(self, number: int) -> _ServerMailbox:
        if not self._mailboxes:
            self._prepare()
        if number not in self._mailboxes:
            self._mailboxes[number] = _ServerMailbox(self._program)
        return self._mailboxes[number]

    def _prepare(self) -> None:
        """Make `acl` importable. Leave printing, and the choice of warnings, to the program."""

        def forward_warning(message: Warning | str, category: type, *place: object) -> None:
            if self.call:
                self.call.warned.append((str(message), describe_class(category)))

        sys.modules.update(pyacl.MODULES)
        sys.stdout = _ProgramOutput(self)
        warnings.simplefilter("always")
        warnings.showwarning = forward_warning  # type: ignore[assignment]

    def resize(self, number: int, size: int) -> int:
        mailbox = self._mailbox(number)
        if size > len(mailbox.memory):
            mailbox.grow(size)
        return mailbox.address

    def serve(self, number: int) -> int:
        call = PythonCall(self._mailbox(number))
        outer = self._thread.call
        self._thread.call = call
        try:
            self._program.follow_working_folder()
            self._write(call, self.carry_out(self._read(call)))
        except CallAbandoned:
            pass
        finally:
            self._thread.call = outer
        return call.mailbox.address

    def take_answer(self) -> int:
        raise _Answered

    def abandon(self, number: int) -> int:
        if self.call and self.call.mailbox is self._mailbox(number):
            raise CallAbandoned
        return 0

    def ask(self, operation: str, *arguments: object) -> Any:
        call = self.call
        if call is None:
            raise RuntimeError("a function of Python can run only in a call that Python made")
        self._write(call, self.encode([operation, *arguments]))
        with contextlib.suppress(_Answered):
            self._program.reply_early(call.mailbox.address)
        return outcome(self._read(call))

    def let_program_run(self) -> None:
        """Let the waiting Python handle its signals, if it has not run for a while."""
        call = self.call
        if call and time.monotonic() - call.last_heard > _LONGEST_SILENCE:
            call.threads = self.ask("in_program", running_threads.__name__, ())

    def send_releases(self) -> None:
        """Do nothing, since the server speaks only in a call, and each of those has a reply."""

    def _read(self, call: PythonCall) -> Message:
        message, (call.caller, deaths, is_finalizing) = self.receive(call.mailbox)
        call.last_heard = time.monotonic()
        if is_finalizing:
            self.is_finalizing = True
        self._note_deaths(deaths)
        return message

    def _write(self, call: PythonCall, value: EncodedValue) -> None:
        call.mailbox.write(value, (self.loans.take_releases(), (call.output, call.warned)))
        call.output = ""
        call.warned = []
