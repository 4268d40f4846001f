"""How each op carries a power of two from its inputs to its outputs.

A tensor of exponent e holds its true values over 2^e. An op's rule is a list of equations, each a
dict of coefficients whose sum with the exponents is 0. A key is an input's index, or OUT.
"""

import onnx_ir as ir

from ge_emu.graph import graphs
from ge_emu.graph.tensor import Tensor, holds

OUT = -1
Equations = list[dict[int, float]]

_SCALE_WITH_FIRST_INPUT = (
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split"),
    *("Expand", "Tile", "Gather", "GatherND", "GatherElements", "DepthToSpace", "SpaceToDepth"),
    *("Cast", "Dropout", "Neg", "Abs", "Relu", "LeakyRelu", "PRelu", "Trilu", "CumSum", "TopK"),
    *("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool", "Upsample", "GridSample"),
    *("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL1", "ReduceL2", "RoiAlign"),
)
# All their float inputs must have the same exponent.
_SCALE_WITH_ALL_INPUTS = (
    "Add",
    "Sub",
    "Sum",
    "Mean",
    "Max",
    "Min",
    "Concat",
    "Where",
    "ScatterND",
    "ScatterElements",
)
_COMPARISONS = ("Equal", "Greater", "Less", "GreaterOrEqual", "LessOrEqual")
_INDEPENDENT_OF_SCALE = (
    "Shape",
    "Size",
    "ArgMax",
    "ArgMin",
    "Sign",
    "IsNaN",
    "IsInf",
    "LpNormalization",
    "Hardmax",
)
_POWERS = {"Sqrt": 0.5, "Reciprocal": -1.0, "ReduceSumSquare": 2.0}
NORMS = ("LayerNormalization", "InstanceNormalization", "BatchNormalization")


def _power(node: ir.Node) -> float | None:
    """The constant power to which the node raises its input, or None."""
    exponent = Tensor(node.inputs[1]) if node.op_type == "Pow" and node.inputs[1] else None
    if exponent and holds(lambda: exponent.value.size == 1):
        return float(exponent.value.item())
    return _POWERS.get(node.op_type)


def rule_of(node: ir.Node, floats: list[int], gives_floats: bool) -> tuple[Equations, set[int]]:
    """The node's equations, and the inputs that may have any exponent. All else must have 0.

    `floats` has the indices of the inputs that are floats.
    """
    op_type = node.op_type
    if node.domain or (op_type == "Cast" and not gives_floats):
        return [], set()
    attrs = graphs.attribute_values(node)
    # A bound or a fill value in an attribute cannot be scaled along.
    has_fixed_number = bool(
        attrs.keys() & {"min", "max"} or attrs.get("value") or attrs.get("extrapolation_value")
    )
    if op_type in _SCALE_WITH_FIRST_INPUT or (op_type == "Resize" and not has_fixed_number):
        return [{OUT: -1, 0: 1}] if 0 in floats else [], set()
    if (op_type in _SCALE_WITH_ALL_INPUTS and attrs.get("reduction") != "mul") or (
        op_type in ("Clip", "Pad") and not has_fixed_number
    ):
        return [{OUT: -1, index: 1} for index in floats], set()
    if op_type in _COMPARISONS and floats:
        return [{0: 1, 1: -1}], set()
    if op_type in (*_INDEPENDENT_OF_SCALE, "Log"):  # a Log gets an Add behind it
        return [], set(floats)
    if op_type in ("Mul", "MatMul", "Einsum") and floats:
        return [{OUT: -1} | dict.fromkeys(floats, 1)], set()
    if op_type == "Div" and floats:
        return [{OUT: -1, 0: 1, 1: -1}], set()
    if op_type in ("Conv", "ConvTranspose", "Gemm") and floats:
        biases: Equations = [{OUT: -1, index: 1} for index in floats[2:]]
        return [{OUT: -1, 0: 1, 1: 1}, *biases], set()
    power = _power(node)
    if power and 0 in floats:
        return [{OUT: -1, 0: power}], set()
    if op_type in NORMS and not any(map(graphs.is_used, node.outputs[1:])):
        equations: Equations = [{OUT: -1, index: 1} for index in floats[1:3]]  # scale and bias
        if len(floats) == 5:  # the mean scales with the input, and the variance with its square
            equations += [{0: 1, 3: -1}, {0: 2, 4: -1}]
        return equations, {0}
    return [], set()
