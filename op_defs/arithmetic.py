"""Arithmetic on tensors that broadcast."""

import functools

import numpy as np
import onnx_ir as ir

from ge_emu.chips.catalogue import Chip
from ge_emu.dialect import (
    FLOAT32,
    FLOATS,
    INDEX_TYPES,
    INT32,
    INT64,
    INTEGERS,
    NUMBERS,
    UNCOUNTED,
    Array,
    Attr,
    Attrs,
    Case,
    CaseSampler,
    Elementwise,
    Emitter,
    GeError,
    Imported,
    Input,
    Lowered,
    Magnitude,
    NonNegative,
    Output,
    Register,
    SourceNode,
    Tensor,
    VectorOperand,
    VectorProgram,
    holds,
    imports,
)
from ge_emu.dialect.steps import StepArithmetic, StepValue, Stepwise, StepWriter

_LARGEST_INT32 = np.float32(2**31 - 128)  # that float32 holds


class Binary(Elementwise, abstract=True):
    """An op on two tensors of one dtype that broadcast."""

    x1 = Input(NUMBERS)
    x2 = Input(like=x1)
    y = Output(like=x1)

    @classmethod
    def draw_case(cls, draw: CaseSampler) -> Case:
        shape = draw.shape()
        return {port.name: draw.tensor(draw.stretched(shape)) for port in cls.signature.inputs}


class Add(Binary):
    """x1 + x2"""

    onnx = "Add"
    opcode = "add"
    computes_shapes = True
    reference = staticmethod(np.add)
    instructions = 1
    is_commutative = True
    non_negative = NonNegative.IF_ALL_INPUTS
    magnitude = Magnitude.SUM


class Sub(Binary):
    """x1 - x2"""

    onnx = "Sub"
    opcode = "sub"
    computes_shapes = True
    reference = staticmethod(np.subtract)
    instructions = 1
    magnitude = Magnitude.SUM


class Mul(Binary):
    """x1 x2"""

    onnx = "Mul"
    opcode = "mul"
    computes_shapes = True
    reference = staticmethod(np.multiply)
    instructions = 1
    is_commutative = True
    non_negative = NonNegative.IF_ALL_INPUTS
    magnitude = Magnitude.PRODUCT


class Maximum(Binary):
    """The larger of x1 and x2."""

    onnx = "Max"
    opcode = "max"
    reference = staticmethod(np.maximum)
    instructions = 1
    is_commutative = True
    magnitude = Magnitude.LARGEST


class Minimum(Binary):
    """The smaller of x1 and x2."""

    onnx = "Min"
    opcode = "min"
    reference = staticmethod(np.minimum)
    instructions = 1
    is_commutative = True
    magnitude = Magnitude.LARGEST


def check_divisor(divisor: Array) -> None:
    if divisor.dtype in INTEGERS and not divisor.all():
        raise GeError("integer division by zero")


def lower_quotient(g: Emitter, x1: Tensor, x2: Tensor) -> ir.Value:
    """Write a Div. The lowest integer over -1 wraps, where onnxruntime would kill the process."""
    if x1.dtype not in INDEX_TYPES or holds(lambda: -1 not in x2.value):
        return g.Div(x1, x2)
    negates = g.Equal(x2, np.array(-1, x2.dtype))
    return g.Where(negates, g.Neg(x1), g.Div(x1, g.Where(negates, np.array(1, x2.dtype), x2)))


class Division(Binary, abstract=True):
    """A quotient or a remainder. With `in_float32`, int32 is divided in fp32, as some chips do."""

    in_float32 = Attr(False)

    def float32_steps(self, x1: Array, x2: Array) -> tuple[Array, Array]:
        """The quotient and the remainder of int32 tensors, computed in fp32 as the AI Core does."""
        x1 = x1.astype(FLOAT32)
        x2 = x2.astype(FLOAT32)
        quotient = np.trunc(x1 / x2)
        return np.clip(quotient, -(2**31), _LARGEST_INT32), x1 - quotient * x2

    def lower_division(self, g: Emitter, x1: Tensor, x2: Tensor) -> Lowered:
        if not self.in_float32:
            if self.onnx == "Mod":
                return g.Mod(x1, x2, fmod=self.attrs["fmod"])
            return lower_quotient(g, x1, x2)
        dividend, divisor = (g.cast(x, FLOAT32) for x in (x1, x2))
        # Through int64, which truncates as it converts.
        quotient = g.cast(g.cast(g.Div(dividend, divisor), INT64), FLOAT32)
        if self.onnx == "Mod":
            return g.cast(g.Sub(dividend, g.Mul(quotient, divisor)), INT32)
        return g.cast(g.Min(quotient, _LARGEST_INT32), INT32)

    def chip_attributes(self, chip: Chip) -> Attrs:
        is_inexact = chip.divides_in_float32 and self.result_dtype == INT32
        return {"in_float32": True} if is_inexact and self.attrs.get("fmod", True) else {}

    @classmethod
    def draw_case(cls, draw: CaseSampler) -> Case:
        case = super().draw_case(draw)
        if draw.dtype in INTEGERS:
            case["x2"][case["x2"] == 0] = 3
        if draw.dtype == INT32 and draw.flag():
            case |= {"x1": case["x1"] * np.int32(123456789), "in_float32": True}
        return case


class RealDiv(Stepwise, Division):
    """x1 / x2. Integers round toward zero. `in_float32` converts int32 first."""

    onnx = "Div"
    opcode = "div"
    instructions = 2
    non_negative = NonNegative.IF_ALL_INPUTS
    magnitude = Magnitude.FIRST

    def exact_reference(self, x1: Array, x2: Array) -> Array:
        check_divisor(x2)
        if self.in_float32:
            return self.float32_steps(x1, x2)[0]
        return (x1 - np.fmod(x1, x2)) // x2 if x1.dtype in INTEGERS else x1 / x2

    def lower_exact(self, g: Emitter, x1: Tensor, x2: Tensor) -> Lowered:
        return self.lower_division(g, x1, x2)

    def stepwise_reference(self, a: StepArithmetic, x1: Array, x2: Array) -> Array:
        return a.divide(x1, x2)

    def write_steps(self, s: StepWriter, x1: StepValue, x2: StepValue) -> StepValue:
        return s.divide(x1, x2)


class Mod(Division):
    """The remainder, with the sign of x1; or of x2 if `fmod` is off."""

    fmod = Attr(True)
    onnx = "Mod"
    instructions = UNCOUNTED
    non_negative = NonNegative.IF_ALL_INPUTS
    magnitude = Magnitude.SMALLEST

    def reference(self, x1: Array, x2: Array) -> Array:
        check_divisor(x2)
        if self.in_float32:
            return self.float32_steps(x1, x2)[1]
        return np.fmod(x1, x2) if self.fmod else np.mod(x1, x2)

    def lower(self, g: Emitter, x1: Tensor, x2: Tensor) -> Lowered:
        return self.lower_division(g, x1, x2)

    @classmethod
    def draw_case(cls, draw: CaseSampler) -> Case:
        case = super().draw_case(draw)
        return case | {"fmod": draw.dtype in FLOATS or "in_float32" in case or draw.flag()}


class Pow(Binary):
    """x1 to the power x2, in x1's dtype."""

    x2 = Input(NUMBERS)
    onnx = "Pow"
    instructions = 10

    def reference(self, x1: Array, x2: Array) -> Array:
        return np.power(x1.astype(np.float64), x2.astype(np.float64))

    def vectorize(self, p: VectorProgram, x1: Tensor, x2: Tensor) -> Register:
        is_number = holds(lambda: x2.is_scalar_constant and x2.rank <= x1.rank)
        if is_number and x2.value.item() in (2, 3):
            square = p("mul", x1, x1)
            return square if x2.value.item() == 2 else p("mul", square, x1)
        return p("pow", x1, x2)

    @classmethod
    def draw_case(cls, draw: CaseSampler) -> Case:
        exponent = np.array(draw.choice(0, 2, 3), draw.choice(draw.dtype, INT64))
        case = super().draw_case(draw)
        return case if draw.dtype in FLOATS and draw.flag() else case | {"x2": exponent}


def are_in_order(low: Tensor | Array, high: Tensor | Array) -> bool:
    """Whether two bounds are constants, and `low` is nowhere above `high`."""

    def value(bound: Tensor | Array) -> Array:
        return bound.value if isinstance(bound, Tensor) else bound

    return holds(lambda: bool(np.all(value(low) <= value(high))))


class ClipByValue(Elementwise):
    """x, kept within two bounds. Where they cross, it gives the one that `crossed` names."""

    x = Input(NUMBERS)
    clip_value_min = Input(like=x, weight=True)
    clip_value_max = Input(like=x, weight=True)
    y = Output(like=x)
    crossed = Attr("low", choices=("low", "high"))  # GE's op gives the low one, and ONNX's the high
    instructions = 2

    def _applies_high_last(self, low: Tensor, high: Tensor) -> bool:
        return self.crossed == "high" or are_in_order(low, high)

    def reference(self, x: Array, low: Array, high: Array) -> Array:
        if self.crossed == "high":
            return np.minimum(np.maximum(x, low), high)
        return np.maximum(np.minimum(x, high), low)

    def vectorize(self, p: VectorProgram, x: Tensor, low: Tensor, high: Tensor) -> Register:
        if self._applies_high_last(low, high):
            return p("clip", x, low, high)
        return p("max", p("min", x, high), low)

    def lower(self, g: Emitter, x: Tensor, low: Tensor, high: Tensor) -> Lowered:
        if not self._applies_high_last(low, high):
            return g.Max(g.Min(x, high), low)
        if holds(lambda: low.rank == high.rank == 0):
            return g.Clip(x, low, high)
        return g.Min(g.Max(x, low), high)

    @classmethod
    def draw_case(cls, draw: CaseSampler) -> Case:
        x = draw.tensor()
        low, high = (draw.tensor(draw.choice([], draw.stretched(x.shape))) for _ in range(2))
        crossed = draw.choice("low", "high")
        return {"x": x, "clip_value_min": low, "clip_value_max": high, "crossed": crossed}


class AccumulateNV2(Elementwise):
    """The sum of a list of tensors, rounded once."""

    x = Input(FLOATS, many=True)
    y = Output(like=x)
    N = Attr(1)
    instructions = UNCOUNTED

    def reference(self, x: list[Array]) -> Array:
        return functools.reduce(np.add, x)

    def vectorize(self, p: VectorProgram, x: list[Tensor]) -> VectorOperand:
        total: VectorOperand = x[0]
        for term in x[1:]:
            total = p("add", total, term)
        return total

    def lower(self, g: Emitter, x: list[Tensor]) -> Lowered:
        return g.Sum(*x)

    def error_scale(self, x: list[Array]) -> Array:
        return self.reference([np.abs(term) for term in x])


@imports("Max", "Min")
def _import_extreme(n: SourceNode) -> Imported:
    op = Maximum if n.node.op_type == "Max" else Minimum
    return functools.reduce(functools.partial(n.add, op), n.inputs)


@imports("Sum", "Mean")
def _import_sum(n: SourceNode) -> Imported:
    count = len(n.inputs)
    total = n.add(AccumulateNV2, n.inputs, N=count)
    return total if n.node.op_type == "Sum" else n.add("Muls", total, value=1 / count)


def clip_bounds(n: SourceNode) -> list[Tensor | Array | None]:
    """An ONNX Clip's low and high bound, with None for one that it lacks."""
    if n.version >= 11:
        return [n.optional(1), n.optional(2)]
    stated = n.node.attributes
    return [n.scalar(n.attrs[name]) if name in stated else None for name in ("min", "max")]


def add_clip(n: SourceNode, crossed: str) -> Tensor:
    """Import a Clip. `crossed` is the bound that it gives where the two cross."""
    x = n.input()
    low, high = clip_bounds(n)
    if low is not None and high is not None:
        attrs = {} if are_in_order(low, high) else {"crossed": crossed}
        return n.add(ClipByValue, x, low, high, **attrs)
    if low is not None:
        return n.add(Maximum, x, low)
    return x if high is None else n.add(Minimum, x, high)


@imports("Clip")
def _import_clip(n: SourceNode) -> Tensor:
    return add_clip(n, crossed="high")
