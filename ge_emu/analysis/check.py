"""Every blocker and hazard in a model, with no input data."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, Unpack

import onnx_ir as ir

from ge_emu.analysis.hazards import Hazard, compiled_hazards, source_hazards
from ge_emu.compiler.gears import each_gear
from ge_emu.compiler.options import Options, Settings
from ge_emu.compiler.stages import fuse, read_source
from ge_emu.errors import GeError, GeValueError
from ge_emu.frontend.importer import unknown_ops
from ge_emu.frontend.onnx_file import Source
from ge_emu.frontend.parsers import OPSETS
from ge_emu.schema import graphs
from ge_emu.schema.bound import Bound
from ge_emu.schema.findings import ERROR, INFO, WARNING, Finding

# The cause codes of ATC's check_result.json. Any other error is a bad parameter.
_CODES, _BAD_PARAMETER = {"no-parser": 1, "no-kernel": 1, "opset": 1, "repeated-name": 9}, 2


class Findings(list[Finding]):
    """Errors first, then warnings, then notes."""

    def __init__(self, findings: Iterable[Finding], name: str, nodes: dict[str, str]) -> None:
        super().__init__(
            sorted(dict.fromkeys(findings), key=lambda f: (ERROR, WARNING, INFO).index(f.severity))
        )
        self._name, self._nodes = name, nodes

    @property
    def passed(self) -> bool:
        return all(finding.severity != ERROR for finding in self)

    def to_check_result(self) -> dict[str, Any]:
        """As ATC's check_result.json, where an error of the whole model fails every op."""
        causes = defaultdict(list)
        for finding in self:
            if finding.severity == ERROR:
                causes[finding.node].append(
                    {"code": _CODES.get(finding.kind, _BAD_PARAMETER), "message": finding.message}
                )
        ops = []
        for name, op_type in self._nodes.items():
            cause = causes[None] + causes[name]
            entry = {"name": name, "type": op_type, "result": "failed" if cause else "success"}
            ops.append(entry | {"cause": cause} if cause else entry)
        failed = sum("cause" in op for op in ops)
        counts = {"total": len(ops), "pass": len(ops) - failed, "fail": failed}
        return {
            "name": self._name,
            "result": "success" if self.passed else "failed",
            **counts,
            "op": ops,
        }


def check(model: Source, **options: Unpack[Options]) -> Findings:
    """What would stop `atc`, and what could make a card's results differ."""
    return check_source(*read_source(model, options))


def check_source(source: ir.Model, settings: Settings, ranks: dict[str, int]) -> Findings:
    opsets = dict(source.opset_imports)
    types = {
        node.name
        or "": f"{node.domain or 'ai.onnx'}::{opsets.get(node.domain, OPSETS[-1])}::{node.op_type}"
        for node in source.graph.all_nodes()
    }
    findings: list[Finding] = []
    for gear, model in each_gear(source, settings.shapes):
        findings += [] if settings.chip.is_ideal else _source_findings(model, settings)
        findings += _cut_out_unknown_ops(model, settings)
        try:
            graph, context = fuse(model, settings, ranks).typed()
        except GeValueError:  # a fault of the options, not of the model
            raise
        except GeError as error:
            culprit = next((n for n in types if str(error).startswith(f"node {n!r} ")), None)
            message = f"gear {gear}: {error}" if gear else str(error)
            invalid = Finding(culprit, ERROR, message, "invalid", "the ONNX specification")
            findings += [*settings.findings, invalid]
            continue
        findings += context.findings
        for node in [] if settings.chip.is_ideal else filter(graphs.is_ge, graphs.all_nodes(graph)):
            findings += _about(node, compiled_hazards(Bound(node), settings.chip))
    return Findings(findings, source.graph.name or "", types)


def _about(node: ir.Node, hazards: Iterable[Hazard]) -> Iterator[Finding]:
    for severity, kind, message, source in hazards:
        yield Finding(graphs.source_name(node), severity, message, kind, source)


def _source_findings(model: ir.Model, settings: Settings) -> Iterator[Finding]:
    for value in model.graph.inputs:
        is_fixed = value.shape is not None and value.shape.is_static()
        if not (is_fixed or value.name in settings.shapes.sizes):
            message = f"input {value.name!r} has no fixed shape: atc needs --input_shape for it"
            yield Finding(None, INFO, message, "dynamic-shape", "the ATC manual")
    for node in model.graph.all_nodes():
        if repeated := node.meta.get(graphs.STATED_NAME):
            message = f"the file has an earlier node named {repeated!r} too (E19009)"
            yield Finding(node.name, ERROR, message, "repeated-name", "GE's pre_checker.cc")
        yield from _about(node, source_hazards(node, settings.chip))


def _cut_out_unknown_ops(model: ir.Model, settings: Settings) -> Iterator[Finding]:
    """Their outputs become inputs of the model, so that the rest can still be checked."""
    unknown = {name: op_type for op_type, names in unknown_ops(model).items() for name in names}
    graph = model.graph
    for node in [node for node in graph.all_nodes() if node.name in unknown]:
        if settings.chip.is_ideal:  # on a chip, the lack of a parser says it already
            yield Finding(
                node.name, ERROR, f"nothing defines {unknown[node.name or '']}", "no-parser"
            )
        reads = [
            value
            for value in graphs.present_inputs(node)
            if value.graph is graph and value.producer()
        ]
        graph.outputs.extend(value for value in dict.fromkeys(reads) if not value.is_graph_output())
        for value in node.outputs:
            stand_in = ir.Value(
                name=value.name, type=value.type or ir.TensorType(ir.DataType.FLOAT)
            )
            graph.inputs.append(stand_in)
            replacement = ir.node("Identity", [stand_in], name=node.name)
            graphs.graph_of(node).insert_before(node, replacement)
            value.replace_all_uses_with(replacement.outputs[0], replace_graph_outputs=True)
        graphs.remove(node)
