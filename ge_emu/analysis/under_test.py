"""A model under study: its source, its fused graph, and ways to run variants of them."""

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from ge_emu.analysis.reference import Reference
from ge_emu.base.errors import GeError
from ge_emu.compiler.departures import Reading
from ge_emu.compiler.stages import Job
from ge_emu.dialect.op import REGISTRY, Role
from ge_emu.dialect.writer import set_attributes
from ge_emu.frontend.onnx_file import Source
from ge_emu.graph import edits, graphs
from ge_emu.graph.dtypes import FLOAT16, HALVES, DType, is_among
from ge_emu.graph.tensor import dtype_of
from ge_emu.options import Options
from ge_emu.passes import pipeline
from ge_emu.passes.base import Context
from ge_emu.runtime.feeds import Feeds, InputChecker
from ge_emu.runtime.onnxruntime_backend import OnnxruntimeBackend
from ge_emu.runtime.session import check_threads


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


class ModelUnderTest:
    def __init__(self, source: Source, options: Options, threads: int | None = None) -> None:
        check_threads(threads)
        job = Job(source, options, is_studied=True)
        for node in job.model.graph.all_nodes():
            if graphs.is_ge(node, "SparseEmbedding"):  # studying a model must not train it
                set_attributes(node, {"is_test": True})
        self.source, self.threads, self._settings = source, threads, job.settings
        self._source_model = job.model.clone()
        outcome = job.run()
        self.compiled, self.findings = outcome.model(), outcome.findings
        # The study leaves the gears' sizes open.
        fused = (
            job.fuse(job.model, Reading(job.settings.chip))
            if self.compiled.gears
            else outcome.fused
        )
        assert fused is not None
        self.fused, self._checker = fused, InputChecker(self.compiled)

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
            yield self._checker.checked(sample)[1]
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

    def keeping(self, names: Collection[str]) -> "ModelUnderTest":
        other, context = copy.copy(self), self.fused.context
        precision = replace(context.precision, keep=context.precision.keep | set(names))
        other.fused = replace(self.fused, context=replace(context, precision=precision))
        return other

    def runnable(self, graph: ir.Graph, context: Context | None = None) -> OnnxruntimeBackend:
        """Takes over a plain graph."""
        edits.make_names_unique(graph)
        return OnnxruntimeBackend(
            pipeline.plan_host_formats(graph, context or self.fused.context), self.threads
        )

    def reference(self, tensors: Collection[str]) -> Reference:
        assert self.fused.imported is not None
        return Reference(
            self._source_model, self.fused.imported, tensors, self.input_dtypes, self.threads
        )
