"""Finds the source model's tensors in a graph, by the tags that they got at import."""

from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from ge_emu.graph import edits, graphs


def tag_of(value: ir.Value) -> str:
    """The name that a value has in the source model, or "" if it has none there."""
    return value.metadata_props.get(graphs.SOURCE_TENSOR, "")


def find_tagged(graph: ir.Graph, tensors: Collection[str]) -> dict[str, ir.Value]:
    """The values that stand for these source tensors, leaving out those in subgraphs."""
    values = (value for node in graph for value in node.outputs)
    return {tag_of(value): value for value in values if tag_of(value) in tensors}


def reachable_tagged(graph: ir.Graph) -> dict[str, ir.Value]:
    """Every tagged value that `expose_tagged` can find: in the graph, and in its Ifs."""
    found = {tag_of(value): value for node in graph for value in node.outputs if tag_of(value)}
    for _, branch in graphs.branches(graph):
        found |= reachable_tagged(branch)
    return found


def _copy_in(branch: ir.Graph, value: ir.Value) -> ir.Value:
    """A copy of a branch's output. onnxruntime leaves one empty if a branch gives it twice."""
    copy = ir.Value(name=f"{tag_of(value) or value.name} again", type=value.type, shape=value.shape)
    branch.append(ir.node("Identity", [value], outputs=[copy], name=copy.name))
    return copy


def expose_tagged(
    graph: ir.Graph, tensors: Collection[str], typed: Mapping[str, ir.Value] = {}
) -> dict[str, ir.Value]:
    """The values of the top graph that stand for these source tensors.

    An If gains an output for each one inside it, which is empty when the other branch runs.
    `typed` has the same tensors with their types, if this graph lacks those.
    """
    found = find_tagged(graph, tensors)
    for node, branch in graphs.branches(graph):
        for tag, value in expose_tagged(branch, tensors, typed).items():
            dtype = typed.get(tag, value).dtype
            assert dtype is not None
            value.type = ir.TensorType(dtype)
            for side in graphs.subgraphs(node):
                if side is branch:
                    side.outputs.append(_copy_in(side, value) if value.is_graph_output() else value)
                else:
                    empty = np.zeros(0, dtype.numpy())
                    side.outputs.append(edits.add_constant(side, empty, f"no {tag}"))
            node.resize_outputs(len(node.outputs) + 1)
            output = node.outputs[-1]
            output.name = f"{tag} from {node.name}"
            output.type = value.type
            found[tag] = output
    return found
