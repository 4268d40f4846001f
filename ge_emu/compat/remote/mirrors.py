"""Classes that stand for those of the other process, and proxies for its objects."""

from __future__ import annotations

import builtins
import enum
import json
import weakref
from collections import deque
from itertools import count
from typing import Any, Callable, Iterator

from .descriptions import is_builtin_error

REFERENCE = "_ge_emu_reference"  # a proxy's attribute, under a name that no subclass will use
Ask = Callable[..., Any]  # has the other process carry out an operation of `peer.py`


class ObjectReference:
    """The number of an object that the other process has lent. It joins `released` as it goes."""

    after_release: Callable[[], None] | None = None

    def __init__(self, number: int, released: deque[tuple[int, Iterator[int]]]) -> None:
        self.number = number
        self.released = released
        self.mentions = count()  # of the times that it has been sent to its owner

    def __del__(self) -> None:
        self.released.append((self.number, self.mentions))
        if self.after_release:
            self.after_release()


class ObjectProxy:
    """The base of each mirror whose instances are in the other process.

    An attribute that the object there lacks can be set too, and stays in this process.
    """

    _ge_emu_mirrors: Mirrors
    _ge_emu_origin: tuple[str, str]  # the module and the name of the class there

    def __init__(self, /, *args: object, **kwargs: object) -> None:
        mirrors = self._ge_emu_mirrors
        overrides = _overridden_methods(type(self))
        # The call back holds us weakly, since the other process keeps it as long as the object.
        call_back = _method_caller(weakref.ref(self)) if overrides else None
        reference = vars(mirrors.ask("allocate", *self._ge_emu_origin, overrides, call_back))
        vars(self)[REFERENCE] = reference[REFERENCE]
        # What a program makes itself may hold much of a device, which other processes can see.
        reference[REFERENCE].after_release = mirrors.send_releases
        mirrors.ask("method", self, "__init__", args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or REFERENCE not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return self._ge_emu_mirrors.ask("get", self, name)

    def __setattr__(self, name: str, value: object) -> None:
        is_ours = REFERENCE not in vars(self) or name in vars(self) or hasattr(type(self), name)
        if is_ours or not self._ge_emu_mirrors.ask("has", self, name):
            object.__setattr__(self, name, value)
        else:
            self._ge_emu_mirrors.ask("set", self, name, value)

    def __dir__(self) -> list[str]:
        return sorted({*object.__dir__(self), *self._ge_emu_mirrors.ask("dir", self)})

    def __reduce__(self) -> Any:
        raise TypeError(f"cannot pickle {type(self).__name__!r} object")


def is_mirror(cls: type) -> bool:
    """Whether a class stands for one of the other process, and is no subclass made in this one."""
    return "_ge_emu_origin" in vars(cls)


def _overridden_methods(cls: type) -> list[str]:
    """The public methods of a mirror that this subclass of it replaces."""
    mirror = next(filter(is_mirror, cls.__mro__))
    if mirror is cls:
        return []
    names = [name for name in dir(mirror) if not name.startswith("_")]
    return [name for name in names if getattr(cls, name) is not getattr(mirror, name)]


def _method_caller(instance: weakref.ref[ObjectProxy]) -> Callable[..., object]:
    return lambda name, args, kwargs: getattr(instance(), name)(*args, **kwargs)


def _reduce_error(error: BaseException) -> tuple[type, tuple[object, ...]]:
    """Pickle a mirrored error as its built-in base, so that it can leave a worker of a pool."""
    return next(filter(is_builtin_error, type(error).__mro__)), error.args


class Mirrors:
    """Makes one mirror for each description of a class."""

    def __init__(self, ask: Ask, send_releases: Callable[[], None]) -> None:
        self.ask = ask
        self.send_releases = send_releases
        self._classes: dict[str, Any] = {}

    def of(self, description: str) -> Any:
        if description not in self._classes:
            self._classes.setdefault(description, self._make(json.loads(description)))
        return self._classes[description]

    def proxy(self, description: str, reference: ObjectReference) -> ObjectProxy:
        proxy = object.__new__(self.of(description))
        vars(proxy)[REFERENCE] = reference
        return proxy

    def _make(self, fields: dict[str, Any]) -> Any:
        module = fields["module"]
        name = fields["name"].rpartition(".")[2]
        if "members" in fields:
            return enum.IntEnum(name, fields["members"], module=module)
        bases = tuple(map(self.of, fields.get("bases", ())))
        namespace: dict[str, object] = {"__module__": module}
        if fields.get("is_error"):
            if module == "builtins" and hasattr(builtins, name):
                return getattr(builtins, name)
            return type(name, bases, {**namespace, "__reduce__": _reduce_error})
        namespace.update(_ge_emu_mirrors=self, _ge_emu_origin=(module, fields["name"]))
        for method in fields["methods"]:
            namespace[method] = self._method(method)
        for function in fields["functions"]:
            namespace[function] = staticmethod(self._function(module, fields["name"], function))
        return type(name, bases or (ObjectProxy,), namespace)

    def _method(self, name: str) -> Callable[..., object]:
        def method(proxy: ObjectProxy, /, *args: object, **kwargs: object) -> object:
            return self.ask("method", proxy, name, args, kwargs)

        method.__name__ = name
        return method

    def _function(self, module: str, class_name: str, name: str) -> Callable[..., object]:
        path = f"{class_name}.{name}"
        return lambda *args, **kwargs: self.ask("function", module, path, args, kwargs)
