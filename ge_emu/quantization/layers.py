"""The layers of a float model that can be quantised, and each one's factors."""

import functools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from ge_emu.graph import edits, graphs, standard
from ge_emu.graph.dtypes import FLOAT16, FLOAT32, INT8, INT32, DType
from ge_emu.graph.tensor import Tensor
from ge_emu.op_defs.quantization import cut, half

LAYER_TYPES = ("Conv", "ConvTranspose", "Gemm", "MatMul", "AveragePool")
_ON_WEIGHTS = (
    "Identity",
    "Transpose",
    "Reshape",
    "Cast",
    "Squeeze",
    "Unsqueeze",
    "Slice",
    "Concat",
)
_NO_PLAIN_WEIGHTS = (
    "a layer must have float32 or float16 weights as its second input and a constant bias, and "
    "a matrix product must have one matrix of them, no transA, and an alpha and a beta of 1"
)
_LEAST_SCALE = np.finfo(np.float32).eps


def constant_of(value: ir.Value | None, opsets: Mapping[str, int]) -> np.ndarray | None:
    """A weight's array, or None. Exporters often leave a weight behind a Transpose or a Cast."""
    if value is None:
        return None
    known: dict[ir.Value, np.ndarray] = {}
    waiting = [value]
    while waiting:
        current = waiting[-1]
        producer = current.producer()
        if (tensor := ir.convenience.get_const_tensor(current)) is not None:
            known[waiting.pop()] = tensor.numpy()
        elif producer is None or producer.domain or producer.op_type not in _ON_WEIGHTS:
            return None
        elif missing := [read for read in standard.distinct_reads(producer) if read not in known]:
            waiting += missing
        else:
            known[waiting.pop()] = _evaluated(producer, known, opsets)
    return known[value]


def _evaluated(
    node: ir.Node, known: Mapping[ir.Value, np.ndarray], opsets: Mapping[str, int]
) -> np.ndarray:
    """The node's first output, from its inputs' `known` arrays."""
    reads = standard.distinct_reads(node)
    constants = {read: edits.constant_value(known[read], read.name or "") for read in reads}
    inputs = [read and constants[read] for read in node.inputs]
    twin = ir.node(node.op_type, inputs, node.attributes, name=node.name)
    given = [Tensor(value).value for value in constants.values()]
    is_cast = node.op_type == "Cast"
    dtype = ir.DataType(node.attributes["to"].as_int()).numpy() if is_cast else given[0].dtype
    return standard.Runner(twin, opsets)(given)[0].astype(dtype, copy=False)


@dataclass(eq=False)
class Layer:
    """A node that can be quantised.

    `weights` is [groups, outputs, inputs, taps], whatever the op. A pool has none.
    """

    name: str
    op_type: str
    input: str
    weights: np.ndarray | None = None
    bias: np.ndarray | None = None
    kernel: tuple[int, ...] = ()
    dtype: DType = FLOAT32
    branch: str | None = None  # the innermost one that it is in, as a message gives it

    @classmethod
    def of(cls, node: ir.Node, opsets: Mapping[str, int]) -> "Layer | None":
        """The layer of a node, or None if it cannot be quantised."""
        if node.domain or node.op_type not in LAYER_TYPES or node.inputs[0] is None:
            return None
        if constant_of(node.inputs[0], opsets) is not None:
            return None
        attrs = graphs.attribute_values(node)
        names = (node.name or "", node.op_type, node.inputs[0].name or "")
        if node.op_type == "AveragePool":
            return cls(*names) if len(attrs["kernel_shape"]) == 2 else None
        _, weight, given_bias = [*node.inputs, None][:3]
        stored = constant_of(weight, opsets)
        bias = constant_of(given_bias, opsets)
        is_plain = not attrs.get("transA") and attrs.get("alpha", 1) == attrs.get("beta", 1) == 1
        if (
            stored is None
            or stored.dtype not in (FLOAT32, FLOAT16)
            or not (stored.size and is_plain)
        ):
            return None
        if (given_bias and bias is None) or not (stored.ndim == 2 or "Conv" in node.op_type):
            return None
        weights = cls.arranged(stored.astype(FLOAT32, copy=False), node)
        if bias is not None:
            if math.prod(bias.shape[:-1]) > 1:
                return None
            bias = np.broadcast_to(bias.ravel(), math.prod(weights.shape[:2])).astype(FLOAT32)
        return cls(*names, weights, bias, stored.shape[2:], stored.dtype)

    @staticmethod
    def arranged(stored: np.ndarray, node: ir.Node) -> np.ndarray:
        """A node's stored weights as [groups, outputs, inputs, taps]."""
        groups, is_transposed = (
            node.attributes.get_int(*pair) for pair in (("group", 1), ("transB", 0))
        )
        rows = stored.T if stored.ndim == 2 and not is_transposed else stored
        weights = rows.reshape(groups, len(rows) // groups, rows.shape[1], -1)
        return weights.swapaxes(1, 2) if node.op_type == "ConvTranspose" else weights

    @property
    def is_product(self) -> bool:
        return self.op_type in ("Gemm", "MatMul")

    @property
    def axis(self) -> int:
        """The axis of the channels, in the layer's input and in its output."""
        return -1 if self.is_product else 1

    def stored(self, weights: np.ndarray) -> np.ndarray:
        """Weights in ONNX's layout for this op. A Gemm's are not transposed."""
        ordered = weights.swapaxes(1, 2) if self.op_type == "ConvTranspose" else weights
        flat = ordered.reshape(-1, ordered.shape[2], *self.kernel)
        return flat.T if self.is_product else flat

    def along_channels(self, values: np.ndarray) -> np.ndarray:
        """A value for each channel, shaped to broadcast against the layer's input."""
        return values.reshape(-1, *[1] * len(self.kernel))


def usable(scales: np.ndarray | np.floating) -> np.ndarray:
    """Scales in float32, with 1 for any that is too small to divide by."""
    return np.where(scales < _LEAST_SCALE, 1, scales).astype(FLOAT32)


def symmetric_scales(low: np.ndarray | np.floating, high: np.ndarray | np.floating) -> np.ndarray:
    """The scales of AMCT's ARQ for these ranges. The negative side has one more step."""
    return usable(np.where(np.abs(low) > np.abs(high), np.abs(low) / 128, np.abs(high) / 127))


def weight_scales(weights: np.ndarray | None, is_per_channel: bool) -> np.ndarray:
    if weights is None:
        return np.ones(1, FLOAT32)
    axes = (2, 3) if is_per_channel else None
    return symmetric_scales(weights.min(axes), weights.max(axes)).ravel()


@dataclass(eq=False)
class Quantized:
    """A layer with its factors.

    A real input is scale_d (q - offset_d), once each channel is divided by its `divisors`.
    """

    layer: Layer
    scale_w: np.ndarray
    divisors: np.ndarray | None = None
    scale_d: np.float32 = field(default_factory=lambda: np.float32(1))
    offset_d: int = 0
    correction: np.ndarray | None = None  # of the bias
    force_fp16: bool = False
    has_raised_scale: bool = False  # to make room for the bias

    def _by_input(self, factors: np.ndarray) -> np.ndarray:
        assert self.layer.weights is not None
        return factors.reshape(len(self.layer.weights), 1, -1, 1)

    @property
    def _by_output(self) -> np.ndarray:
        assert self.layer.weights is not None
        groups = len(self.layer.weights) if self.scale_w.size > 1 else 1
        return self.scale_w.reshape(groups, -1, 1, 1)

    @property
    def equalized(self) -> np.ndarray:
        """The float weights, times the divisors of the channels that they read."""
        weights = self.layer.weights
        assert weights is not None
        return weights if self.divisors is None else weights * self._by_input(self.divisors)

    @functools.cached_property
    def weights(self) -> np.ndarray:
        return np.rint(self.equalized / self._by_output).clip(-128, 127).astype(INT8)

    @property
    def restored(self) -> np.ndarray:
        """The float weights that these stand for, on the input as it comes."""
        weights = self.weights * self._by_output
        return weights if self.divisors is None else weights / self._by_input(self.divisors)

    @property
    def input_scale(self) -> np.float32:
        return np.float32(half(self.scale_d)) if self.force_fp16 else self.scale_d

    @property
    def deq_scales(self) -> np.ndarray:
        scales = self.scale_w * self.input_scale
        return cut(scales) if self.force_fp16 else scales

    @property
    def float_bias(self) -> np.ndarray | None:
        terms = [term for term in (self.layer.bias, self.correction) if term is not None]
        return np.sum(terms, 0, FLOAT32) if terms else None

    @property
    def bias(self) -> np.ndarray | None:
        bias = self.float_bias
        return None if bias is None else np.rint(bias / self.deq_scales).astype(INT32)

    def make_room_for_the_bias(self) -> None:
        """Raise the weights' scale where the bias would pass int32, at which AMCT would stop."""
        if (bias := self.float_bias) is not None:
            least = np.abs(bias) / (self.input_scale * np.float32(2**30))
            least = least if self.scale_w.size > 1 else least.max(keepdims=True)
            if (least > 1.99 * self.scale_w).any():
                self.scale_w = np.where(least > 1.99 * self.scale_w, least, self.scale_w)
                self.has_raised_scale = True
                vars(self).pop("weights", None)

    def record(self) -> dict[str, Any]:
        """The layer's entry in AMCT's record.txt."""
        factors = {"scale_d": self.input_scale, "offset_d": self.offset_d, "act_type": "INT8"}
        factors |= {"scale_w": self.scale_w.tolist(), "offset_w": [0] * self.scale_w.size}
        return factors | ({} if self.layer.weights is None else {"wts_type": "INT8"})


def find_layers(model: ir.Model) -> dict[str, Layer]:
    """The layers that can be quantised, by name: those of the top graph and of its Ifs."""
    layers = {}
    nodes = graphs.nodes_through_ifs(model.graph)
    labels = {
        branch: graphs.branch_label(node, branch)
        for node in filter(graphs.is_if, nodes)
        for branch in graphs.subgraphs(node)
    }
    for node in nodes:
        if layer := Layer.of(node, model.opset_imports):
            layers[layer.name] = layer
            if node.graph is not model.graph:
                layer.branch = labels[graphs.graph_of(node)]
                # What a branch reads from outside counts only on the inputs that take it.
                layer.input = f"{layer.input} in {layer.branch}"
    return layers


def unfit_layers(model: ir.Model, layers: Collection[str]) -> dict[str, str]:
    """Why each other node with weights cannot be quantised, by its name."""
    unfit = {}
    for outer in graphs.nodes_through_ifs(model.graph):
        bodies = [] if graphs.is_if(outer) else graphs.subgraphs(outer)
        inner = [node for body in bodies for node in body.all_nodes()]
        for node in (outer, *inner):
            if node.op_type not in LAYER_TYPES or node.name in layers:
                continue
            if all(constant_of(value, model.opset_imports) is None for value in node.inputs[:2]):
                continue
            unfit[node.name or ""] = _NO_PLAIN_WEIGHTS if node is outer else _inside(outer)
    return unfit


def _inside(outer: ir.Node) -> str:
    return (
        f"it is inside the {outer.op_type} {outer.name!r}, whose body is not quantised: "
        "export that body as a model of its own"
    )


def fold_batch_norms(model: ir.Model, spared: Collection[str]) -> None:
    """Fold each BatchNorm into the Conv that feeds only it, unless one of them is `spared`."""
    opsets = model.opset_imports
    for norm in graphs.nodes_through_ifs(model.graph):
        if (norm.domain, norm.op_type) != ("", "BatchNormalization"):
            continue
        graph = graphs.graph_of(norm)
        x = graphs.present_inputs(norm)[0]
        conv = x.producer()
        if not (conv and conv.op_type == "Conv" and graphs.sole_consumer(x) is norm):
            continue
        layer = Layer.of(conv, opsets)
        terms = [constant_of(v, opsets) for v in norm.inputs[1:]]
        is_fit = len(norm.outputs) == 1 and all(t is not None and t.ndim == 1 for t in terms)
        if not (layer and is_fit) or {conv.name, norm.name} & set(spared):
            continue
        gamma, beta, mean, variance = (np.asarray(term, FLOAT32) for term in terms)
        factors = gamma / np.sqrt(variance + np.float32(norm.attributes.get_float("epsilon", 1e-5)))
        weights = (layer.stored(layer.weights).T * factors).T  # type: ignore[arg-type]
        bias = ((0 if layer.bias is None else layer.bias) - mean) * factors + beta
        conv.resize_inputs(3)
        for index, (name, array) in enumerate({"weight": weights, "bias": bias}.items(), 1):
            constant = edits.add_constant(graph, array.astype(layer.dtype), f"{conv.name}.{name}")
            conv.replace_input_with(index, constant)
        (y,) = norm.outputs
        x.name = y.name
        y.replace_all_uses_with(x, replace_graph_outputs=True)
        x.type = y.type
        x.shape = y.shape
        edits.remove(norm)
