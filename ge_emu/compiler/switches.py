"""Which passes are on: from `fusion_switch`, and from ATC's switch file in both its forms."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ge_emu.errors import GeError, each_once, listing, punctuation_hint, unknown_name
from ge_emu.files import PathLike, numbered_lines, read_json
from ge_emu.passes import pipeline
from ge_emu.passes.base import ALL_FUSION, GRAPH_FUSION, UB_FUSION

STATES = {"on": True, "off": False}


def resolve_switches(
    given: Mapping[str, Any], file: PathLike | None
) -> tuple[dict[str, bool], list[str]]:
    """The switches, of which the given ones win, and notes on those that have no effect."""
    known, states = pipeline.switch_names(), STATES | {True: True, False: False}
    for name, state in given.items():
        if name not in known:
            raise unknown_name("pass", name, known)
        if state not in list(states):
            raise GeError(f"fusion_switch: {name} must be True or False, not {state!r}")
    switches, notes = (
        ({}, []) if file is None else as_atc_would(each_once(file, _read(file)), str(file))
    )
    for step in pipeline.all_passes():
        if step.group and given.keys() & {step.group, ALL_FUSION}:
            switches.pop(step.name, None)
    return switches | {name: states[state] for name, state in given.items()}, notes


def as_atc_would(wanted: Mapping[str, bool], place: str) -> tuple[dict[str, bool], list[str]]:
    """ATC's switches reach neither the passes that GE locks, nor the host's."""
    steps = pipeline.all_passes()
    locked = {s.name for s in steps if s.locked or not s.group or s in pipeline.HOST_PASSES}
    known = pipeline.switch_names()
    switches = {name: state for name, state in wanted.items() if name in known}
    notes = []
    if stuck := [name for name, is_on in wanted.items() if name in locked and not is_on]:
        notes.append(f"{place}: GE does not let this switch off {listing(stuck)}")
    if others := [name for name in wanted if name not in known]:
        notes.append(f"{place}: not emulated, so its switch has no effect here: {listing(others)}")
        by_lower = {name.lower(): name for name in known}
        notes += [
            f"{place}: {n} is spelt {by_lower[n.lower()]}" for n in others if n.lower() in by_lower
        ]
    return switches | dict.fromkeys(sorted(locked), True), notes


def _read(path: PathLike) -> Iterator[tuple[str, bool]]:
    lines = [(place, line.partition("#")[0].strip()) for place, line in numbered_lines(path)]
    lines = [(place, line) for place, line in lines if line]
    if lines and lines[0][1][0] in "{[/":
        yield from _from_json(path, read_json(path))
        return
    for place, line in lines:
        if not (match := re.fullmatch(r"([\w.-]+)\s*:\s*(on|off)", line, re.ASCII)):
            raise GeError(
                f"{place}: expected PASS:on or PASS:off, but found {line!r}{punctuation_hint(line)}"
            )
        yield match[1], STATES[match[2]]


def _from_json(path: PathLike, content: Any) -> Iterator[tuple[str, bool]]:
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
