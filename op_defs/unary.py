"""Mathematical functions of one tensor."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ge_emu.chips.catalogue import Chip
from ge_emu.dialect import (
    CARRIED,
    FLOAT32,
    FLOATS,
    NUMBERS,
    UNCOUNTED,
    Array,
    Attr,
    Attrs,
    Elementwise,
    Emitter,
    Input,
    Lowered,
    Magnitude,
    NonNegative,
    Op,
    Output,
    Register,
    Tensor,
    VectorProgram,
)
from ge_emu.graph.dtypes import HALVES, SATURATE, DType, store


class Unary(Elementwise, abstract=True):
    """An element-wise function of one float tensor."""

    x = Input(FLOATS)
    y = Output(like=x)


def unary(
    name: str,
    doc: str,
    function: Callable[[Array], Array],
    dtypes: Sequence[DType] = FLOATS,
    **traits: object,
) -> type[Op]:
    """Define an op that ONNX and the vector kernel both know by this name."""
    port = Input(dtypes)
    members = {
        "__doc__": doc,
        "__module__": __name__,
        "x": port,
        "y": Output(like=port),
        "onnx": name,
        "opcode": name.lower(),
        "reference": staticmethod(function),
    }
    return type(name, (Unary,), members | traits)


def erf(x: Array) -> Array:
    return np.vectorize(math.erf, otypes=[np.float64])(x)


# The attributes of Exp and Log that leave x as it is. A base of -1 means e.
PLAIN_BASE_E = {"base": -1.0, "scale": 1.0, "shift": 0.0}
_SIGNED = tuple(dtype for dtype in NUMBERS if dtype.kind != "u")

Abs = unary(
    "Abs",
    "|x|",
    np.abs,
    NUMBERS,
    instructions=1,
    non_negative=NonNegative.ALWAYS,
    magnitude=Magnitude.FIRST,
)
Neg = unary("Neg", "-x", np.negative, _SIGNED, instructions=1, magnitude=Magnitude.FIRST)
Sign = unary("Sign", "-1, 0 or 1.", np.sign, NUMBERS, instructions=UNCOUNTED)
Sqrt = unary("Sqrt", "Square root.", np.sqrt, instructions=2)
Log = unary("Log", "Natural logarithm.", np.log, instructions=2, unmodelled=PLAIN_BASE_E)
Erf = unary("Erf", "The error function.", erf, instructions=10)
Floor = unary("Floor", "Round down.", np.floor, instructions=1)
Ceil = unary("Ceil", "Round up.", np.ceil, instructions=1)
Round = unary(
    "Round",
    "Round to the nearest integer, ties to even.",
    np.rint,
    instructions=1,
    unmodelled={"decimals": 0},
)
Sin = unary("Sin", "Sine.", np.sin, instructions=10)
Cos = unary("Cos", "Cosine.", np.cos, instructions=10)
Tan = unary("Tan", "Tangent.", np.tan, instructions=UNCOUNTED)
Asin = unary("Asin", "Inverse sine.", np.arcsin, instructions=UNCOUNTED)
Acos = unary("Acos", "Inverse cosine.", np.arccos, instructions=UNCOUNTED)
Atan = unary("Atan", "Inverse tangent.", np.arctan, instructions=UNCOUNTED)
Sinh = unary("Sinh", "Hyperbolic sine.", np.sinh, instructions=UNCOUNTED)
Cosh = unary("Cosh", "Hyperbolic cosine.", np.cosh, instructions=UNCOUNTED)
Relu = unary(
    "Relu",
    "max(x, 0)",
    lambda x: np.maximum(x, 0),
    _SIGNED,
    instructions=1,
    non_negative=NonNegative.ALWAYS,
)


class Reciprocal(Unary):
    """1 / x"""

    onnx = "Reciprocal"
    instructions = 2

    def reference(self, x: Array) -> Array:
        return 1 / x

    def vectorize(self, p: VectorProgram, x: Tensor) -> Register:
        return p("div", 1.0, x)


class Muls(Unary):
    """x times a number, which is first rounded to the dtype `value_type`."""

    value = Attr(kind=float)
    value_type = Attr(FLOAT32, choices=CARRIED)
    instructions = 1

    @property
    def factor(self) -> float:
        is_wide = self.value_type == FLOAT32
        return self.value if is_wide else float(store(self.value, self.value_type, SATURATE))

    def reference(self, x: Array) -> Array:
        return x * self.factor

    def vectorize(self, p: VectorProgram, x: Tensor) -> Register:
        return p("mul", x, self.factor)

    def lower(self, g: Emitter, x: Tensor) -> Lowered:
        return g.Mul(x, self.factor)

    def chip_attributes(self, chip: Chip) -> Attrs:
        is_narrow = chip.narrow_factors and self.result_dtype in HALVES
        return {"value_type": self.result_dtype} if is_narrow else {}
