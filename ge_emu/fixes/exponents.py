"""How each op carries a power of two from its inputs to its outputs.

A tensor of exponent e holds its true values over 2^e. An op's rule is a list of equations, each a
dict of coefficients whose sum with the exponents is 0. A key is an input's place, or OUT.
"""

import onnx_ir as ir

from ge_emu.graph import graphs
from ge_emu.graph.tensor import Tensor, holds

OUT = -1
Equations = list[dict[int, float]]

# The result scales with the first input.
_FIRST = (
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split"),
    *("Expand", "Tile", "Gather", "GatherND", "GatherElements", "DepthToSpace", "SpaceToDepth"),
    *("Cast", "Dropout", "Neg", "Abs", "Relu", "LeakyRelu", "PRelu", "Trilu", "CumSum", "TopK"),
    *("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool", "Upsample", "GridSample"),
    *("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL1", "ReduceL2", "RoiAlign"),
)
# With all inputs that are floats, which must agree.
_ALL = (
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
_BLIND = (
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
    exponent = Tensor(node.inputs[1]) if node.op_type == "Pow" and node.inputs[1] else None
    if exponent and holds(lambda: exponent.value.size == 1):
        return float(exponent.value.item())
    return _POWERS.get(node.op_type)


def rule_of(node: ir.Node, floats: list[int], gives_floats: bool) -> tuple[Equations, set[int]]:
    """The equations, and the inputs that may have any exponent. All else must have 0.

    `floats` are the places of the inputs that are floats.
    """
    op_type = "" if node.domain or (node.op_type == "Cast" and not gives_floats) else node.op_type
    stated = graphs.attribute_values(node)
    is_plain = not (
        stated.keys() & {"min", "max"} or stated.get("value") or stated.get("extrapolation_value")
    )
    if op_type in _FIRST or (op_type == "Resize" and is_plain):
        return [{OUT: -1, 0: 1}] if 0 in floats else [], set()
    if (op_type in _ALL and stated.get("reduction") != "mul") or (
        op_type in ("Clip", "Pad") and is_plain
    ):
        return [{OUT: -1, place: 1} for place in floats], set()
    if op_type in _COMPARISONS:
        return [{0: 1, 1: -1}] * bool(floats), set()
    if op_type in _BLIND:
        return [], set(floats)
    if op_type in ("Mul", "MatMul", "Einsum") and floats:
        return [{OUT: -1} | dict.fromkeys(floats, 1)], set()
    if op_type == "Div" and floats:
        return [{OUT: -1, 0: 1, 1: -1}], set()
    if op_type in ("Conv", "ConvTranspose", "Gemm") and floats:
        biases: Equations = [{OUT: -1, place: 1} for place in floats[2:]]
        return [{OUT: -1, 0: 1, 1: 1}, *biases], set()
    if op_type and (power := _power(node)) and 0 in floats:
        return [{OUT: -1, 0: power}], set()
    if op_type in NORMS and not any(map(graphs.is_used, node.outputs[1:])):
        affine: Equations = [{OUT: -1, place: 1} for place in floats[1:3]]
        return affine + [{0: 1, 3: -1}, {0: 2, 4: -1}] * (len(floats) == 5), {0}
    return [], set()
