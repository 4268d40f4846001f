"""Small questions that fusion patterns are made of."""

import math

from ge_emu.schema import graphs
from ge_emu.schema.bound import Bound
from ge_emu.schema.tensor import Tensor


def producer(tensor: Tensor, reader: Bound, *op_types: str) -> Bound | None:
    """The node of one of these types that makes `tensor`, in the same graph as its `reader`."""
    node = tensor.source.producer()
    if node is None or not graphs.is_ge(node, *op_types) or node.graph is not reader.node.graph:
        return None
    return Bound(node)


def consumer(node: Bound, *op_types: str) -> Bound | None:
    """The first node of one of these types that reads the node's output."""
    readers = (n for n in node.node.outputs[0].consumers() if n.graph is node.node.graph)
    return next((Bound(n) for n in readers if graphs.is_ge(n, *op_types)), None)


def partner(binary: Bound, known: Bound | Tensor) -> Tensor:
    """The operand of a two-input node that is not `known`, or that node's output."""
    value = (known.outputs[0] if isinstance(known, Bound) else known).source
    first, second = binary.inputs
    return second if first.source is value else first


def is_private(*nodes: Bound) -> bool:
    """Whether each node's output has one reader, and is no output of the graph."""
    return all(graphs.sole_consumer(node.node.outputs[0]) for node in nodes)


def is_number(tensor: Tensor, number: float, beside: Tensor, tolerance: float = 0.0) -> bool:
    """Whether it is this constant, and broadcasting it leaves the shape of `beside` alone."""
    return is_scalar(tensor, beside) and math.isclose(
        tensor.value.item(), number, abs_tol=tolerance
    )


def is_scalar(tensor: Tensor, beside: Tensor) -> bool:
    return tensor.is_scalar_constant and (tensor.rank == 0 or tensor.rank <= beside.rank)
