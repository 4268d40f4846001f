"""Makes modules in the program that stand for those of the card's process."""

from __future__ import annotations

import functools
import sys
from sys import is_finalizing
from types import ModuleType
from typing import Any, Callable

from .client import CardClient
from .codec import lend


@functools.lru_cache(None)
def _client() -> CardClient:
    return CardClient()


def mirror_module(name: str, original: str) -> None:
    """Put a mirror of the server's module `original` into `sys.modules`, with its submodules."""
    client = _client()
    _install(client, name, original, client.ask("module", original))


def _install(client: CardClient, name: str, original: str, members: dict[str, Any]) -> ModuleType:
    def missing_member(member: str) -> object:
        if member.startswith("__"):
            raise AttributeError(member)
        return client.ask("member", original, member)

    module = ModuleType(name, members["doc"])
    vars(module).update(members["values"], __getattr__=missing_member)
    for member, (doc, lent) in members["functions"].items():
        function = _function(client, original, member, lent)
        function.__name__ = member
        function.__qualname__ = member
        function.__module__ = name
        function.__doc__ = doc
        setattr(module, member, function)
    for member, inner in members["modules"].items():
        setattr(module, member, _install(client, f"{name}.{member}", f"{original}.{member}", inner))
    sys.modules[name] = module
    return module


def _function(client: CardClient, module: str, name: str, lent: list[int]) -> Callable[..., object]:
    is_ending = is_finalizing  # this module's globals may be gone by then

    def function(*args: object, **kwargs: object) -> object:
        try:
            if lent:
                args = tuple(lend(arg) if n in lent else arg for n, arg in enumerate(args))
            return client.ask("function", module, name, args, kwargs)
        except Exception:
            if not is_ending():
                raise
            # The call is from a __del__, after Python has taken our modules apart.
            return 0

    return function
