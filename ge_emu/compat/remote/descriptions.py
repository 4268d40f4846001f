"""Describes a class as JSON text, from which the other process makes its mirror."""

from __future__ import annotations

import builtins
import enum
import inspect
import json
from types import ClassMethodDescriptorType
from weakref import WeakKeyDictionary

_SPECIAL_METHODS = {
    *("__bool__", "__float__", "__fspath__", "__index__", "__int__", "__repr__", "__str__"),
    *("__contains__", "__delitem__", "__getitem__", "__len__", "__setitem__"),
    *("__array__", "__buffer__", "__call__", "__eq__", "__hash__"),
    *("__enter__", "__exit__", "__iter__", "__next__"),
}
# A class holds its module's globals, whose objects would miss their `__del__` if we held it.
_descriptions: WeakKeyDictionary[type, str] = WeakKeyDictionary()


def is_builtin_error(cls: type) -> bool:
    return issubclass(cls, BaseException) and getattr(builtins, cls.__name__, None) is cls


def describe_class(cls: type) -> str:
    description = _descriptions.get(cls)
    if description is None:
        description = _descriptions.setdefault(cls, _description(cls))
    return description


def _description(cls: type) -> str:
    fields: dict[str, object] = {"module": cls.__module__, "name": cls.__qualname__}
    if issubclass(cls, enum.IntEnum):
        fields["members"] = {name: int(member) for name, member in cls.__members__.items()}
    elif issubclass(cls, BaseException):
        fields["is_error"] = True
        bases = [base for base in cls.__bases__ if issubclass(base, BaseException)]
        fields["bases"] = list(map(describe_class, bases))
    else:
        fields["bases"] = [describe_class(base) for base in cls.__bases__ if base is not object]
        fields["methods"], fields["functions"] = _routines(cls)
    return json.dumps(fields)


def _routines(cls: type) -> tuple[list[str], list[str]]:
    """The names of a class's own methods: those that take an instance, and those that do not."""
    methods = []
    functions = []
    for name, member in vars(cls).items():
        if name.startswith("_") and name not in _SPECIAL_METHODS:
            continue
        if isinstance(member, (staticmethod, classmethod, ClassMethodDescriptorType)):
            functions.append(name)
        elif callable(member) and (
            inspect.isfunction(member) or inspect.ismethoddescriptor(member)
        ):
            methods.append(name)
    return methods, functions
