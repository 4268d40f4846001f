"""Reads the table of AscendCL's interface, which has one TOML file for each header.

A function is its C declaration, with the pyACL call that models it, or "" if none does. `out` marks
a pointer that takes a result, and `optional out` one that may also be null.

The build runs this file before ge-emu is installed, so it imports the standard library alone.
"""

import functools
import re
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

_DECLARATION = re.compile(r"(.+?) ?(\w+)\((.*)\)")
# A type is one word, with qualifiers and stars. A name may follow it, and then an array's sizes.
_PARAMETER = re.compile(
    r"(optional )?(out )?((?:const )?[\w.]+(?: ?\*| const\b)*) ?(\w*) ?((?:\[\d*\])*)"
)
VARIADIC = "..."


class CParameter(NamedTuple):
    """One parameter of a C function."""

    type: str  # with an array's sizes, as in "int64_t [][2]"
    name: str  # "" if the table gives none
    is_result: bool
    is_optional: bool

    @classmethod
    def parse(cls, text: str) -> "CParameter":
        match = _PARAMETER.fullmatch(text)
        if match is None:
            raise ValueError(f"{text!r} is no parameter")
        optional, out, base, name, sizes = match.groups()
        return cls(f"{base} {sizes}".rstrip(), name, bool(out), bool(optional))


class CFunction(NamedTuple):
    """One function of the interface."""

    name: str
    returns: str
    parameters: list[CParameter]
    twin: str  # the pyACL call that models it, or ""

    @classmethod
    def parse(cls, declaration: str, twin: str) -> "CFunction":
        match = _DECLARATION.fullmatch(declaration)
        if match is None:
            raise ValueError(f"{declaration!r} is no declaration")
        returns, name, parameters = match.groups()
        texts = [] if parameters == "void" else parameters.split(", ")
        return cls(name, returns, list(map(CParameter.parse, texts)), twin)


class FunctionGroup(NamedTuple):
    """Functions that stand together in a header, under one comment."""

    comment: str
    functions: list[CFunction]


@dataclass(frozen=True)
class CHeader:
    """One header. Each dict is by name, in the order in which C needs the declarations."""

    path: str
    comment: str
    includes: list[str]
    needs_macro: str = ""  # without which it does not compile
    enums_have_typedefs: bool = True
    deprecated: list[str] = field(default_factory=list)  # functions
    opaque_structs: list[str] = field(default_factory=list)
    typedefs: dict[str, str] = field(default_factory=dict)
    macros: dict[str, int | str] = field(default_factory=dict)
    constants: dict[str, dict[str, int]] = field(default_factory=dict)  # by their type first
    enums: dict[str, dict[str, int]] = field(default_factory=dict)
    structs: dict[str, dict[str, str]] = field(default_factory=dict)  # each field's type
    groups: list[FunctionGroup] = field(default_factory=list)


def _read_header(path: Path) -> CHeader:
    fields: dict[str, Any] = tomllib.loads(path.read_text(encoding="utf-8"))
    groups = []
    for group in fields.pop("groups", []):
        declared = [CFunction.parse(*entry) for entry in group["functions"].items()]
        groups.append(FunctionGroup(group["comment"], declared))
    return CHeader(**fields, groups=groups)


@functools.cache
def headers() -> list[CHeader]:
    return list(map(_read_header, sorted(Path(__file__).with_name("interface").glob("*.toml"))))


@functools.cache
def functions() -> dict[str, CFunction]:
    """Every function of every header, by name."""
    groups = [group for header in headers() for group in header.groups]
    return {function.name: function for group in groups for function in group.functions}
