"""Functions that are built on e^x. Their steps are those of the kernels in CANN 8.1."""

import math

import numpy as np

from ge_emu.chips.catalogue import Chip
from ge_emu.dialect import FLOAT16, Array, Attr, Attrs, Register, Tensor, VectorProgram
from ge_emu.dialect.steps import StepArithmetic, StepValue, Stepwise, StepWriter
from ge_emu.dialect.traits import Steps
from ge_emu.op_defs.unary import PLAIN_BASE_E, Unary

# The factors of x, x^3 and x^5 in the polynomial that can stand for Sigmoid.
_SIGMOID_TERMS = (0.229270815, -0.0102459298, 0.00020769753)


def _takes_either_mode(mode: str) -> Attrs | None:
    """`mode_attributes` for an op whose two modes differ only in their steps."""
    return {} if mode in ("high_performance", "high_precision") else None


class Exp(Stepwise, Unary):
    """e^x"""

    onnx = "Exp"
    opcode = "exp"
    instructions = 2
    unmodelled = PLAIN_BASE_E

    def exact_reference(self, x: Array) -> Array:
        return np.exp(x)

    def stepwise_reference(self, a: StepArithmetic, x: Array) -> Array:
        return a.exp(x)

    def write_steps(self, s: StepWriter, x: StepValue) -> StepValue:
        return s.exp(x)


class Sigmoid(Stepwise, Unary):
    """1 / (1 + e^-x)"""

    onnx = "Sigmoid"
    opcode = "sigmoid"
    instructions = 5

    def exact_reference(self, x: Array) -> Array:
        return np.exp(-np.logaddexp(0, -x))

    def stepwise_reference(self, a: StepArithmetic, x: Array) -> Array:
        if self.attrs["steps"] != Steps.POLYNOMIAL:
            return a.reciprocal(a.round(a.exp(-x) + 1))
        linear, cubic, quintic = a.round(_SIGMOID_TERMS)
        square = a.round(x * x)
        slope = a.round(a.round(square * a.round(a.round(square * quintic) + cubic)) + linear)
        return np.clip(a.round(a.round(x * slope) + 0.5), 0, 1)

    def write_steps(self, s: StepWriter, x: StepValue) -> StepValue:
        if self.attrs["steps"] != Steps.POLYNOMIAL:
            return s.reciprocal(s("add", s.exp(s("neg", x)), 1.0))
        linear, cubic, quintic = _SIGMOID_TERMS
        square = s("mul", x, x)
        slope = s("add", s("mul", square, s("add", s("mul", square, quintic), cubic)), linear)
        return s("max", s("min", s("add", s("mul", x, slope), 0.5), 1.0), 0.0)

    def step_attributes(self, chip: Chip, mode: str | None, is_open: bool) -> Attrs:
        attrs = super().step_attributes(chip, mode, is_open)
        if attrs.get("steps") == Steps.ESTIMATE and self.result_dtype != FLOAT16:
            return {}  # in fp32, the kernel divides
        return attrs

    def mode_attributes(self, mode: str) -> Attrs | None:
        return _takes_either_mode(mode)


class Tanh(Stepwise, Unary):
    """Hyperbolic tangent."""

    onnx = "Tanh"
    opcode = "tanh"
    instructions = 10

    @property
    def _least_size(self) -> float:
        """What the kernel adds to |x|, so that it never divides by zero."""
        return 2.0**-14 if self.result_dtype == FLOAT16 else 2.0**-126

    def exact_reference(self, x: Array) -> Array:
        return np.tanh(x)

    def stepwise_reference(self, a: StepArithmetic, x: Array) -> Array:
        decay = a.exp(a.round(-2 * np.abs(x)))
        dividend = a.round(x - a.round(decay * x))
        divisor = a.round(a.round(decay + 1) * a.round(np.abs(x) + self._least_size))
        return a.divide(dividend, divisor)

    def write_steps(self, s: StepWriter, x: StepValue) -> StepValue:
        size = s("abs", x)
        decay = s.exp(s("mul", size, -2.0))
        dividend = s("sub", x, s("mul", decay, x))
        divisor = s("mul", s("add", decay, 1.0), s("add", size, self._least_size))
        return s.divide(dividend, divisor)


class Softplus(Stepwise, Unary):
    """log(1 + e^x)"""

    onnx = "Softplus"
    opcode = "softplus"
    instructions = 5

    def exact_reference(self, x: Array) -> Array:
        return np.logaddexp(0, x)

    def stepwise_reference(self, a: StepArithmetic, x: Array) -> Array:
        positive = np.maximum(x, 0)
        of_positive = a.round(a.log(a.round(a.exp(-positive) + 1)) + positive)
        of_negative = a.log(a.round(a.exp(np.minimum(x, 0)) + 1))
        return a.round(a.round(of_positive + of_negative) - a.round(math.log(2)))

    def write_steps(self, s: StepWriter, x: StepValue) -> StepValue:
        # One of the two parts of x is zero, and its softplus, ln 2, is taken off at the end.
        positive = s("max", x, 0.0)
        of_positive = s("add", s.log(s("add", s.exp(s("neg", positive)), 1.0)), positive)
        of_negative = s.log(s("add", s.exp(s("min", x, 0.0)), 1.0))
        return s("sub", s("add", of_positive, of_negative), math.log(2))


def _elu(x: Array, alpha: float) -> Array:
    return np.where(x < 0, alpha * np.expm1(x), x)


def _vectorize_elu(p: VectorProgram, x: Tensor, alpha: float) -> Register:
    return p("if_negative", x, p("mul", p("expm1", x), alpha), x)


class Elu(Stepwise, Unary):
    """x, or alpha (e^x - 1) where it is negative."""

    alpha = Attr(1.0)
    onnx = "Elu"
    instructions = 5
    unmodelled = {"scale": 1.0, "input_scale": 1.0}

    @property
    def input_scale(self) -> float:
        """The factor of x in the exponent."""
        return 1.0

    def exact_reference(self, x: Array) -> Array:
        return _elu(x, self.alpha)

    def vectorize_exact(self, p: VectorProgram, x: Tensor) -> Register:
        return _vectorize_elu(p, x, self.alpha)

    def stepwise_reference(self, a: StepArithmetic, x: Array) -> Array:
        power = a.exp(a.round(np.minimum(x, 0) * a.round(self.input_scale)))
        return a.round(a.round(a.round(power - 1) * a.round(self.alpha)) + np.maximum(x, 0))

    def write_steps(self, s: StepWriter, x: StepValue) -> StepValue:
        power = s.exp(s("mul", s("min", x, 0.0), self.input_scale))
        return s("add", s("mul", s("sub", power, 1.0), self.alpha), s("max", x, 0.0))

    def error_scale(self, x: Array) -> float:
        return self.alpha


class Celu(Elu):
    """x, or alpha (e^(x / alpha) - 1) where it is negative."""

    onnx = "Celu"
    instructions = 5
    unmodelled = {"alpha1": 1.0, "alpha2": 1.0, "alpha3": 1.0}

    @property
    def input_scale(self) -> float:
        return 1 / self.alpha if self.alpha else math.inf

    def exact_reference(self, x: Array) -> Array:
        return np.where(x < 0, self.alpha * np.expm1(x / self.alpha), x)

    def vectorize_exact(self, p: VectorProgram, x: Tensor) -> Register:
        return p("if_negative", x, p("mul", p("expm1", p("div", x, self.alpha)), self.alpha), x)


class Selu(Unary):
    """Elu, times gamma."""

    alpha = Attr(1.6732632423543772)
    gamma = Attr(1.0507009873554805)
    onnx = "Selu"
    instructions = 5

    def reference(self, x: Array) -> Array:
        return self.gamma * _elu(x, self.alpha)

    def vectorize(self, p: VectorProgram, x: Tensor) -> Register:
        return p("mul", _vectorize_elu(p, x, self.alpha), self.gamma)

    def error_scale(self, x: Array) -> float:
        return self.alpha


class Mish(Stepwise, Unary):
    """x tanh(softplus(x))"""

    onnx = "Mish"
    ulps = 8
    instructions = 10

    def exact_reference(self, x: Array) -> Array:
        return x * np.tanh(np.logaddexp(0, x))

    def vectorize_exact(self, p: VectorProgram, x: Tensor) -> Register:
        return p("mul", x, p("tanh", p("softplus", x)))

    def stepwise_reference(self, a: StepArithmetic, x: Array) -> Array:
        divisor = a.round(a.round(a.round(a.exp(x) + 1) ** 2) + 1)
        return a.round(x * a.round(1 - a.round(2 * a.reciprocal(divisor))))

    def write_steps(self, s: StepWriter, x: StepValue) -> StepValue:
        base = s("add", s.exp(x), 1.0)
        divisor = s("add", s("mul", base, base), 1.0)
        return s("mul", x, s("sub", 1.0, s("mul", s.reciprocal(divisor), 2.0)))

    def mode_attributes(self, mode: str) -> Attrs | None:
        return _takes_either_mode(mode)
