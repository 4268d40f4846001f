"""Sets a model before the chip's rules, and says what they find as `atc` would."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

import onnx_ir as ir

from ge_emu.base.findings import ERROR, Finding, blockers
from ge_emu.chips.catalogue import PARSERS, Chip
from ge_emu.chips.rules import findings
from ge_emu.dialect.node import OpNode
from ge_emu.frontend.importer import is_defined_here
from ge_emu.graph import dims, edits, graphs, standard

# The cause codes of ATC's check_result.json. Any other error is a bad parameter.
_CAUSES, _BAD_PARAMETER = {"no-parser": 1, "no-kernel": 1, "opset": 1, "repeated-name": 9}, 2
_HELPERS = {
    "largest": lambda sizes: max(filter(dims.is_static, sizes), default=0),
    "is_fixed": lambda tensor: dims.is_static(*tensor.shape),
}


class Findings(list[Finding]):
    """Errors first, then warnings, then notes."""

    def __init__(
        self, found: Iterable[Finding], name: str = "", nodes: Mapping[str, str] = {}
    ) -> None:
        super().__init__(found)
        self._name, self._nodes = name, nodes

    @property
    def passed(self) -> bool:
        return not blockers(self)

    def to_check_result(self) -> dict[str, Any]:
        """As ATC's check_result.json, where an error of the whole model fails every op."""
        causes = defaultdict(list)
        for finding in blockers(self):
            code = _CAUSES.get(finding.kind, _BAD_PARAMETER)
            causes[finding.node].append({"code": code, "message": finding.message})
        ops = []
        for name, op_type in self._nodes.items():
            cause = causes[None] + causes[name]
            entry = {"name": name, "type": op_type, "result": "failed" if cause else "success"}
            ops.append(entry | {"cause": cause} if cause else entry)
        failed = sum("cause" in op for op in ops)
        counts = {"total": len(ops), "pass": len(ops) - failed, "fail": failed}
        result = "success" if self.passed else "failed"
        return {"name": self._name, "result": result, **counts, "op": ops}


def parser_types(model: ir.Model) -> dict[str, str]:
    """Each node's type as ATC's parser names it."""
    opsets = defaultdict(lambda: standard.BASE_OPSET, model.opset_imports)
    return {
        node.name or "": f"{node.domain or 'ai.onnx'}::{opsets[node.domain]}::{node.op_type}"
        for node in model.graph.all_nodes()
    }


def source_findings(model: ir.Model, chip: Chip, shaped: Container[object]) -> Iterator[Finding]:
    """Of the model as the file has it. `shaped` are the inputs that input_shape names."""
    yield from findings(
        chip.rules_on("model"), None, {"chip": chip, "opset": model.opset_imports[""]}
    )
    for value in model.graph.inputs:
        facts: dict[str, Any] = {"chip": chip, "name": value.name}
        facts["is_fixed"] = value.shape is not None and value.shape.is_static()
        facts["in_input_shape"] = value.name in shaped
        yield from findings(chip.rules_on("input"), None, facts)
    for node in model.graph.all_nodes():
        op_type = graphs.qualified_type(node)
        facts = {
            "chip": chip,
            "op": op_type,
            "attrs": graphs.attribute_values(node),
            "inputs": graphs.present_inputs(node),
            "outputs": [value for value in node.outputs if value.name],
            "parsers": PARSERS,
            "is_defined_here": is_defined_here(node, model.opset_imports),
            "repeated_name": node.meta.get(graphs.STATED_NAME),
        }
        yield from findings(chip.rules_on("onnx", op_type), node.name, facts)


def compiled_findings(graph: ir.Graph, chip: Chip) -> Iterator[Finding]:
    """Of the GE nodes, once their dtypes are chosen."""
    for node in filter(graphs.is_ge, graphs.all_nodes(graph)):
        if rules := chip.rules_on("ge", node.op_type):
            op_node = OpNode(node)
            facts = (
                _HELPERS | op_node.ports | {"chip": chip, "op": op_node.op, "attrs": op_node.attrs}
            )
            yield from findings(rules, graphs.source_name(node), facts)


def cut_out(graph: ir.Graph, unknown: Iterable[ir.Node], chip: Chip) -> Iterator[Finding]:
    """The outputs of nodes that nothing can run become inputs, so that the rest can be judged."""
    for node in unknown:
        if chip.is_ideal:  # on a chip, the lack of a parser says it already
            message = f"nothing defines {graphs.qualified_type(node)}"
            yield Finding(node.name, ERROR, message, "no-parser")
        reads = [v for v in graphs.present_inputs(node) if v.graph is graph and v.producer()]
        edits.expose(graph, reads)
        for value in node.outputs:
            stand_in = ir.Value(
                name=value.name, type=value.type or ir.TensorType(ir.DataType.FLOAT)
            )
            graph.inputs.append(stand_in)
            replacement = ir.node("Identity", [stand_in], name=node.name)
            graphs.graph_of(node).insert_before(node, replacement)
            value.replace_all_uses_with(replacement.outputs[0], replace_graph_outputs=True)
        edits.remove(node)
