"""Turns a graph of GE's own, as `ge_graph.py` describes it, into our graph of GE ops."""

import graphlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

import ge_emu.op_defs  # noqa: F401
from ge_emu.base.errors import GeError, Unsupported, counted, listing
from ge_emu.base.plugins import load_entry_points
from ge_emu.dialect.op import REGISTRY, Op
from ge_emu.dialect.writer import Writer, can_become_output
from ge_emu.frontend.ge_graph import Edge, GeGraph, GeInput, GeNode
from ge_emu.graph import edits, graphs, standard
from ge_emu.graph.dtypes import onnx_type
from ge_emu.graph.tensor import Tensor
from ge_emu.op_defs.conv import Convolution


def import_ge_graph(described: GeGraph) -> ir.Graph:
    """Build our graph, and infer every dtype and shape. No pass runs, and no chip is involved.

    Each output of a node is named `node:port`, unless it is an output of the graph. An op, a port,
    a dtype or an attribute's value that is not modelled raises a GeError that names it.
    """
    load_entry_points()
    _check_names(described)
    _check_types(described.nodes)
    importer = _GeImporter(described)
    for node in _in_order(described.nodes):
        importer.add_node(node)
    for name, edge in described.outputs.items():
        importer.add_output(name, edge)
    edits.remove_unused_constants(importer.graph)
    edits.make_names_unique(importer.graph)
    return importer.graph


def _check_names(described: GeGraph) -> None:
    names = Counter(item.name for item in described.inputs)
    names.update([*described.constants, *(node.name for node in described.nodes)])
    if repeated := [name for name, count in names.items() if count > 1]:
        raise GeError(f"more than one op is named {repeated[0]!r}", advice="Export it again.")


def _check_types(nodes: Sequence[GeNode]) -> None:
    """Refuse the ops that have no definition, with a line for each type."""
    unknown = defaultdict(list)
    for node in nodes:
        if node.type not in REGISTRY:
            unknown[node.type].append(node.name)
    if unknown:
        lines = "".join(
            f"\n  {op_type}: {counted(len(names), 'node')} ({listing(names, 3)})"
            for op_type, names in unknown.items()
        )
        raise Unsupported(
            f"the graph has {counted(len(unknown), 'op type')} that ge-emu does not model, "
            f"though atc may; a plugin can define them:{lines}"
        )


def _in_order(nodes: Sequence[GeNode]) -> list[GeNode]:
    """The nodes, each after those that it reads. An order that is right already is kept."""
    by_name = {node.name: node for node in nodes}
    reads = {
        node.name: [edge.producer for edge in node.inputs if edge and edge.producer in by_name]
        for node in nodes
    }
    places = {name: place for place, name in enumerate(by_name)}
    if all(places[read] < places[name] for name in reads for read in reads[name]):
        return list(nodes)
    try:
        return [by_name[name] for name in graphlib.TopologicalSorter(reads).static_order()]
    except graphlib.CycleError as error:
        cycle = listing(error.args[1])
        raise GeError(f"the graph has a cycle: {cycle}", advice="Export it again.") from None


class _GeImporter:
    """Holds the graph so far, and the tensor at each edge."""

    def __init__(self, described: GeGraph) -> None:
        opsets = {"": standard.BASE_OPSET, graphs.DOMAIN: 1}
        inputs = list(map(_input_value, described.inputs))
        self.graph = ir.Graph(inputs, [], nodes=[], name=described.name, opset_imports=opsets)
        self._tensors = {Edge(value.name or ""): Tensor(value) for value in inputs}
        for name, constant in described.constants.items():
            if isinstance(constant, np.ndarray):
                value = edits.add_constant(self.graph, constant, name)
            else:
                value = edits.shared_constant(self.graph, constant, name)
            self._tensors[Edge(name)] = Tensor(value)

    def _tensor(self, edge: Edge) -> Tensor:
        if edge not in self._tensors:
            raise GeError(f"it reads {edge.producer}:{edge.port}, which nothing here makes")
        return self._tensors[edge]

    def add_node(self, node: GeNode) -> None:
        """Write one node, with any others that it needs. The one that does its work has its name."""
        writer = Writer(self.graph, node.name, node.origin or [node.name])
        try:
            results = self._write(node, writer)
        except GeError as error:
            raise _said_of(node, error) from error.__cause__
        for helper in writer.written[:-1]:
            helper.name = f"{node.name}_{helper.op_type}"
        for port, result in enumerate(results):
            if result.source.producer() in writer.written:
                result.source.name = f"{node.name}:{port}"
            self._tensors[Edge(node.name, port)] = result

    def _write(self, node: GeNode, writer: Writer) -> list[Tensor]:
        op = REGISTRY[node.type]
        inputs = [edge and self._tensor(edge) for edge in node.inputs]
        ports = op.signature.spread(inputs, node.input_names)
        attrs = dict(node.attrs)
        _follow_formats(op, node.input_formats, ports, attrs, writer)
        arguments = [
            [member for member in given if member] if isinstance(given, list) else given
            for given in ports.values()
        ]
        return writer.add_all(op, *arguments, **attrs)

    def add_output(self, name: str, edge: Edge) -> None:
        try:
            value = self._tensor(edge).source
        except GeError as error:
            raise error.at(f"output {name!r}") from None
        if not can_become_output(value, self.graph):
            value = Writer(self.graph, f"{name}.output").add("Identity", value).source
        value.name = name
        self.graph.outputs.append(value)


def _input_value(stated: GeInput) -> ir.Value:
    value = ir.val(stated.name, onnx_type(stated.dtype))
    if stated.shape is not None:
        sizes = enumerate(stated.shape)
        value.shape = ir.Shape([f"{stated.name}[{axis}]" if n < 0 else n for axis, n in sizes])
    return value


def _said_of(node: GeNode, error: GeError) -> GeError:
    """The error, said of the node as the file has it and not of what it became."""
    bare = type(error)(error.reason, code=error.code, advice=error.advice)
    return bare.at(f"node {node.name!r} ({node.type})", node=node.name)


def _follow_formats(
    op: type[Op],
    formats: Sequence[str],
    ports: dict[str, Any],
    attrs: dict[str, Any],
    writer: Writer,
) -> None:
    """Set `data_format` from the inputs' own formats, and bring a filter into the matching one."""
    if "data_format" not in op.declared:
        return
    choices = op.declared["data_format"].choices
    stated = dict(zip(ports, formats))
    known = [name for port, name in stated.items() if name in choices and port != "filter"]
    if known:
        attrs["data_format"] = known[0]
    data_format = attrs.get("data_format", op.declared["data_format"].default)
    if issubclass(op, Convolution) and data_format in choices and ports["filter"]:
        stored = stated.get("filter", "")
        wanted = data_format if data_format[1] == "C" else f"{data_format[1:-1]}CN"
        if stored != wanted and sorted(stored) == sorted(wanted):
            order = tuple(stored.index(axis) for axis in wanted)
            ports["filter"] = writer.add("Transpose", ports["filter"], order)
