"""The card of a program in another process."""

import threading

from ge_emu.card.card import Card
from ge_emu.card.reports import CallNames
from ge_emu.card.settings import CardSettings
from ge_emu.compat.server.code_map import CodeMap
from ge_emu.compat.server.program import LastingStrings, RemoteProgram
from ge_emu.compat.server.shared_file import SharedFile


class _MessageBuffer(threading.local):
    address = 0


class ServedCard(Card):
    """A `Card`, with the means to reach its program's memory, code and functions."""

    def __init__(
        self, settings: CardSettings, process: int, file: SharedFile, call_names: CallNames
    ) -> None:
        self.program = RemoteProgram(process, file, call_names)
        super().__init__(settings, self.program)
        self.code = CodeMap(process)
        self.strings = LastingStrings(self.program)
        self.recent_message = _MessageBuffer()  # where each thread gets its last error's text
