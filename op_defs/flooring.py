"""Division that rounds down, and its remainder."""

import numpy as np

from ge_emu.dialect import (
    INTEGERS,
    UNCOUNTED,
    Array,
    Case,
    CaseSampler,
    Emitter,
    Lowered,
    NonNegative,
    Tensor,
)
from ge_emu.graph.dtypes import FLOAT64
from ge_emu.op_defs.arithmetic import Binary, check_divisor, lower_quotient


class Flooring(Binary, abstract=True):
    """A part of x1 = quotient x2 + remainder, where the remainder has the sign of x2."""

    is_replaceable = True
    instructions = UNCOUNTED
    non_negative = NonNegative.IF_ALL_INPUTS

    @classmethod
    def draw_case(cls, draw: CaseSampler) -> Case:
        shape = draw.shape()
        x1, x2 = (draw.tensor(draw.stretched(shape), special=False) for _ in range(2))
        x2[x2 == 0] = 3
        return {"x1": x1, "x2": x2}


class FloorDiv(Flooring):
    """x1 / x2, rounded down."""

    def reference(self, x1: Array, x2: Array) -> Array:
        check_divisor(x2)
        return x1 // x2 if x1.dtype in INTEGERS else np.floor(x1 / x2)

    def lower(self, g: Emitter, x1: Tensor, x2: Tensor) -> Lowered:
        if x1.dtype in INTEGERS:
            # Div rounds toward zero. Taking the remainder off x1 first could overflow.
            quotient = lower_quotient(g, x1, x2)
            is_floor = g.Equal(g.Sub(x1, g.Mul(quotient, x2)), g.Mod(x1, x2))
            return g.Sub(quotient, g.cast(g.Not(is_floor), x1.dtype))
        # In fp32, a quotient just below a whole number would round up to it.
        return g.cast(g.Floor(g.Div(g.cast(x1, FLOAT64), g.cast(x2, FLOAT64))), x1.dtype)


class FloorMod(Flooring):
    """The remainder, with the sign of x2."""

    def reference(self, x1: Array, x2: Array) -> Array:
        check_divisor(x2)
        return np.mod(x1, x2)

    def lower(self, g: Emitter, x1: Tensor, x2: Tensor) -> Lowered:
        if x1.dtype in INTEGERS:
            return g.Mod(x1, x2)
        rest = g.Mod(x1, x2, fmod=1)  # with the sign of x1
        return g.Where(g.Less(g.Mul(g.Sign(rest), x2), 0.0), g.Add(rest, x2), rest)
