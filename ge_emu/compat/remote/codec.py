"""Turns values into pickles that any Python reads, and back.

| Value | Travels as |
| --- | --- |
| Numbers, text, bytes, containers, paths, and numpy's arrays, scalars and dtypes | A copy |
| An IntEnum, an exception, or a class that can be imported | Its mirror |
| Anything else, or a value in `Lent` | A proxy, or as itself when that comes back |
"""

from __future__ import annotations

import sys
import traceback
from collections import deque
from collections.abc import Mapping
from enum import IntEnum
from importlib import import_module
from io import BytesIO
from itertools import count
from pathlib import Path, PurePath
from pickle import Pickler, Unpickler
from typing import Any, Iterator

from . import arrays
from .descriptions import describe_class, is_builtin_error
from .mailbox import DATA_START, PICKLE_PROTOCOL, EncodedValue
from .mirrors import REFERENCE, Mirrors, ObjectProxy, ObjectReference, is_mirror

_SCALARS = frozenset({type(None), bool, int, float})
_PLAIN = _SCALARS | {str, tuple, list, dict, set, frozenset, bytearray}
_COPIED_BASES: tuple[Any, ...] = (int, float, list, tuple)  # a subclass travels as its base
_LEAST_RUN = 2**12  # fewer bytes than this lie in the pickle
_ORIGINAL = "_ge_emu_original"  # a mirrored error's proxy of the one that was raised


class Lent:
    """Marks a value that the receiver only hands back, and that must then be the same object."""

    def __init__(self, value: object) -> None:
        self.value = value


def lend(value: object) -> object:
    return value if type(value) in _SCALARS else Lent(value)


def resolve(module: str, path: str) -> Any:
    """What a dotted path names in a module."""
    found = sys.modules.get(module) or import_module(module)
    for name in path.split("."):
        found = getattr(found, name)
    return found


class _Loan:
    """An object that the other process has a proxy of.

    The release can overtake another thread's message that mentions the object. So the loan ends
    with the last of these to arrive. It needs no lock, which a stopped thread could keep.
    """

    def __init__(self, value: object) -> None:
        self.value = value
        self.arrivals = count()
        self.last_arrival = -1


class Loans:
    """The objects that this process has lent, and the releases that it owes the other."""

    def __init__(self) -> None:
        self._loans: dict[int, _Loan] = {}
        self._numbers = count()
        self.released: deque[tuple[int, Iterator[int]]] = deque()

    def add(self, value: object) -> int:
        number = next(self._numbers)
        self._loans[number] = _Loan(value)
        return number

    def mentioned(self, number: int) -> object:
        """The object that a message names."""
        loan = self._loans[number]
        if next(loan.arrivals) == loan.last_arrival:
            del self._loans[number]
        return loan.value

    def take_releases(self) -> list[tuple[int, int]]:
        """Each reference that has gone, with the count of messages that mentioned it."""
        releases = []
        while self.released:
            try:
                number, mentions = self.released.popleft()
            except IndexError:  # another thread was faster
                break
            releases.append((number, next(mentions)))
        return releases

    def release(self, releases: list[tuple[int, int]]) -> None:
        for number, mentions in releases:
            self._loans[number].last_arrival = mentions
            self.mentioned(number)


class ValueEncoder(Pickler):
    """Encodes one value. With `lends_data`, arrays and bytes are lent, and not copied."""

    def __init__(self, loans: Loans, *, lends_data: bool, lends_errors: bool) -> None:
        self._file = BytesIO()
        super().__init__(self._file, PICKLE_PROTOCOL)
        self._loans = loans
        self._lends_data = lends_data
        self._lends_errors = lends_errors
        self._runs: list[memoryview] = []
        self._end = DATA_START

    def encode(self, value: object) -> EncodedValue:
        self.dump(value)
        return EncodedValue(self._file.getvalue(), self._runs)

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        """The name of a method of `ValueDecoder` and its arguments, or None for a plain value."""
        if type(value) in _PLAIN:
            return None
        if isinstance(value, Lent):
            return self._reference(value.value)
        if isinstance(value, ObjectProxy):
            return self._reference(value)
        if isinstance(value, bytes):
            if self._lends_data:
                return self._reference(value)
            if type(value) is bytes and len(value) < _LEAST_RUN:
                return None
            return "bytes", self._run(memoryview(value))
        return self._numpy_value(value) or self._other_value(value) or self._reference(value)

    def _run(self, data: memoryview) -> tuple[int, int]:
        self._runs.append(data)
        self._end += len(data)
        return self._end - len(data), self._end

    def _reference(self, value: object) -> tuple[Any, ...]:
        if not (isinstance(value, ObjectProxy) and REFERENCE in vars(value)):
            # The mirror of an error or an enum is no proxy's class.
            cls = object if isinstance(value, (BaseException, IntEnum)) else type(value)
            return "proxy", describe_class(cls), self._loans.add(value)
        reference = vars(value)[REFERENCE]
        if reference.released is not self._loans.released:
            raise RuntimeError(
                f"this {type(value).__name__} is of the process that this one was forked from, "
                "so, as on a card, it cannot be used here: make another"
            )
        next(reference.mentions)
        return "own", reference.number

    def _numpy_value(self, value: Any) -> tuple[Any, ...] | None:
        if not arrays.has_numpy():
            return None
        numpy = arrays.numpy()
        if isinstance(value, numpy.ndarray):
            return self._reference(value) if self._lends_data else self._array("array", value)
        if isinstance(value, numpy.generic):
            return self._array("scalar", numpy.asarray(value))
        if isinstance(value, memoryview):
            return self._array("memoryview", numpy.asarray(value))
        if isinstance(value, numpy.dtype):
            return ("dtype", *arrays.describe_dtype(value))
        return None

    def _array(self, kind: str, array: Any) -> tuple[Any, ...]:
        layout, items = arrays.take_apart(array)
        return kind, layout, items if isinstance(items, list) else self._run(items)

    def _other_value(self, value: Any) -> tuple[Any, ...] | None:
        if isinstance(value, BaseException):
            return self._error(value)
        if isinstance(value, IntEnum):
            return "member", describe_class(type(value)), int(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, PurePath):
            return "path", str(value)
        if value is NotImplemented:
            return "named", "builtins", "NotImplemented"
        if isinstance(value, Mapping):
            return "plain", dict(value)
        if isinstance(value, str):
            return "plain", str.__str__(value)
        for base in _COPIED_BASES:
            if isinstance(value, base):
                return "plain", base(value)
        return None

    def _class(self, cls: type) -> tuple[Any, ...] | None:
        if is_mirror(cls):
            return ("named", *vars(cls)["_ge_emu_origin"])
        is_importable = getattr(sys.modules.get(cls.__module__), cls.__qualname__, None) is cls
        if is_importable or issubclass(cls, IntEnum):
            return "mirror", describe_class(cls)
        return None

    def _error(self, error: BaseException) -> tuple[Any, ...]:
        if _ORIGINAL in vars(error):
            return self._reference(vars(error)[_ORIGINAL])
        arguments: tuple[object, ...] = (str(error),)
        if isinstance(error, OSError) and error.errno:
            arguments = error.errno, error.strerror, error.filename
        elif is_builtin_error(type(error)) and all(type(part) in _PLAIN for part in error.args):
            arguments = error.args
        attributes: dict[str, object] = {}
        notes = list(getattr(error, "__notes__", ()))
        if self._lends_errors:
            attributes[_ORIGINAL] = Lent(error)
            notes.append("".join(["In the program:\n", *traceback.format_tb(error.__traceback__)]))
        if notes:
            attributes["__notes__"] = notes
        return "error", describe_class(type(error)), arguments, attributes


class ValueDecoder(Unpickler):
    """Decodes one value, and copies its runs of bytes out of `memory`."""

    def __init__(self, pickle: bytes, memory: memoryview, loans: Loans, mirrors: Mirrors) -> None:
        super().__init__(BytesIO(pickle))
        self._memory = memory
        self._loans = loans
        self._mirrors = mirrors

    def persistent_load(self, parts: tuple[Any, ...]) -> object:
        return getattr(self, f"_{parts[0]}")(*parts[1:])

    def _plain(self, value: object) -> object:
        return value

    def _path(self, text: str) -> Path:
        return Path(text)

    def _bytes(self, run: tuple[int, int]) -> bytes:
        return bytes(self._memory[slice(*run)])

    def _array(self, layout: tuple[Any, ...], items: Any) -> Any:
        is_run = isinstance(items, tuple)
        return arrays.put_together(layout, self._memory[slice(*items)] if is_run else items)

    def _scalar(self, layout: tuple[Any, ...], items: Any) -> object:
        return self._array(layout, items)[()]

    def _memoryview(self, layout: tuple[Any, ...], items: Any) -> memoryview:
        return self._array(layout, items).data

    def _dtype(self, layout: object, name: str) -> object:
        return arrays.build_dtype(layout, name)

    def _named(self, module: str, path: str) -> object:
        return resolve(module, path)

    def _mirror(self, description: str) -> type:
        return self._mirrors.of(description)

    def _member(self, description: str, number: int) -> object:
        return self._mirrors.of(description)(number)

    def _error(self, description: str, arguments: tuple, attributes: dict) -> BaseException:
        cls = self._mirrors.of(description)
        try:
            error = cls(*arguments)
        except TypeError:  # its built-in base wants more, as UnicodeDecodeError does
            error = cls.__new__(cls, *arguments)
        vars(error).update(attributes)
        return error

    def _proxy(self, description: str, number: int) -> ObjectProxy:
        return self._mirrors.proxy(description, ObjectReference(number, self._loans.released))

    def _own(self, number: int) -> object:
        return self._loans.mentioned(number)
