"""The compile, in two halves. Analysis does the first once, and the second many times."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Unpack

import onnx_ir as ir

from ge_emu.compiler import dump
from ge_emu.compiler.aipp_file import insert_aipp, related_input
from ge_emu.compiler.entries import match_entries
from ge_emu.compiler.gears import WeightPool, blaming_gear, each_gear
from ge_emu.compiler.model import CompiledModel
from ge_emu.compiler.options import Options, Settings, resolve
from ge_emu.compiler.saved import FORMAT_KEY, Build
from ge_emu.compiler.shapes import Ranges
from ge_emu.errors import GeError, GeWarning, listing
from ge_emu.frontend import importer
from ge_emu.frontend.onnx_file import Source, read_model
from ge_emu.frontend.parsers import parser_findings
from ge_emu.passes import pipeline
from ge_emu.passes.base import Context
from ge_emu.passes.precision import Precision
from ge_emu.plugins import load_entry_points
from ge_emu.schema import graphs
from ge_emu.schema.findings import INFO, Finding

# The model runs all the same, but its user should hear of these.
WARNED = ("opset", "no-parser", "not-kept", "option")


@dataclass
class Fused:
    """A model after graph fusion, still in its source dtypes."""

    graph: ir.Graph
    context: Context
    source_types: dict[str, str]  # each source node's ONNX op type, in the source's order
    output_ranks: dict[str, int]
    ranges: Ranges

    def typed(self, precision: Precision | None = None) -> tuple[ir.Graph, Context]:
        """A copy with its dtypes chosen, and the context with what that found."""
        context = replace(
            self.context,
            precision=precision or self.context.precision,
            fusions=Counter(self.context.fusions),
            findings=list(self.context.findings),
        )
        graph = self.graph.clone()
        pipeline.choose_dtypes(graph, context)
        return graph, context

    def finish(self, gear: str = "") -> Build:
        graph, context = self.typed()
        if blockers := [finding for finding in context.findings if finding.kind == "no-kernel"]:
            raise GeError("the model does not compile:\n  " + "\n  ".join(summaries(blockers)))
        pipeline.plan_chip_kernels(graph, context)
        context.dump(dump.LAST_STAGE, graph)
        return Build(graph, context, self.output_ranks, self.ranges, gear)


def warn(findings: Iterable[Finding]) -> None:
    for line in summaries(finding for finding in findings if finding.kind in WARNED):
        warnings.warn(line, GeWarning, stacklevel=3)


def by_message(findings: Iterable[Finding]) -> list[tuple[Finding, list[str]]]:
    """One finding for each distinct message, with all the nodes that it is about."""
    groups: dict[str, tuple[Finding, list[str]]] = {}
    for finding in findings:
        _, nodes = groups.setdefault(finding.message, (finding, []))
        nodes += [finding.node] if finding.node else []
    return list(groups.values())


def summary(finding: Finding, nodes: list[str]) -> str:
    count = "" if len(nodes) == 1 else f"{len(nodes)} nodes: "
    return f"{finding.message} [{count}{listing(nodes, 3)}]" if nodes else finding.message


def summaries(findings: Iterable[Finding]) -> list[str]:
    return [summary(*group) for group in by_message(findings)]


def read_source(source: Source, options: Options) -> tuple[ir.Model, Settings, dict[str, int]]:
    """The source model with its nodes named, the settings, and the outputs' declared ranks."""
    load_entry_points()
    settings, model = resolve(options), read_model(source)
    if FORMAT_KEY in model.metadata_props:
        raise GeError("this model is compiled already: give the source model, or use `load`")
    ranks = {v.name or "": len(v.shape) for v in model.graph.outputs if v.shape is not None}
    importer.normalize(model, settings.shapes.sizes)
    settings.check_names({node.name or "" for node in model.graph.all_nodes()})
    settings.precision = replace(
        settings.precision, edge_dtypes=settings.boundary.apply(model.graph)
    )
    if not settings.chip.is_ideal:
        settings.findings += parser_findings(model)
    return model, settings, ranks


def fuse(
    model: ir.Model,
    settings: Settings,
    output_ranks: dict[str, int],
    dump_stage: Callable[[str, ir.Graph], None] = lambda stage, graph: None,
) -> Fused:
    dump_stage(dump.FIRST_STAGE, model.graph)
    ranges, boundary = dict(settings.shapes.ranges), settings.boundary
    for config in boundary.aipp:
        if set(ranges.get(related_input(config, model.graph).name or "", ())) - {0}:
            raise config.error("", "with AIPP, only the batch can have a range")
        insert_aipp(config, model.graph, settings.chip, boundary.input_format)
    source_types = {node.name or "": node.op_type for node in model.graph.all_nodes()}
    importer.import_model(model)
    dump_stage("AfterInfershape", model.graph)
    context = Context(
        settings.chip,
        settings.precision,
        settings.switches,
        opsets=model.opset_imports,
        small_channel=settings.small_channel,
        reuse_memory=settings.reuse_memory,
        dump=dump_stage,
    )
    context.findings += settings.findings
    imported = graphs.all_nodes(model.graph)
    pipeline.fuse_graph(model.graph, context)

    nodes = graphs.all_nodes(model.graph)
    for node in nodes:
        if not (graphs.is_ge(node) or graphs.is_control_flow(node)):
            message = f"this {node.op_type} has no GE definition here, and runs as standard ONNX"
            context.report(node, INFO, "standard-op", message)
    match_entries(settings, context, imported, nodes, source_types)
    return Fused(model.graph, context, source_types, output_ranks, ranges)


def compile(model: Source, **options: Unpack[Options]) -> CompiledModel:
    """Compile an ONNX model, given as a path or a ModelProto, as `atc` would for a chip."""
    compiled = compile_source(*read_source(model, options))
    warn(compiled.findings)
    return compiled


def compile_source(source: ir.Model, settings: Settings, ranks: dict[str, int]) -> CompiledModel:
    builds, pool = [], WeightPool()
    for number, (gear, shaped) in enumerate(each_gear(source, settings.shapes)):
        with blaming_gear(gear), graphs.collecting_first(shaped.graph):
            builds.append(fuse(shaped, settings, ranks, dump.dumper(number)).finish(gear))
        if gear:
            pool.share(builds[-1].graph)
    return CompiledModel(*builds)
