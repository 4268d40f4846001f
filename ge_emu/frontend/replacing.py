"""Replaces a node by the GE nodes that an importer, or the op itself, writes for it."""

import contextlib

import onnx_ir as ir

from ge_emu.base.errors import GeError
from ge_emu.dialect.form import Form
from ge_emu.dialect.node import OpNode
from ge_emu.dialect.op import REGISTRY, Role
from ge_emu.dialect.source import Importer, SourceNode
from ge_emu.graph import edits, graphs
from ge_emu.graph.tensor import Unknown


def rewrite_form(node: ir.Node) -> None:
    """Replace a GE node by the ops that it is a form of, if it is one and enough is known."""
    op_node = OpNode(node)
    form = op_node.op
    if isinstance(form, Form):
        with contextlib.suppress(Unknown):
            replace_node(
                SourceNode(node, None),
                lambda n: form.rewrite(n.writer, *op_node.inputs),
                keeps_last=not any(map(graphs.is_used, node.outputs)),
            )


def replace_node(n: SourceNode, importer: Importer, keeps_last: bool = True) -> None:
    """Replace a source node by what its importer writes. If that raises, nothing has changed.

    New nodes that nothing reads are dropped, but with `keeps_last` not the last of them.
    """
    node = n.node
    writer = n.writer
    try:
        results = importer(n)
    except (Unknown, GeError) as error:
        edits.remove(*writer.written)
        if isinstance(error, GeError) and error.node is None:
            raise graphs.error_at(node, error) from error
        raise
    for value, result in zip(node.outputs, results if isinstance(results, list) else [results]):
        if value.name:
            writer.replace(value, result)
    edits.remove(node)
    for written in reversed(writer.written):
        is_kept = keeps_last and written is writer.written[-1]
        if not (is_kept or any(map(graphs.is_used, written.outputs))):
            edits.remove(written)
    helpers = [written for written in writer.written if written.graph is not None]
    main = max(reversed(helpers), key=_importance, default=None)
    for helper in helpers:
        helper.name = node.name if helper is main else f"{node.name}_{helper.op_type}"


def _importance(node: ir.Node) -> int:
    """A rank among the nodes that one source node becomes. The highest keeps its name."""
    op = REGISTRY[node.op_type]
    return (op.role is not Role.VIEW) + (op.needs_blocks or op.is_matrix_product)
