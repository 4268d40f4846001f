"""The card of a program in another process."""

import threading
from collections.abc import Callable
from typing import TypeVar

from ge_emu.card.reports import CallNames
from ge_emu.card.settings import CardSettings
from ge_emu.compat.host_buffers import BufferOwner
from ge_emu.compat.python_card import PythonCard, adopt_card
from ge_emu.compat.remote.in_program import KeptObject
from ge_emu.compat.server.code_map import CodeMap
from ge_emu.compat.server.program import LastingStrings
from ge_emu.compat.server.python_program import MixedProgram, RemoteOwner
from ge_emu.compat.server.shared_file import SharedFile

T = TypeVar("T")


class _MessageBuffer(threading.local):
    address = 0


class _InterruptibleLock(threading.Condition):
    """A condition that calls `after_wait` at the end of each wait."""

    def __init__(self, after_wait: Callable[[], object]) -> None:
        super().__init__()
        self._after_wait = after_wait

    def wait(self, timeout: float | None = None) -> bool:
        was_notified = super().wait(timeout)
        self._after_wait()
        return was_notified


class ServedCard(PythonCard):
    """A `Card`, with the means to reach its program's memory, code and functions."""

    def __init__(
        self, settings: CardSettings, process: int, file: SharedFile, call_names: CallNames
    ) -> None:
        self.program = MixedProgram(process, file, call_names)
        super().__init__(settings, self.program)
        self.code = CodeMap(process)
        self.strings = LastingStrings(self.program)
        self.recent_message = _MessageBuffer()  # where each thread gets its last error's text
        adopt_card(self, self.program.python.caller)

    def _new_lock(self) -> threading.Condition:
        # Python handles Ctrl-C only when the library returns to it.
        return _InterruptibleLock(lambda: self.unlocked(self.program.python.let_program_run))

    def in_program(self, function: Callable[..., T], *arguments: object) -> T:
        python = self.program.python
        return self.unlocked(lambda: python.ask("in_program", function.__name__, arguments))

    def _owner(self, kept: KeptObject) -> BufferOwner:
        return RemoteOwner(kept)
