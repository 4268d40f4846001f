"""Writes quantised layers into an ONNX model: for atc, or in standard ops for onnxruntime."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ge_emu.graph import edits, graphs
from ge_emu.graph.builder import OnnxBuilder, Operand, replace_value
from ge_emu.graph.dtypes import FLOAT16, FLOAT32, GE_CODES, DType, onnx_type
from ge_emu.op_defs.quantization import as_parameter
from ge_emu.quantization.layers import Quantized

# A positive factor for each channel passes through these unchanged.
_HOMOGENEOUS = ("Relu", "LeakyRelu", "PRelu", "MaxPool")

Scale = float | np.floating


class _AmctBuilder(OnnxBuilder):
    """Writes a node ahead of another, named as AMCT does: NAME, NAME.param and NAME.output0."""

    def __init__(self, opset: int, before: ir.Node, name: str) -> None:
        super().__init__(opset, FLOAT32)
        self._before = before
        self._name = name

    def constant(self, array: np.ndarray) -> ir.Value:
        return edits.add_constant(graphs.graph_of(self._before), array, f"{self._name}.param")

    def _new_names(self, op_type: str, count: int) -> tuple[str, list[str]]:
        return self._name, [f"{self._name}.output{index}" for index in range(count)]

    def _insert(self, node: ir.Node) -> None:
        self._before.prepend(node)


class DeployWriter:
    """Replaces a model's float layers by AMCT's form: AscendQuant, int8 layer, AscendDequant.

    It edits the model in place. Layers of one graph or branch share an AscendQuant if they have
    one input and equal factors.
    """

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self._quantizers: dict[tuple[ir.Graph, ir.Value, float, int], ir.Value] = {}
        self._equalizers: dict[tuple[ir.Graph, ir.Value, bytes], ir.Value] = {}
        model.ir_version = max(model.ir_version, 4)  # before it, a weight had to be an input too

    @property
    def _opset(self) -> int:
        return self.model.opset_imports[""]

    def add(
        self, before: ir.Node, name: str, op_type: str, *inputs: Operand, **attrs: Any
    ) -> ir.Value:
        """Write one node called `name` ahead of `before`, and return its output."""
        return _AmctBuilder(self._opset, before, name).node(op_type, inputs, attrs)

    def quantize(
        self, before: ir.Node, name: str, x: ir.Value, scale: Scale, offset: int, dtype: DType
    ) -> ir.Value:
        """Write the conversion of x, of this float `dtype`, to int8 steps of `scale`."""
        attrs = {"scale": float(np.float32(1) / scale), "offset": float(offset), "dst_type": "INT8"}
        return self.add(before, name, "AscendQuant", x, **attrs)

    def shared_quantizer(
        self, before: ir.Node, name: str, x: ir.Value, scale: Scale, offset: int, dtype: DType
    ) -> ir.Value:
        """Call `quantize`, unless x has been quantised with these factors already."""
        key = graphs.graph_of(before), x, float(scale), offset
        if key not in self._quantizers:
            self._quantizers[key] = self.quantize(before, name, x, scale, offset, dtype)
        return self._quantizers[key]

    def dequantize(
        self, before: ir.Node, sums: ir.Value, q: Quantized, scales: np.ndarray
    ) -> ir.Value:
        """Write the conversion of a layer's int32 sums back to its float dtype."""
        name = f"{q.layer.name}.dequant"
        dtype = GE_CODES[q.layer.dtype.name]
        return self.add(before, name, "AscendDequant", sums, as_parameter(scales), dtype=dtype)

    def integer_constant(self, node: ir.Node, name: str, values: np.ndarray) -> ir.Value:
        """Add quantised weights or biases to the node's graph."""
        return edits.add_constant(graphs.graph_of(node), np.asarray(values), name)

    def write(
        self,
        node: ir.Node,
        q: Quantized,
        is_divided: bool = False,
        divisors: np.ndarray | None = None,
    ) -> None:
        """Replace one float layer by its quantised form.

        `is_divided` says that the layer before has applied `q.divisors` already. `divisors` are
        those of the layers behind, which then go into this one's scales.
        """
        layer = q.layer
        x = graphs.present_inputs(node)[0]
        if q.divisors is not None and not is_divided:
            x = self._equalized(node, q, x, q.divisors)
        name = f"{layer.name}.quant"
        x = self.shared_quantizer(node, name, x, q.input_scale, q.offset_d, layer.dtype)
        sums = self._integer_layer(node, q, x)
        scales = q.deq_scales if divisors is None else q.deq_scales / divisors.astype(FLOAT32)
        take_over(node, self.dequantize(node, sums, q, scales))

    def _equalized(
        self, node: ir.Node, q: Quantized, x: ir.Value, divisors: np.ndarray
    ) -> ir.Value:
        """Divide each of x's channels, with one Mul for all the layers that need the same."""
        key = graphs.graph_of(node), x, divisors.tobytes()
        if key not in self._equalizers:
            factors = q.layer.along_channels(1 / divisors).astype(q.layer.dtype)
            self._equalizers[key] = self.add(node, f"{q.layer.name}.equalize", "Mul", x, factors)
        return self._equalizers[key]

    def _integer_layer(self, node: ir.Node, q: Quantized, x: ir.Value) -> ir.Value:
        """Write the layer on quantised x, with its bias, and return its sums."""
        layer = q.layer
        name = layer.name
        inputs = [x]
        if layer.weights is not None:
            inputs.append(self.integer_constant(node, f"{name}.weight", layer.stored(q.weights)))
        attrs: dict[str, Any] = dict(node.attributes)
        biases = q.bias
        if layer.op_type == "Gemm":
            attrs["transB"] = 0
            if biases is None and self._opset < 11:  # it is not optional there
                biases = np.zeros(q.weights.shape[1], np.int32)
        if biases is None:
            return self.add(node, name, layer.op_type, *inputs, **attrs)
        bias = self.integer_constant(node, f"{name}.bias", biases)
        if layer.op_type != "MatMul":
            return self.add(node, name, layer.op_type, *inputs, bias, **attrs)
        product = self.add(node, name, "MatMul", *inputs, **attrs)
        return self.add(node, f"{name}.add", "Add", product, bias)

    def write_all(self, layers: Iterable[Quantized]) -> ir.Model:
        """Replace all these layers, and return the model without what they leave unused."""
        by_name = {q.layer.name: q for q in layers}
        nodes = [
            node for node in graphs.nodes_through_ifs(self.model.graph) if node.name in by_name
        ]
        divides_for = {node: _divides_for(node, by_name) for node in nodes}
        divided = {consumer for consumers in divides_for.values() for consumer in consumers}
        for node, consumers in divides_for.items():
            divisors = by_name[consumers[0].name or ""].divisors if consumers else None
            self.write(node, by_name[node.name or ""], node in divided, divisors)
        return tidied(self.model)


def _divides_for(node: ir.Node, layers: Mapping[str, Quantized]) -> Sequence[ir.Node]:
    """The layers whose divisors can go into this one's scales, since no other sees its result."""
    value = node.outputs[0]
    layer = layers[node.name or ""].layer
    while (consumer := graphs.sole_consumer(value)) and consumer.op_type in _HOMOGENEOUS:
        pools_channels = consumer.op_type == "MaxPool" and layer.is_product
        if consumer.inputs[0] is not value or len(consumer.outputs) > 1 or pools_channels:
            break
        value = consumer.outputs[0]
    consumers = value.consumers()
    if layer.weights is None or value.is_graph_output():
        return ()
    if not all(consumer.name in layers for consumer in consumers):
        return ()
    behind = [layers[consumer.name or ""] for consumer in consumers]
    are_alike = all(
        q.divisors is not None and q.divisors is behind[0].divisors and q.layer.axis == layer.axis
        for q in behind
    )
    return consumers if are_alike else ()


class FakeQuantWriter(DeployWriter):
    """Writes the same arithmetic in standard float32 ops, which onnxruntime can run."""

    def quantize(
        self, before: ir.Node, name: str, x: ir.Value, scale: Scale, offset: int, dtype: DType
    ) -> ir.Value:
        def step(op_type: str, *inputs: Operand, **attrs: Any) -> ir.Value:
            return self.add(before, f"{name}.{op_type.lower()}", op_type, *inputs, **attrs)

        if dtype != FLOAT32:
            x = step("Cast", x, to=int(onnx_type(FLOAT32)))
        scaled = step("Mul", x, np.float32(1) / scale)
        low = -128.0 - offset
        high = 127.0 - offset
        if self._opset >= 11:
            return step("Clip", step("Round", scaled), np.float32(low), np.float32(high))
        shift = np.float32(1.5 * 2**23)  # there is no Round yet, but a sum this large is whole
        return step("Sub", step("Add", step("Clip", scaled, min=low, max=high), shift), shift)

    def integer_constant(self, node: ir.Node, name: str, values: np.ndarray) -> ir.Value:
        return super().integer_constant(node, name, values.astype(FLOAT32))

    def dequantize(
        self, before: ir.Node, sums: ir.Value, q: Quantized, scales: np.ndarray
    ) -> ir.Value:
        name = f"{q.layer.name}.dequant"
        y = self.add(before, name, "Mul", sums, q.layer.along_channels(scales))
        if q.layer.dtype == FLOAT16:
            return self.add(before, f"{name}.cast", "Cast", y, to=int(onnx_type(FLOAT16)))
        return y


def take_over(node: ir.Node, new: ir.Value) -> None:
    """Remove a node, and give `new` the name, the type and the consumers of its result."""
    replace_value(node.outputs[0], new, inherit=True)
    edits.remove(node)


def tidied(model: ir.Model) -> ir.Model:
    """Remove what is unused, such as float weights that old exporters list among the inputs."""
    graph = model.graph
    edits.remove_dead_nodes(graph)
    graph.inputs[:] = [v for v in graph.inputs if v.const_value is None or graphs.is_used(v)]
    edits.remove_unused_constants(graph)
    edits.make_names_unique(graph)
    return model
