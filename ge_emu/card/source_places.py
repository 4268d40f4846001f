"""Places in an application's source, and how to find them for compiled code."""

import functools
import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

_LINE = re.compile(r"(.*):([1-9][0-9]*)( \(discriminator [0-9]+\))?")
_PARAMETERS = re.compile(r"\((?!anonymous namespace).*")
_STANDARD_FUNCTION = re.compile(r"(^| )(std|__gnu_cxx)::")
_LONGEST_WAIT = 20  # seconds


class SourcePlace(NamedTuple):
    """A file and a line. With no debug information, it is a binary and a function in it."""

    file: str
    line: int  # 0 if it is not known
    function: str = ""

    def __str__(self) -> str:
        if self.line:
            return f"{self.file}:{self.line}"
        return f"{self.file}: in {self.function}" if self.function else self.file

    @property
    def phrase(self) -> str:
        """The short form that follows a call's name in a sentence."""
        name = Path(self.file).name
        return f"at {name}:{self.line}" if self.line else f"in {self.function or name}"

    @property
    def is_in_system_header(self) -> bool:
        if self.line:
            return "/usr/include/" in self.file or "/include/c++/" in self.file
        return bool(_STANDARD_FUNCTION.search(self.function))


@functools.lru_cache(4096)
def look_up(binary: str, address: int) -> SourcePlace:
    """The source of the instruction at `address`, as far as binutils' addr2line can tell."""
    unknown = SourcePlace(f"{binary}+{address:#x}", 0)
    command = ["addr2line", "--functions", "--inlines", "--demangle", "-e", binary, hex(address)]
    try:
        done = subprocess.run(command, capture_output=True, timeout=_LONGEST_WAIT, check=True)
    except (OSError, subprocess.SubprocessError):
        return unknown
    lines = os.fsdecode(done.stdout).splitlines()
    # The innermost function comes first, and then each into which that was inlined.
    places = []
    for function, location in zip(lines[::2], lines[1::2]):
        if known := _LINE.fullmatch(location):
            places.append(SourcePlace(known[1], int(known[2])))
        elif function != "??":
            places.append(SourcePlace(binary, 0, _PARAMETERS.sub("", function)))
    own_places = [place for place in places if not place.is_in_system_header]
    return next(iter(own_places + places), unknown)
