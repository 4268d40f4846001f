"""The shapes that ais_bench's flags and set_ methods choose."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ge_emu.base.errors import GeError, unknown_name
from ge_emu.compiler.model import CompiledModel, TensorSpec
from ge_emu.compiler.shapes import parse_input_shape


def chosen_shapes(model: CompiledModel, flag: str, value: str) -> list[list[TensorSpec]]:
    """The inputs' shapes under a flag such as --dymBatch. Only --dymShape_range gives several."""
    if flag in ("dymBatch", "dymHW"):
        gears = {gear.gear: gear.inputs for gear in model.gears}
        if (name := value.replace(" ", "")) not in gears:
            choices = "; ".join(gears) or "none, since the model has fixed shapes"
            raise GeError(f"--{flag}: no gear {value} was compiled; the gears are: {choices}")
        return [gears[name]]
    specs = {spec.name: spec for spec in model.inputs}
    series = []
    for text in _series(value) if flag == "dymShape_range" else [value]:
        shapes = parse_input_shape(text, f"--{flag}")
        for name, shape in shapes.items():
            if name not in specs:
                raise unknown_name(f"input in --{flag}:", name, specs)
            if not all(isinstance(size, int) and size > 0 for size in shape):
                raise GeError(f"--{flag}: the sizes of {name!r} must be positive numbers")
        series.append(
            [replace(s, shape=tuple(shapes[n])) if n in shapes else s for n, s in specs.items()]
        )
    return series


def _series(text: str) -> Iterator[str]:
    """`200~203` is each size from the one to the other, and `200-300` is those two."""
    parts = re.split(r"(?<=[:,])([0-9]{1,9}(?:~[0-9]{1,9}|(?:-[0-9]{1,9})+))(?=[,;]|$)", text)
    choices: list[Sequence[object]] = []
    for index, part in enumerate(parts):
        if index % 2 and "~" in part:
            low, high = map(int, part.split("~"))
            choices.append(range(low, high + 1))
        else:
            choices.append(part.split("-") if index % 2 else [part])
    if not 0 < math.prod(map(len, choices)) <= 10_000:
        raise GeError("--dymShape_range must give from 1 to 10000 shapes")
    return ("".join(map(str, chosen)) for chosen in itertools.product(*choices))
