"""A model under study: its source, its fused graph, and ways to run variants of them."""

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

import onnx_ir as ir

from ge_emu.compiler.model import CompiledModel
from ge_emu.compiler.options import Options
from ge_emu.compiler.stages import compile_source, fuse, read_source, warn
from ge_emu.errors import GeError
from ge_emu.frontend.onnx_file import Source
from ge_emu.op_defs.conv import Conv
from ge_emu.op_defs.pool import Pool
from ge_emu.passes import pipeline
from ge_emu.passes.base import Context
from ge_emu.passes.precision import Precision
from ge_emu.runtime.feeds import Admission, Feeds
from ge_emu.runtime.onnxruntime_backend import OnnxruntimeBackend, OrtModel
from ge_emu.runtime.session import check_threads
from ge_emu.schema import graphs, standard
from ge_emu.schema.bound import Bound
from ge_emu.schema.chips import CHIPS
from ge_emu.schema.dtypes import BFLOAT16, FLOAT16, HALVES, DType, is_among
from ge_emu.schema.op import REGISTRY, Role
from ge_emu.schema.tensor import dtype_of, holds
from ge_emu.schema.writer import set_attributes


def expose(graph: ir.Graph, values: Iterable[ir.Value]) -> None:
    graph.outputs.extend(value for value in dict.fromkeys(values) if not value.is_graph_output())


def _narrow_nodes(graph: ir.Graph) -> dict[str, str]:
    return {
        graphs.source_name(node): node.op_type
        for node in graphs.all_nodes(graph)
        if graphs.is_ge(node)
        and graphs.origin(node)
        and REGISTRY[node.op_type].role is not Role.VIEW
        and any(
            is_among(dtype_of(value), HALVES)
            for value in (*graphs.present_inputs(node), *node.outputs)
        )
        # A source Cast takes its input as it comes, so keeping it changes nothing.
        and not (node.op_type == "Cast" and node.name == graphs.source_name(node))
    }


def _has_odd_padding(graph: ir.Graph) -> bool:
    """Whether it has SAME padding that onnxruntime refuses or misplaces."""

    def is_odd(node: Bound) -> bool:
        if isinstance(node.op, Conv):
            # One pixel of negative padding goes at the end, where nothing reads it.
            return node.op.window(node.inputs[1]).trips_onnxruntime(spare=1)
        return isinstance(node.op, Pool) and node.op.window(node.inputs[0]).trips_onnxruntime()

    return any(holds(lambda: is_odd(Bound(n))) for n in graphs.all_nodes(graph) if graphs.is_ge(n))


def _with_exact_sigmoids(model: ir.Model) -> ir.Model:
    """onnxruntime's Sigmoid is off by up to 1e-7, which is all there is of a result near zero."""
    for node in [n for n in model.graph.all_nodes() if (n.domain, n.op_type) == ("", "Sigmoid")]:
        for step, op_type in enumerate(("Neg", "Softplus", "Neg")):
            result = ir.Value(name=f"{node.outputs[0].name}:ge_emu{step}")
            node.prepend(ir.node(op_type, node.inputs, outputs=[result], name=result.name))
            node.replace_input_with(0, result)
        node.op_type = "Exp"
    return model


class Subject:
    def __init__(self, source: Source, options: Options, threads: int | None = None) -> None:
        check_threads(threads)
        # A fresh compile reads them again.
        options = cast(
            Options, {k: list(v) if isinstance(v, Iterator) else v for k, v in options.items()}
        )
        model, self._settings, ranks = read_source(source, options)
        for node in model.graph.all_nodes():
            if graphs.is_ge(node, "SparseEmbedding"):  # studying a model must not train it
                set_attributes(node, {"is_test": True})
        self.source, self.options, self.threads = source, options, threads
        self._source_model = model.clone()
        # Every gear must compile. The study itself leaves their sizes open.
        geared = (
            compile_source(model, self._settings, ranks) if self._settings.shapes.gears else None
        )
        self.fused = fuse(model, self._settings, ranks)
        self.compiled = geared or CompiledModel(self.fused.finish())
        self._admission = Admission(self.compiled)
        warn(self.compiled.findings)
        self.reference_name = "the source model in onnxruntime"

    @property
    def source_tensors(self) -> set[str]:
        return {value.name or "" for node in self._source_model.graph for value in node.outputs}

    @property
    def input_dtypes(self) -> dict[str, DType]:
        """Of the inputs that an option gives another dtype."""
        return dict.fromkeys(self._settings.boundary.fp16_inputs, FLOAT16)

    def samples(self, feeds: Feeds | Iterable[Feeds]) -> Iterator[dict[str, Any]]:
        if not isinstance(feeds, Iterable):
            raise GeError("feeds must be a dict of arrays by name, or an iterable of such dicts")
        empty = True
        for sample in [feeds] if isinstance(feeds, Mapping) else feeds:
            empty = False
            yield self._admission.checked(sample)[1]
        if empty:
            raise GeError("there are no inputs to run")

    def keepable(self) -> dict[str, str]:
        """The source nodes that `keep_dtype` would move to fp32 here, with their GE types."""
        context = self.fused.context
        every = replace(context.precision, keep=frozenset(self.fused.source_types))
        (graph, _), (kept, _) = self.fused.typed(), self.fused.typed(every)
        stuck = _narrow_nodes(kept)
        return {
            name: op_type for name, op_type in _narrow_nodes(graph).items() if name not in stuck
        }

    def narrow_in_source(self) -> set[str]:
        """The nodes that the source model itself has in fp16 or bf16."""
        return set(_narrow_nodes(self.fused.graph))

    def invented_names(self) -> set[str]:
        """The names that the file does not have: for unnamed nodes, and for repeats."""
        nodes = self._source_model.graph.all_nodes()
        return {node.name or "" for node in nodes if graphs.STATED_NAME in node.meta}

    def keeping(self, names: Collection[str]) -> "Subject":
        other, context = copy.copy(self), self.fused.context
        precision = replace(context.precision, keep=context.precision.keep | set(names))
        other.fused = replace(self.fused, context=replace(context, precision=precision))
        return other

    def runnable(self, graph: ir.Graph, context: Context | None = None) -> OnnxruntimeBackend:
        """Takes over a plain graph."""
        graphs.make_names_unique(graph)
        return OnnxruntimeBackend(
            pipeline.plan_host_formats(graph, context or self.fused.context), self.threads
        )

    def reference(self, tensors: Collection[str]) -> "Reference":
        """Gives the model's outputs and these source tensors, with no rounding."""
        model = self._source_model.clone()
        model.ir_version = standard.IR_VERSION
        graph = model.graph
        expose(graph, (value for node in graph for value in node.outputs if value.name in tensors))
        typed = [*graph.inputs, *(value for node in self.fused.graph for value in node.outputs)]
        has_bfloat = any(is_among(dtype_of(value), (BFLOAT16,)) for value in typed)
        narrowed = {v.name or "": dtype_of(v) for v in graph.inputs if v.name in self.input_dtypes}
        if not (has_bfloat or self._settings.boundary.aipp or _has_odd_padding(self.fused.graph)):
            try:
                return Reference(
                    OrtModel(_with_exact_sigmoids(model.clone()), self.threads), narrowed
                )
            except GeError:
                pass
        # onnxruntime cannot run it: users' ops, a newer opset, bfloat16, AIPP or such padding.
        self.reference_name = "the source model on ideal"
        ideal = replace(
            self._settings,
            chip=CHIPS["ideal"],
            precision=Precision(),
            switches={},
            findings=[],
            named={},
        )
        return Reference(self.runnable(fuse(model, ideal, {}).graph), narrowed)


@dataclass
class Reference:
    model: OrtModel | OnnxruntimeBackend
    source_dtypes: dict[str, Any]  # of the inputs that `input_fp16_nodes` changed

    def run(self, feeds: Feeds) -> dict[str, Any]:
        restored = {name: feeds[name].astype(dtype) for name, dtype in self.source_dtypes.items()}
        return self.model.run({**feeds, **restored})
