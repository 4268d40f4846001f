"""ATC's fusion switch file, in both its forms."""

import re
from collections.abc import Iterator
from typing import Any

from ge_emu.base.errors import GeError, each_once, punctuation_hint, unknown_name
from ge_emu.base.files import Lines, parse_json
from ge_emu.passes.base import ALL_FUSION, GRAPH_FUSION, UB_FUSION

STATES = {"on": True, "off": False}


def read_switches(file: Lines) -> dict[str, bool]:
    return each_once(file.origin, _entries(file))


def _entries(file: Lines) -> Iterator[tuple[str, bool]]:
    lines = [(place, line.partition("#")[0].strip()) for place, line in file.numbered()]
    lines = [(place, line) for place, line in lines if line]
    if lines and lines[0][1][0] in "{[/":
        yield from _from_json(file.origin, parse_json(file.origin, file.text))
        return
    for place, line in lines:
        if not (match := re.fullmatch(r"([\w.-]+)\s*:\s*(on|off)", line, re.ASCII)):
            raise GeError(
                f"{place}: expected PASS:on or PASS:off, but found {line!r}{punctuation_hint(line)}"
            )
        yield match[1], STATES[match[2]]


def _from_json(path: str, content: Any) -> Iterator[tuple[str, bool]]:
    def members(mapping: Any, allowed: list[str]) -> dict[str, Any]:
        if not isinstance(mapping, dict):
            example = '{"Switch": {"GraphFusion": {"PASS": "off"}, "UBFusion": {}}}'
            raise GeError(f"{path}: expected the form {example}")
        for key in mapping.keys() - set(allowed) if allowed else ():
            raise GeError(f"{path}: {unknown_name('key', key, allowed)}")
        return mapping

    groups = members(members(content, ["Switch"]).get("Switch"), [GRAPH_FUSION, UB_FUSION])
    for group, passes in groups.items():
        for name, state in members(passes, []).items():
            if state not in list(STATES):
                raise GeError(f'{path}: {name} must be "on" or "off", not {state!r}')
            yield group if name == ALL_FUSION else name, STATES[state]
