"""The table of options, as flags of every command that compiles."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from ge_emu.cli.common import Plugins, load_plugins
from ge_emu.options import TABLE, Option


def _parameter(name: str, kind: Any, default: Any = None) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)


def _flag(option: Option) -> inspect.Parameter:
    text = option.help.replace("`", "")
    if option.is_switch:
        return _parameter(
            option.name, Annotated[bool, typer.Option(*option.flags, help=text)], False
        )
    kind: Any = list[str] if option.is_many else Path if option.is_file else str
    text += f"  [default: {option.default}]" * bool(option.default)
    flag = typer.Option(*option.flags, metavar=option.value, help=text)
    return _parameter(option.name, Annotated[kind | None, flag])


def _value(option: Option, given: Any) -> Any:
    if option.is_switch:
        return not option.default
    return dict.fromkeys(given, False) if option.is_many else given


def takes_compile_options(command: Callable[..., None]) -> Callable[..., None]:
    """The command gets those that are given as its first argument."""

    def with_options(plugin: list[Path] | None, **flags: Any) -> None:
        load_plugins(plugin)
        given = {name: flags.pop(name) for name in TABLE}
        options = {n: _value(TABLE[n], v) for n, v in given.items() if v not in (None, False, [])}
        command(options, **flags)

    # A signature is the one way to declare flags that typer keeps from release to release.
    _, *own = inspect.signature(command).parameters.values()
    parameters = [*own, *map(_flag, TABLE.values()), _parameter("plugin", Plugins)]
    with_options.__name__, with_options.__doc__ = command.__name__, command.__doc__
    with_options.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_options.__annotations__ = {p.name: p.annotation for p in parameters}
    return with_options
