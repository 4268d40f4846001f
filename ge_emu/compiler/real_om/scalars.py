"""The attributes of a fused vector op, from the scalars that the first core's instructions take.

All of a kernel's scalars are read as one set. So a reading needs that no other member has any.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ge_emu.ascend_files import kernel_code
from ge_emu.ascend_files.kernel_code import ADD_SCALAR, FILL, MULTIPLY_BY_SCALAR
from ge_emu.compiler.real_om.ports import Unreadable, require
from ge_emu.compiler.real_om.writing import KernelWriter

Scalars = dict[str, set[float | None]]  # by kind of instruction
_MOST_PARTS = 100
# Members whose code multiplies by no constant, and adds none.
_WITHOUT_SCALARS = {
    *("aipp", "conv2d", "fully_connection", "mat_mul", "mat_mul_v2", "strided_write"),
    *("abs", "add", "bninference_d", "mul", "relu"),
}


def _scalars(kernel: KernelWriter, words: Sequence[str], word: str, wanted: str) -> Scalars:
    code = kernel.code(wanted)
    is_read = code.core == kernel_code.FIRST_CORE
    require(is_read, f"only its vector code has {wanted}, and that is not read for this chip")
    others = [other for other in words if other not in _WITHOUT_SCALARS]
    # A sum or a maximum of two tensors has no scalar either.
    is_alone = [other for other in others if other != "eltwise" or word == other] == [word]
    require(is_alone, f"{wanted} cannot be told from the constants of its other members")
    return code.vectors


def _only(values: set[float | None], wanted: str) -> float:
    constants = [value for value in values if value is not None]
    require(len(constants) == 1, f"its machine code has {len(constants)} candidates for {wanted}")
    require(math.isfinite(constants[0]), f"{wanted} is not finite in its machine code")
    return _before_rounding(constants[0])


def _before_rounding(constant: float) -> float:
    """The simplest fraction that rounds to a constant, if the code has that in fp16.

    An op's attribute is the source model's number here, such as 1/6, as it is where atc keeps it.
    """
    if abs(constant) > 1 or float(np.float16(constant)) != constant:
        return constant
    fractions = (round(constant * parts) / parts for parts in range(1, _MOST_PARTS + 1))
    return next((value for value in fractions if float(np.float16(value)) == constant), constant)


def hard_sigmoid(kernel: KernelWriter, words: Sequence[str]) -> dict[str, Any]:
    """Alpha and beta. The bounds are either filled in, or made as x * 0 + 0 and x * 0 + 1."""
    scalars = _scalars(kernel, words, "hard_sigmoid", "HardSigmoid's alpha and beta")
    factors = scalars.get(MULTIPLY_BY_SCALAR, set())
    terms = scalars.get(ADD_SCALAR, set())
    bounds = scalars.get(FILL, set())
    if 0 in factors:
        factors = factors - {0}
        bounds = bounds | terms & {0, 1}
        terms = terms - {0, 1}
    require(bounds == {0, 1}, "HardSigmoid's bounds in its machine code are not 0 and 1")
    return {"alpha": _only(factors, "alpha"), "beta": _only(terms, "beta")}


def leaky_relu(kernel: KernelWriter, words: Sequence[str]) -> dict[str, Any]:
    """The slope, of code that computes max(x, slope * x). With a slope of 0 it is a Relu."""
    scalars = _scalars(kernel, words, "leaky_relu", "LeakyRelu's slope")
    if MULTIPLY_BY_SCALAR not in scalars and kernel_code.RELU in scalars and "relu" not in words:
        return {"negative_slope": 0.0}
    slope = _only(scalars.get(MULTIPLY_BY_SCALAR, set()), "LeakyRelu's slope")
    is_usual = kernel_code.MAXIMUM in scalars and slope <= 1
    require(is_usual, "its machine code is not that of a LeakyRelu with a slope up to 1")
    return {"negative_slope": slope}


def eltwise(kernel: KernelWriter, words: Sequence[str]) -> dict[str, Any]:
    """Check that Caffe's Eltwise is a plain sum, and no product, maximum or weighted sum."""
    scalars = _scalars(kernel, [w for w in words if w != "leaky_relu"], "eltwise", "Eltwise's mode")
    others = scalars.keys() & {kernel_code.MULTIPLY, MULTIPLY_BY_SCALAR, kernel_code.MAXIMUM}
    require(kernel_code.ADD in scalars and not others, "its Eltwise is not shown to be a plain sum")
    return {}


def exp(kernel: KernelWriter, words: Sequence[str]) -> dict[str, Any]:
    """Check that Exp has no base, scale or shift, which only Caffe and GE's own graphs can give."""
    if kernel.file.attrs.one("framework_type", "") not in ("Onnx", "TensorFlow"):
        scalars = _scalars(kernel, words, "exp", "Exp's base, scale and shift")
        if scalars.keys() & {MULTIPLY_BY_SCALAR, ADD_SCALAR}:
            raise Unreadable("its Exp has a base, a scale or a shift")
    return {}


def swish(kernel: KernelWriter, words: Sequence[str]) -> dict[str, Any]:
    """Check that Swish has no scale: atc made it of one Sigmoid and one Mul."""
    types = kernel.op.attrs.many("_datadump_original_op_types", str)
    counts = [types.count(name) - words.count(name.lower()) for name in ("Sigmoid", "Mul")]
    require(counts == [words.count("swish")] * 2, "the scale of its Swish is not known")
    return {}


def check_stated(kernel: KernelWriter) -> None:
    """Refuse an op that stands alone, if its code can be read and lacks its attributes' values."""
    code = kernel.code_if_readable
    kinds = {
        "HardSigmoid": {"alpha": MULTIPLY_BY_SCALAR, "beta": ADD_SCALAR},
        "LeakyRelu": {"negative_slope": MULTIPLY_BY_SCALAR},
    }
    for name, kind in kinds.get(kernel.op.type, {}).items():
        stated = kernel.op.attrs.get(name)
        in_code = code.vectors.get(kind, set()) - {None, 0, 1} if code else set()
        if isinstance(stated, float):
            # The code may have it in fp16.
            agrees = all(math.isclose(value or 0, stated, rel_tol=2**-10) for value in in_code)
            require(agrees, f"its attributes and its machine code disagree on {name}")
