"""Converts between Python's values and the bytes of the table's C types."""

import ctypes
import functools
import os
import re
from typing import Any

from ge_emu.compat.ascendcl.table import headers

STRING = "const char *"
WORD_BYTES = 8
_NUMBERS: dict[str, type] = {
    "char": ctypes.c_char,
    "int": ctypes.c_int,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
    "size_t": ctypes.c_size_t,
    **{
        f"{sign}int{bits}_t": getattr(ctypes, f"c_{sign}int{bits}")
        for sign in ("", "u")
        for bits in (8, 16, 32, 64)
    },
}
_ARRAY = re.compile(r"(.*?) ?\[(\d*)\](.*)")


def is_function_pointer(name: str) -> bool:
    return any("(*)" in header.typedefs.get(name, "") for header in headers())


def pointee(pointer: str) -> str:
    """The type that a pointer's type points to."""
    return pointer.removeprefix("const ").removesuffix("*").rstrip()


def is_struct(name: str) -> bool:
    """Whether this is a struct whose fields the program can see."""
    return any(name in header.structs for header in headers())


@functools.cache
def c_type(name: str) -> Any:
    """The ctypes class that has this type's layout. A pointer is a number."""
    name = name.removeprefix("const ")
    if array := _ARRAY.fullmatch(name):
        element, length, inner_sizes = array.groups()
        if not length:
            return ctypes.c_size_t
        return c_type(f"{element} {inner_sizes}".rstrip()) * int(length)
    if "*" in name:
        return ctypes.c_size_t
    for header in headers():
        if name in header.typedefs:
            return c_type("void *" if is_function_pointer(name) else header.typedefs[name])
        if name in header.enums:
            return ctypes.c_int
        if name in header.structs:
            fields = [(field, c_type(kind)) for field, kind in header.structs[name].items()]
            return type(name, (ctypes.Structure,), {"_fields_": fields})
    return _NUMBERS[name]


def to_bytes(name: str, value: object) -> bytes:
    """A value in the layout of a type. A struct comes from a dict, and what that lacks is zero."""
    kind = c_type(name)
    if isinstance(value, str):
        return os.fsencode(value).ljust(ctypes.sizeof(kind), b"\0")
    if issubclass(kind, ctypes.Structure | ctypes.Array):
        return bytes(_to_c(kind, value))
    return bytes(kind(value))


def _to_c(kind: Any, value: Any) -> Any:
    if issubclass(kind, ctypes.Structure):
        types: dict[str, Any] = {field[0]: field[1] for field in kind._fields_}
        return kind(**{field: _to_c(types[field], part) for field, part in value.items()})
    if isinstance(value, str):
        return os.fsencode(value)
    if issubclass(kind, ctypes.Array):
        return kind(*(_to_c(kind._type_, element) for element in value))
    return value


def from_bytes(name: str, data: bytes) -> Any:
    """The value that these bytes hold: a number, or a list or dict of such values."""
    kind = c_type(name)
    stored = kind.from_buffer_copy(data)
    if issubclass(kind, ctypes.Structure | ctypes.Array):
        return _from_c(stored)
    return stored.value


def _from_c(stored: object) -> object:
    if isinstance(stored, ctypes.Structure):
        return {field[0]: _from_c(getattr(stored, field[0])) for field in stored._fields_}
    if isinstance(stored, ctypes.Array):
        return list(map(_from_c, stored))
    return os.fsdecode(stored) if isinstance(stored, bytes) else stored
