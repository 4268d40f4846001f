"""The true classes of a validation set."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from ge_emu.base.errors import GeError, each_once, punctuation_hint
from ge_emu.base.files import Lines

_LINE = re.compile(r"""(?:"?(.*?)"?\s*[\s,;]\s*)??"?([0-9]{1,9})(?:\.0+)?"?[\s,;]*""")
_SUFFIX = re.compile(r"\.(jpe?g|png|bmp|webp|tiff?|ppm|pgm|npy|npz|bin)$", re.IGNORECASE)


def _key(name: str) -> str:
    """A file's name without its folders and suffixes, so that a.JPEG and a.JPEG.bin are one."""
    return _SUFFIX.sub("", _SUFFIX.sub("", PurePosixPath(name.replace("\\", "/")).name))


class Labels:
    """By the inputs' names, or in their order."""

    def __init__(self, given: Any) -> None:
        if isinstance(given, str | os.PathLike):
            given = _read(Lines.of_file(given))
        if not isinstance(given, Iterable):
            raise GeError(f"labels is a list, a dict by input name, or a file, not {given!r}")
        is_named = isinstance(given, Mapping)
        self._by_name = {_key(str(name)): given[name] for name in given} if is_named else None  # type: ignore[index]
        self._in_order = [] if is_named else list(given)

    def of(self, number: int, name: str) -> np.ndarray:
        if self._by_name is None and number >= len(self._in_order):
            raise GeError(
                f"there are more inputs than the {len(self._in_order)} labels",
                advice="Give one label for each input.",
            )
        if self._by_name is not None and _key(name) not in self._by_name:
            raise GeError(
                f"there is no label for the input {name!r}",
                advice="Add a line for it to the labels, or leave that input out.",
            )
        label = np.ravel(self._by_name[_key(name)] if self._by_name else self._in_order[number])
        if label.dtype.kind not in "iub":
            raise GeError(f"a label is the number of a class, not {label.tolist()[:1]}")
        return label

    def check_count(self, inputs: int) -> None:
        if len(self._in_order) > inputs:
            raise GeError(
                f"there are {len(self._in_order)} labels, for {inputs} inputs",
                advice="Give one label for each input.",
            )


def _read(lines: Lines) -> list[int] | dict[str, int]:
    """Lines of a class's number, each after its file's name or none so. A header may come first."""
    entries = []
    numbered = [(place, line) for place, line in lines.numbered() if line.strip(",; ")]
    for count, (place, line) in enumerate(item for item in numbered if item[1][0] != "#"):
        if match := _LINE.fullmatch(line):
            entries.append((match[1], int(match[2])))
        elif count or re.search(r"[0-9]\W*$", line):
            raise GeError(
                f"{place}: expected a class's number, after a file's name or alone, "
                f"but found {line!r}{punctuation_hint(line)}"
            )
    if len({name is None for name, _ in entries}) != 1:
        raise GeError(f"{lines.origin} must have a file's name on every line of labels, or on none")
    if entries[0][0] is None:
        return [label for _, label in entries]
    return each_once(lines.origin, ((_key(name), label) for name, label in entries))
