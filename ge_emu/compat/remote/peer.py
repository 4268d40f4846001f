"""What the two processes have in common: each can ask the other to act on its objects."""

from __future__ import annotations

import abc
import functools
import inspect
from importlib import import_module
from types import ModuleType
from typing import Any, Callable

from . import in_program
from .codec import Lent, Loans, ValueDecoder, ValueEncoder, resolve
from .mailbox import EncodedValue, Mailbox
from .mirrors import Mirrors

# A message starts with one of these, or else with the name of an operation.
RESULT = "result"
ERROR = "error"
Message = list  # that name, and then the arguments
_CALL_BACK = "_ge_emu_call_back"  # through which an object reaches the methods of its subclass


@functools.lru_cache(None)
def _with_overrides(cls: type, names: tuple[str, ...]) -> type:
    """A subclass that leaves these methods to the other process's subclass of the mirror."""

    def override(name: str) -> Callable[..., object]:
        return lambda self, /, *args, **kwargs: vars(self)[_CALL_BACK](name, args, kwargs)

    return type(cls.__name__, (cls,), {_CALL_BACK: None, **{n: override(n) for n in names}})


def _allocate(module: str, name: str, overrides: list[str], call_back: object) -> Lent:
    cls = resolve(module, name)
    if not overrides:
        return Lent(cls.__new__(cls))
    instance = cls.__new__(_with_overrides(cls, tuple(overrides)))
    vars(instance)[_CALL_BACK] = call_back
    return Lent(instance)


def _call_method(instance: object, name: str, args: tuple, kwargs: dict) -> object:
    cls = type(instance)
    if _CALL_BACK in vars(cls):  # the call has been through the override already
        (cls,) = cls.__bases__
    return getattr(cls, name)(instance, *args, **kwargs)


def _call_function(module: str, path: str, args: tuple, kwargs: dict) -> object:
    return resolve(module, path)(*args, **kwargs)


def _describe_module(name: str) -> dict[str, Any]:
    """A module's public members. Of a function it gives the arguments that must be lent."""
    module = import_module(name)
    public = [member for member in vars(module) if not member.startswith("_")]
    functions = {}
    values = {}
    submodules = {}
    for member in getattr(module, "__all__", public):
        value = getattr(module, member)
        if inspect.isfunction(value):
            parameters = inspect.signature(value).parameters.values()
            lent = [index for index, each in enumerate(parameters) if each.annotation is object]
            functions[member] = value.__doc__, lent
        elif not isinstance(value, ModuleType):
            values[member] = value
        elif value.__name__ == f"{name}.{member}":
            submodules[member] = _describe_module(value.__name__)
    return {"doc": module.__doc__, "functions": functions, "values": values, "modules": submodules}


_OPERATIONS: dict[str, Callable[..., object]] = {
    "allocate": _allocate,
    "dir": dir,
    "function": _call_function,
    "get": getattr,
    "has": lambda instance, name: name in dir(instance),
    "in_program": lambda name, args: getattr(in_program, name)(*args),
    "member": resolve,
    "method": _call_method,
    "module": _describe_module,
    "nothing": lambda: None,
    "set": setattr,
}


class Peer(abc.ABC):
    """One of the two processes. While it waits for an answer, it serves the other's questions."""

    lends_errors = False  # whether one that it raises comes back as itself, with its traceback

    def __init__(self) -> None:
        self.loans = Loans()
        self.mirrors = Mirrors(self.ask, self.send_releases)

    @abc.abstractmethod
    def ask(self, operation: str, *arguments: object) -> Any:
        """Have the other process carry out an operation, and return or raise what that does."""

    @abc.abstractmethod
    def send_releases(self) -> None:
        """Tell the other process of the proxies that have gone, ahead of the next message."""

    def encode(self, message: Message, lends_data: bool = False) -> EncodedValue:
        encoder = ValueEncoder(self.loans, lends_data=lends_data, lends_errors=self.lends_errors)
        return encoder.encode(message)

    def receive(self, mailbox: Mailbox) -> tuple[Message, Any]:
        """The message in a mailbox, and the sender's news."""
        pickle, (releases, news) = mailbox.read()
        try:
            return ValueDecoder(pickle, mailbox.memory, self.loans, self.mirrors).load(), news
        finally:
            self.loans.release(releases)

    def carry_out(self, question: Message) -> EncodedValue:
        """The answer to a question. That is emptied, so that its proxies go with the answer."""
        try:
            result = _OPERATIONS[question[0]](*question[1:])
            return self.encode([RESULT, result], lends_data=question[0] == "in_program")
        except Exception as error:  # noqa: BLE001 - the other process raises it
            return self.encode([ERROR, error])
        finally:
            question.clear()


def outcome(answer: Message) -> Any:
    """Return an answer's result, or raise its error."""
    if answer[0] == ERROR:
        raise answer.pop()  # in a variable, it would be in a cycle with its traceback
    return answer[1]
