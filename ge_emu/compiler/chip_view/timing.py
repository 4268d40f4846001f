"""An estimate of a kernel's time: its launch, and the slowest of the cube, vector and memory.

The units work side by side, on all cores. docs/chip.md gives the method and its error.
"""

import math

import onnx_ir as ir

from ge_emu.chips.catalogue import CUBE_OPS, Rates
from ge_emu.compiler.chip_view.steps import Schedule, Step
from ge_emu.dialect.node import OpNode
from ge_emu.graph import dims, graphs
from ge_emu.graph.dtypes import FLOAT16, is_among
from ge_emu.graph.layouts import C0, TILE_ROWS, FractalZ, c0_of
from ge_emu.graph.tensor import Tensor, dtype_of

CUBE, VECTOR, MEMORY, LAUNCH, AI_CPU = "cube", "vector", "memory", "launch", "AI CPU"

_VECTOR_BYTES = 256  # in one cycle of one core
_AI_CPU_ELEMENTS = 500  # in a microsecond
# These work in fp32, where an instruction covers half as many elements.
_WIDE_INSIDE = ("SoftmaxV2", "LogSoftmaxV2", "LayerNorm", "InstanceNorm", "LRN")
# Vector instructions on each element, by counting the steps of the formula. Other ops take one.
_INSTRUCTIONS = {
    **dict.fromkeys(["Exp", "Log", "Sqrt", "RealDiv", "Reciprocal", "ClipByValue"], 2),
    **dict.fromkeys(["BNInfer", "BatchNorm", "Transpose", "TransData", "LeakyRelu", "PRelu"], 2),
    **dict.fromkeys(["HardSigmoid", "HardSwish", "Sigmoid", "Elu", "Softplus", "Resize"], 5),
    **dict.fromkeys(["Tanh", "Erf", "Gelu", "Mish", "Pow", "Sin", "Cos"], 10),
    **dict.fromkeys(_WIDE_INSIDE, 16),
    # Done on the way in, by the unit that moves data.
    **dict.fromkeys(["Aipp", "DynamicAipp"], 0),
}
# They read about as much as they write, however large their first input is.
_SELECTING = ("GatherV2", "GatherNd", "GatherElements", "StridedSliceV2")


class Estimator:
    def __init__(self, schedule: Schedule, rates: Rates, small_channel: bool) -> None:
        self._schedule, self._rates, self._small_channel = schedule, rates, small_channel

    def estimate(self, step: Step) -> tuple[float, str] | None:
        """Microseconds, and what bounds them. None if a size is open."""
        rates, schedule = self._rates, self._schedule
        used = [v for node in step.members for v in node.outputs if graphs.is_used(v)]
        if any(schedule.shape(value) is None for value in (*step.reads, *used)):
            return None
        if graphs.ENGINE in step.members[0].metadata_props:
            elements = max(map(schedule.elements, (*step.reads, *step.writes)))
            return 10 * rates.launch + elements / _AI_CPU_ELEMENTS, AI_CPU
        clock = rates.megahertz
        tiles = sum(map(self._cube_tiles, step.members))
        vector_bytes = sum(map(self._vector_bytes, step.members))
        times = {
            CUBE: tiles / (rates.cube_cores * clock * rates.cube_use),
            VECTOR: vector_bytes / (_VECTOR_BYTES * rates.vector_cores * clock * rates.vector_use),
            MEMORY: self._memory_cycles(step) / (rates.cube_cores * clock),
        }
        bound = max(times, key=times.__getitem__)
        return rates.launch + times[bound], bound if times[bound] > rates.launch else LAUNCH

    def _origin_shape(self, value: ir.Value) -> dims.Shape:
        shape, layout = self._schedule.shape(value) or (), self._schedule.layout(value)
        return layout.origin_shape(shape) if layout else shape

    def _cube_tiles(self, node: ir.Node) -> float:
        """Products of two 16 x 16 tiles. Padding costs as much as data."""
        if not graphs.is_ge(node, *CUBE_OPS, "Einsum", "CommonLSTM", "CommonGRU"):
            return 0
        op_node, inputs = OpNode(node), graphs.present_inputs(node)
        shapes, result = list(map(self._origin_shape, inputs)), self._origin_shape(node.outputs[0])
        attrs, is_transposed = op_node.op.attrs, node.op_type.endswith("Transpose")
        slowness = 1 if dtype_of(inputs[is_transposed]) != "float32" else 4
        c0 = c0_of(Tensor(inputs[is_transposed]).dtype)  # int8 tiles are twice as deep
        if "MatMul" in node.op_type:
            turned = attrs.get("transpose_x1") or attrs.get("adj_x1")
            depth = shapes[0][-2 if turned and len(shapes[0]) > 1 else -1]
            *batch, rows, columns = dims.aligned(result, 2)
            sides = map(dims.ceil_div, (rows, depth, columns), (C0, c0, C0))
            return slowness * math.prod(batch) * math.prod(sides)
        if node.op_type == "Einsum":
            terms = attrs["equation"].replace(" ", "").partition("->")[0].split(",")
            sizes = {c: n for t, s in zip(terms, shapes) for c, n in zip(t[::-1], s[::-1])}
            return slowness * math.prod(sizes.values()) / C0**3
        if node.op_type.startswith("Common"):  # each step multiplies by all the weights
            (steps, batch, _), weights = shapes[0], math.prod(shapes[1]) + math.prod(shapes[2])
            return slowness * steps * dims.ceil_div(batch, TILE_ROWS) * weights / C0**2
        filters, depth, *window = op_node.op.filter_shape(op_node.inputs[1 + is_transposed])  # type: ignore[attr-defined]
        batch, _, *plane = op_node.op.to_first(shapes[1] if is_transposed else result)  # type: ignore[attr-defined]
        if not dims.is_static(filters, depth, *window) or not filters * depth:
            return 0
        taps, groups = math.prod(window), attrs["groups"]
        tiles = math.prod(FractalZ((filters, depth, taps, 1), groups, c0).stored_shape(())[:2])
        if self._small_channel and groups == 1 and depth <= 4:
            tiles = dims.ceil_div(4 * taps, c0) * dims.ceil_div(filters, C0)
        return slowness * batch * dims.ceil_div(math.prod(plane), TILE_ROWS) * tiles

    def _vector_bytes(self, node: ir.Node) -> float:
        size, result = self._schedule.bytes, node.outputs[0]
        if node.op_type in ("MaxPoolV3", "AvgPoolV2") and not node.attributes.get_int(
            "global_pooling"
        ):
            return (size(result) or 0) * math.prod(node.attributes["ksize"].as_ints())
        if dtype_of(result) == "int32" and node.op_type in CUBE_OPS:
            return 0  # it passes the vector unit once, in the node that scales it
        touched = list(node.outputs)
        if node.op_type not in (*CUBE_OPS, *_SELECTING, "AscendDequant", "AscendRequant"):
            touched += graphs.present_inputs(node)
        count = _INSTRUCTIONS.get(node.op_type, 1)
        is_wide = node.op_type in _WIDE_INSIDE and not is_among(dtype_of(result), (FLOAT16,))
        return max(size(value) or 0 for value in touched) * count / (2 if is_wide else 1)

    def _moved_bytes(self, value: ir.Value) -> float:
        size, layout = self._schedule.bytes(value) or 0, self._schedule.layout(value)
        is_small = self._small_channel and getattr(layout, "channels", C0) <= 4
        return size / 4 if is_small else size

    def _memory_cycles(self, step: Step) -> float:
        """Weights come from DDR. Other tensors stay in L2, as far as the kernel's all fit there."""
        rates, written = self._rates, sum(map(self._moved_bytes, step.writes))
        limit = written if step.members[0].op_type in _SELECTING else math.inf
        weights, features = 0.0, written
        for value in step.reads:
            size = min(self._moved_bytes(value), limit)
            if value.const_value is not None or value.is_graph_input():
                weights += size
            else:
                features += size
        cached = min(features, rates.l2_bytes)
        return cached / rates.l2_rate + (weights + features - cached) / rates.ddr_rate
