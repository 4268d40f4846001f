"""Places in an application's source."""

import re
from pathlib import Path
from typing import NamedTuple

_STANDARD_FUNCTION = re.compile(r"(^| )(std|__gnu_cxx)::")


class SourcePlace(NamedTuple):
    """A file and a line. With no debug information, it is a binary and a function in it."""

    file: str
    line: int  # 0 if it is not known
    function: str = ""
    called_from: str = ""  # the `phrase` of the program's own place, if this is in a library

    def __str__(self) -> str:
        text = self.file
        if self.line:
            text += f":{self.line}"
        elif self.function:
            text += f": in {self.function}"
        return f"{text}, called {self.called_from}" if self.called_from else text

    @property
    def phrase(self) -> str:
        """The short form that follows a call's name in a sentence."""
        name = Path(self.file).name
        return f"at {name}:{self.line}" if self.line else f"in {self.function or name}"

    @property
    def is_in_standard_library(self) -> bool:
        if self.line:
            return "/usr/include/" in self.file or "/include/c++/" in self.file
        return bool(_STANDARD_FUNCTION.search(self.function))
