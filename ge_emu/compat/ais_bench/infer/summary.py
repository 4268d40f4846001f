"""The times that ais_bench's scripts collect and report."""

from ge_emu.base.outputs import write_text
from ge_emu.compat.remote.summary import TimeSummary


class Summary(TimeSummary):
    """ais_bench's class. It writes its file as ge-emu writes any output."""

    def _write(self, path: str, text: str) -> None:
        write_text(path, text)


summary = Summary()
