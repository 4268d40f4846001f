"""The `atc` line that compiles for a card what these options compile here."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ge_emu.compiler.shapes import GEAR_OPTIONS
from ge_emu.options import TABLE, Options


def _input_shape(options: Options, shapes: Mapping[str, Sequence[int]]) -> object:
    """atc needs every size, so those of the input that was run stand in for open ones."""
    stated = options.get("input_shape")
    is_dynamic = "~" in str(stated) or any(map(options.get, GEAR_OPTIONS))
    # AIPP's image has another shape than the model's input.
    if options.get("insert_op_conf") or (stated and is_dynamic):
        return stated
    return ";".join(f"{name}:{','.join(map(str, shape))}" for name, shape in shapes.items())


def _flag_value(name: str, value: object) -> object:
    if not isinstance(value, bool):
        return value
    return str(int(value)) if TABLE[name].is_switch else str(value).lower()


def atc_command(
    model: Path,
    keep_file: Path | None,
    options: Options,
    soc: str,
    shapes: Mapping[str, Sequence[int]],
) -> str:
    switches = (options.get("fusion_switch") or {}).items()
    flags: dict[str, Any] = {
        "model": model,
        "framework": 5,
        "output": model.with_suffix(""),
        "soc_version": soc,
        **{
            flag: _flag_value(name, value)
            for name, value in options.items()
            if (flag := TABLE[name].atc_flag) and name not in ("soc", "cann")
        },
        "input_shape": _input_shape(options, shapes),
        "optimization_switch": ";".join(
            f"{name}:{'on' if on else 'off'}"
            for name, on in switches
            if not name.startswith("Host")
        ),
        "keep_dtype": keep_file,
    }
    return shlex.join(["atc", *(f"--{name}={value}" for name, value in flags.items() if value)])
