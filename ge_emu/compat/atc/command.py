"""The `atc` line that compiles for a card what these options compile here."""

import itertools
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ge_emu.compiler.model import CompiledModel, aipp_of
from ge_emu.compiler.shapes import GEAR_OPTIONS
from ge_emu.dialect.node import OpNode
from ge_emu.options import TABLE, Options
from ge_emu.runtime.feeds import Feeds


def needed_shapes(
    model: CompiledModel, samples: Iterable[Feeds], grows: bool
) -> dict[str, list[int]]:
    """For atc, an open size is fixed if all samples agree on it, unless the inputs will grow."""
    is_open = any(spec.nbytes is None for spec in model.inputs)
    if not is_open and any(map(aipp_of, model.graph.inputs)):
        return {}  # dynamic AIPP has an input that the source lacks
    seen = {
        tuple(getattr(sample[spec.name], "shape", ()) for spec in model.inputs)
        for sample in itertools.islice(samples, None if is_open else 1)
    }
    shapes = {}
    for value, spec, given in zip(model.graph.inputs, model.inputs, zip(*seen)):
        sizes = [axis[0] if len(set(axis)) == 1 and axis[0] else -1 for axis in zip(*given)]
        if aipp := aipp_of(value):  # atc wants the shape behind it
            behind = OpNode(aipp).outputs[0].shape
            sizes[1:] = [size if isinstance(size, int) else -1 for size in behind[1:]]
        elif grows and spec.shape:
            sizes[1:] = [size if isinstance(size, int) else -1 for size in spec.shape[1:]]
        shapes[spec.name] = sizes
    return shapes


def _input_shape(options: Options, shapes: Mapping[str, Sequence[int]]) -> object:
    stated = options.get("input_shape")
    is_dynamic = "~" in str(stated) or "-1" in re.split(r"[:,;\s]", str(stated))
    if stated and (is_dynamic or not shapes or any(map(options.get, GEAR_OPTIONS))):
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
