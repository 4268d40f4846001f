"""What the chip's results are set beside. No fusion and no user's pass has a part in it."""

from collections.abc import Collection
from typing import Any

import onnx_ir as ir

from ge_emu.base.errors import GeError
from ge_emu.chips.catalogue import IDEAL
from ge_emu.dialect.emitter import host_value
from ge_emu.dialect.node import OpNode
from ge_emu.dialect.op import find_op
from ge_emu.dialect.source import is_huawei_op
from ge_emu.graph import edits, graphs, standard
from ge_emu.graph.dtypes import BFLOAT16, is_among
from ge_emu.graph.tensor import dtype_of, holds
from ge_emu.op_defs.aipp import Aipp
from ge_emu.op_defs.conv import Conv
from ge_emu.op_defs.pool import Pool
from ge_emu.passes import pipeline
from ge_emu.passes.base import Context
from ge_emu.runtime import bridge
from ge_emu.runtime.feeds import Feeds
from ge_emu.runtime.onnxruntime_backend import OnnxruntimeBackend, OrtModel


def _misleads_onnxruntime(graph: ir.Graph) -> bool:
    """Whether the source might load there, yet not give what it means, or not in numpy's types."""

    def is_odd(node: OpNode) -> bool:
        if isinstance(node.op, Conv):
            # One pixel of negative padding goes at the end, where nothing reads it.
            return node.op.window(node.ports["filter"]).trips_onnxruntime(spare=1)
        return not isinstance(node.op, Pool) or node.op.window(node.ports["x"]).trips_onnxruntime()

    nodes = graphs.all_nodes(graph)
    values = [*graph.inputs, *(value for node in nodes for value in node.outputs)]
    suspects = (
        n for n in nodes if graphs.is_ge(n) and issubclass(find_op(n.op_type), Conv | Pool | Aipp)
    )
    return any(is_among(dtype_of(value), (BFLOAT16,)) for value in values) or any(
        holds(lambda: is_odd(OpNode(node))) for node in suspects
    )


def _with_exact_sigmoids(model: ir.Model) -> ir.Model:
    """onnxruntime's Sigmoid is off by up to 1e-7, which is all there is of a result near zero."""
    for node in [n for n in model.graph.all_nodes() if (n.domain, n.op_type) == ("", "Sigmoid")]:
        for step, op_type in enumerate(("Neg", "Softplus", "Neg")):
            result = ir.Value(name=f"{node.outputs[0].name}:ge_emu{step}")
            node.prepend(ir.node(op_type, node.inputs, outputs=[result], name=result.name))
            node.replace_input_with(0, result)
        node.op_type = "Exp"
    return model


def _with_numpy_kernels(model: ir.Model, imported: ir.Graph) -> list[OpNode]:
    """Have Huawei's own ops call their references. Gives what must live as long as the model."""
    by_name, kernels = {node.name: node for node in graphs.all_nodes(imported)}, []
    for node in list(filter(is_huawei_op, model.graph.all_nodes())):
        if node.name not in by_name:  # in a branch that is never taken
            continue
        kernels.append(kernel := OpNode(by_name[node.name]))
        results = [
            host_value(v, f"{node.name}:ge_emu{i}") for i, v in enumerate(kernel.node.outputs)
        ]
        attrs, reads = {"handle": bridge.register(kernel)}, graphs.present_inputs(node)
        node.prepend(ir.node("HostPython", reads, attrs, domain=graphs.DOMAIN, outputs=results))
        for result, typed, old in zip(results, kernel.node.outputs, node.outputs):
            new = ir.Value(name=old.name or f"{result.name}:unused")
            node.prepend(ir.node("Cast", [result], {"to": typed.dtype}, outputs=[new]))
            old.replace_all_uses_with(new, replace_graph_outputs=True)
        edits.remove(node)
        model.opset_imports[graphs.DOMAIN] = 1
    return kernels


def _stock(model: ir.Model, tensors: Collection[str], threads: int | None) -> OrtModel | None:
    """None if onnxruntime refuses it, as for a user's op or a newer opset."""
    model.ir_version, graph = standard.IR_VERSION, model.graph
    edits.expose(graph, (v for node in graph for v in node.outputs if v.name in tensors))
    try:
        return OrtModel(_with_exact_sigmoids(model), threads)
    except GeError:
        return None


class Reference:
    """Gives the model's outputs and these source tensors.

    It is the source model in stock onnxruntime if that can run it, and else the `imported` graph,
    op by op. `narrowed` are the inputs that an option has the user feed in fp16.
    """

    def __init__(
        self,
        source: ir.Model,
        imported: ir.Graph,
        tensors: Collection[str],
        narrowed: Collection[str],
        threads: int | None,
    ) -> None:
        self._dtypes = {v.name or "": dtype_of(v) for v in imported.inputs if v.name in narrowed}
        self._aliases: dict[str, str] = {}
        self._kernels = _with_numpy_kernels(source := source.clone(), imported)
        stock = None if _misleads_onnxruntime(imported) else _stock(source, tensors, threads)
        self._model = stock or self._op_by_op(imported.clone(), tensors, threads)
        self.name = f"the source model {'in onnxruntime' if stock else 'on ideal'}"
        self.name += ", with numpy kernels for Huawei's ops" * bool(stock and self._kernels)

    def _op_by_op(
        self, graph: ir.Graph, tensors: Collection[str], threads: int | None
    ) -> OnnxruntimeBackend:
        tagged = {
            v.metadata_props.get(graphs.SOURCE_TENSOR): v for node in graph for v in node.outputs
        }
        edits.expose(graph, (value for tag, value in tagged.items() if tag in tensors))
        edits.make_names_unique(graph)
        self._aliases = {tag: v.name or "" for tag, v in tagged.items() if tag and tag in tensors}
        context = Context(IDEAL, opsets=graph.opset_imports)
        pipeline.fold_constants(graph, context)
        edits.make_names_unique(graph)
        return OnnxruntimeBackend(pipeline.plan_host_formats(graph, context), threads)

    def run(self, feeds: Feeds) -> dict[str, Any]:
        restored = {name: feeds[name].astype(dtype) for name, dtype in self._dtypes.items()}
        results = self._model.run({**feeds, **restored})
        return {tag: results[name] for tag, name in self._aliases.items()} | results
