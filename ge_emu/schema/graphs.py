"""Graph bookkeeping: where a node came from, and edits that keep the graph consistent."""

import contextlib
import gc
import json
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from ge_emu.errors import GeError, unknown_name
from ge_emu.schema.op import DOMAIN, REGISTRY

# Keys in `metadata_props`, which are saved with the model.
ORIGIN = "ge_emu.origin"  # on a node: the source nodes it stands for, as a JSON list
SOURCE_TENSOR = "ge_emu.tensor"  # on a value: the source model's name for it
ENGINE = "ge_emu.engine"  # on a node that does not run on the AI Core
KERNEL = "ge_emu.kernel"  # equal on the nodes that the chip runs as one kernel
OVERFLOW = "ge_emu.overflow"  # on a standard node, which cannot take it as an attribute
CONSTANT_INPUTS = "ge_emu.constant_inputs"  # on a graph: inputs of the file that had initializers
WANTS_BLOCKS = "ge_emu.wants_blocks"  # on a node that is to run in NC1HWC0 if it can

# Keys in `meta`, which last for one compile.
STATED_NAME = "ge_emu.stated_name"  # on a source node that was given a name: the file's, if any
OUT_OF_RANGE = "ge_emu.out_of_range"  # on a narrowed constant that overflowed or vanished

AI_CORE, AI_CPU = "AI_CORE", "AI_CPU"


@contextlib.contextmanager
def collecting_first(graph: ir.Graph) -> Iterator[None]:
    """For work on a large graph, Python's cycle collector runs once, ahead of it.

    Graphs are cycles, so nothing else frees the weights of a model that was dropped. During the
    work, it would walk the growing graph again and again.
    """
    weights = (value.const_value for value in graph.initializers.values())
    is_large = len(graph) > 1000 or sum(w.size for w in weights if w is not None) > 2**20
    if not (is_large and gc.isenabled()):
        yield
        return
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def is_ge(node: ir.Node | None, *op_types: str) -> bool:
    if node is None or node.domain != DOMAIN:
        return False
    return not op_types or node.op_type in op_types


def is_stateful(node: ir.Node) -> bool:
    return is_ge(node) and node.op_type in REGISTRY and REGISTRY[node.op_type].stateful


def is_control_flow(node: ir.Node) -> bool:
    return node.domain == "" and node.op_type in ("If", "Loop", "Scan")


def origin(*nodes: ir.Node) -> list[str]:
    names = (name for node in nodes for name in json.loads(node.metadata_props.get(ORIGIN, "[]")))
    return list(dict.fromkeys(names))


def source_name(node: ir.Node) -> str:
    """The one source node to name when speaking of this node."""
    names = origin(node)
    return names[0] if names and node.name not in names else node.name or ""


def set_origin(node: ir.Node, names: Iterable[str]) -> None:
    node.metadata_props[ORIGIN] = json.dumps(list(names))


def is_inserted(node: ir.Node | None, op_type: str) -> bool:
    """Whether it is a Cast or a TransData that a pass added, and that stands for no source node."""
    return node is not None and is_ge(node, op_type) and ORIGIN not in node.metadata_props


def label(node: ir.Node) -> str:
    return f"node {node.name!r} ({node.op_type})"


def unknown_input(graph: ir.Graph, what: str, name: str) -> GeError:
    if name in json.loads(graph.metadata_props.get(CONSTANT_INPUTS, "[]")):
        return GeError(
            f"the input {name!r} has an initializer, so atc makes it a constant: "
            "to feed it, remove that initializer from the model"
        )
    return unknown_name(what, name, (value.name or "" for value in graph.inputs))


def attribute_values(node: ir.Node) -> dict[str, Any]:
    return {name: attr.value for name, attr in node.attributes.items()}


def graph_of(node: ir.Node) -> ir.Graph:
    assert isinstance(node.graph, ir.Graph)
    return node.graph


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]


def all_graphs(graph: ir.Graph) -> Iterator[ir.Graph]:
    """The graph, then the bodies of its If, Loop and Scan nodes."""
    yield graph
    for node in graph:
        if is_control_flow(node):
            for body in subgraphs(node):
                yield from all_graphs(body)


def all_nodes(graph: ir.Graph) -> list[ir.Node]:
    return [node for scope in all_graphs(graph) for node in scope]


def present_inputs(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def values_read(node: ir.Node) -> list[ir.Value]:
    """The node's inputs, and what its bodies read from outside themselves."""
    found = present_inputs(node)
    for body in subgraphs(node):
        found += [v for inner in body for v in values_read(inner) if v.graph is not body]
    return found


def downstream(graph: ir.Graph, nodes: Collection[ir.Node]) -> set[ir.Value]:
    """What the nodes give, and all that depends on it."""
    found: set[ir.Value] = set()
    for node in graph:
        if node in nodes or not found.isdisjoint(values_read(node)):
            found.update(node.outputs)
    return found


def is_blamed(node: ir.Node, message: str) -> bool:
    """Whether an error's message is about the node, or about one in its bodies."""
    members = [node, *(inner for body in subgraphs(node) for inner in body.all_nodes())]
    return any(
        message.startswith(f"node {name!r} ") for m in members for name in (m.name, source_name(m))
    )


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def sole_consumer(value: ir.Value) -> ir.Node | None:
    """The one node that reads the value, if nothing else can see it."""
    consumers = value.consumers()
    if len(consumers) != 1 or value.is_graph_output() or consumers[0].graph is not value.graph:
        return None
    return consumers[0]


def constant_value(array: np.ndarray, name: str) -> ir.Value:
    tensor: ir.TensorProtocol
    if array.dtype.kind in "OS":
        tensor = ir.StringTensor(array.astype(object), shape=ir.Shape(array.shape), name=name)
    else:
        tensor = ir.Tensor(np.asarray(array, order="C"), name=name)
    return ir.Value(
        name=name, const_value=tensor, type=ir.TensorType(tensor.dtype), shape=ir.Shape(array.shape)
    )


def add_constant(graph: ir.Graph, array: np.ndarray, name: str) -> ir.Value:
    return _register(graph, constant_value(array, name))


def shared_constant(graph: ir.Graph, tensor: ir.TensorProtocol, name: str) -> ir.Value:
    """A constant that holds this very tensor, and so all that was derived from it."""
    if name in graph.initializers and graph.initializers[name].const_value is tensor:
        return graph.initializers[name]
    type_, shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
    return _register(graph, ir.Value(name=name, const_value=tensor, type=type_, shape=shape))


def _register(graph: ir.Graph, value: ir.Value) -> ir.Value:
    if value.name in graph.initializers:
        value.name = f"{value.name}_{len(graph.initializers)}"
    while value.name in graph.initializers:
        value.name = f"{value.name}_"
    graph.register_initializer(value)
    return value


def remove(*nodes: ir.Node) -> None:
    for node in nodes:
        for inner in [node, *(n for body in subgraphs(node) for n in body.all_nodes())]:
            for index in range(len(inner.inputs)):
                inner.replace_input_with(index, None)
        graph_of(node).remove(node)


def release(*values: ir.Value) -> None:
    """Drop those that are constants with no reader left, so their memory goes at once."""
    for value in values:
        if value.is_initializer() and value.graph is not None and not is_used(value):
            del value.graph.initializers[value.name or ""]


def hand_over(old: ir.Value, new: ir.Value) -> None:
    """`new` is made from `old`, and now takes its place for every other reader."""
    for reader, index in old.uses():
        if reader is not new.producer():
            reader.replace_input_with(index, new)
    hand_over_output(old, new)


def hand_over_output(old: ir.Value, new: ir.Value) -> None:
    if old.is_graph_output() and old.graph is not None:
        old.graph.outputs[:] = [new if value is old else value for value in old.graph.outputs]
        old.name, new.name = new.name, old.name


def remove_dead_nodes(graph: ir.Graph) -> int:
    removed = 0
    for node in reversed(graph):
        if not any(map(is_used, node.outputs)):
            remove(node)
            removed += 1
        elif is_control_flow(node):
            removed += sum(map(remove_dead_nodes, subgraphs(node)))
    return removed


def remove_unused_constants(graph: ir.Graph) -> None:
    for scope in all_graphs(graph):
        for name in [name for name, value in scope.initializers.items() if not is_used(value)]:
            del scope.initializers[name]


def make_names_unique(graph: ir.Graph) -> None:
    """Across all scopes. The model's inputs and outputs, then source nodes, keep their names."""
    scopes = [graph, *graph.subgraphs()]
    nodes = [node for scope in scopes for node in scope]
    values = [*graph.inputs, *graph.outputs]
    values += [v for scope in scopes for v in (*scope.inputs, *scope.initializers.values())]
    values += [v for node in nodes for v in node.outputs if v.name or is_used(v)]
    rename_duplicates(dict.fromkeys(values))
    rename_duplicates(sorted(nodes, key=lambda node: node.name not in origin(node)))


def rename_duplicates(items: Iterable[ir.Node] | Iterable[ir.Value]) -> None:
    everything: list[Any] = list(items)
    taken = {item.name for item in everything}
    repeats: dict[str, int] = {}
    for item in everything:
        stem = item.name
        if stem not in repeats:
            repeats[stem] = 0
            continue
        while (name := f"{stem}_{repeats[stem]}") in taken:
            repeats[stem] += 1
        taken.add(name)
        item.name = name
