"""Reads and writes what a C call's pointers point to. A bad pointer is an `AclError`."""

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np

from ge_emu.card.errors import AclError, Code
from ge_emu.card.memory import Span
from ge_emu.card.mistakes import Mistake
from ge_emu.compat.ascendcl import values
from ge_emu.compat.ascendcl.table import CParameter
from ge_emu.compat.server.program import RemoteProgram
from ge_emu.compat.server.served_card import ServedCard

_MOST_ELEMENTS = 2**16  # no array of the interface comes near this


def subject_of(name: str) -> str:
    """What a report calls the parameter of this name."""
    return f"the argument {name!r}"


def checked_span(
    card: ServedCard, address: int, size: int, subject: str, *, is_read: bool = True
) -> Span:
    """The bytes behind a pointer, which the CPU must be able to touch."""
    if not address:
        raise AclError(Code.INVALID_PARAM, Mistake.NULL_POINTER, subject)
    return card.host_span(address, size, subject, is_read=is_read)


def read(card: ServedCard, address: int, c_type: str, subject: str) -> Any:
    """The value at `address`."""
    size = ctypes.sizeof(values.c_type(c_type))
    return values.from_bytes(c_type, checked_span(card, address, size, subject).array.tobytes())


def read_array(card: ServedCard, address: int, c_type: str, count: int, subject: str) -> list[Any]:
    """An array of `count` values of this type, from `address` on."""
    if not 0 <= count <= _MOST_ELEMENTS:
        raise AclError(Code.INVALID_PARAM, Mistake.BAD_ARRAY_LENGTH, subject, count=count)
    if not count:
        return []
    size = ctypes.sizeof(values.c_type(c_type))
    data = checked_span(card, address, count * size, subject).array.reshape(count, size)
    return [values.from_bytes(c_type, element.tobytes()) for element in data]


def result_span(card: ServedCard, address: int, parameter: CParameter) -> Span | None:
    """The checked bytes that will take a result, or None for an optional pointer that is null."""
    if parameter.is_optional and not address:
        return None
    size = ctypes.sizeof(values.c_type(values.pointee(parameter.type)))
    return checked_span(card, address, size, subject_of(parameter.name), is_read=False)


def write(card: ServedCard, address: int, c_type: str, value: object, name: str) -> None:
    """Write a value through the pointer of this name."""
    data = np.frombuffer(values.to_bytes(c_type, value), np.uint8)
    checked_span(card, address, data.size, subject_of(name), is_read=False).write(data)


@dataclass(frozen=True)
class ProgramFunction:
    """A function of the program. A call runs it on the thread whose call is being served."""

    program: RemoteProgram
    address: int

    @classmethod
    def at(cls, card: ServedCard, address: int, subject: str) -> "ProgramFunction":
        checked_span(card, address, 1, subject, is_read=False)
        return cls(card.program, address)

    def __call__(self, *arguments: int | None) -> None:
        self.program.call_function(self.address, *(argument or 0 for argument in arguments))
