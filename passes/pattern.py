"""Patterns that read like their formula, and the one matcher for GE nodes and ONNX nodes."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from ge_emu.base.errors import GeError, unknown_name
from ge_emu.dialect.node import OpNode
from ge_emu.dialect.op import find_op
from ge_emu.graph import standard
from ge_emu.graph.graphs import DOMAIN
from ge_emu.graph.tensor import Tensor

_COMMUTATIVE = {"Add", "Mul", "Maximum", "Minimum", "Max", "Min", "Equal", "And", "Or"}


@dataclass(eq=False)
class Pattern:
    """A node. An operand is a Pattern, or a name for any tensor. Ports left out match anything."""

    domain: str
    op_types: tuple[str, ...]
    operands: dict[int | str, "Pattern | str"]  # by position, or by port
    number: int  # patterns are written in the order in which their nodes would run
    name: str = ""

    def named(self, name: str) -> "Pattern":
        """Have the node itself passed to a fusion's methods."""
        self.name = name
        return self

    def names(self) -> Iterator[str]:
        yield from filter(None, [self.name])
        for operand in self.operands.values():
            yield from [operand] if isinstance(operand, str) else operand.names()


class Ops:
    """`op.Add(a, b)`, `op.Conv2D(filter=w)`, `op["Pow", "Mul"](x)`; `op.onnx.Gemm(A=a)`."""

    _numbers = itertools.count()

    def __init__(self, domain: str = DOMAIN) -> None:
        self._domain = domain

    @property
    def onnx(self) -> "Ops":
        return Ops("")

    def __getitem__(self, op_types: Sequence[str]) -> Callable[..., Pattern]:
        types = (op_types,) if isinstance(op_types, str) else tuple(op_types)
        for op_type in types if self._domain == DOMAIN else ():
            find_op(op_type)  # a misspelt name would just never match

        def node(*placed: Any, **ported: Any) -> Pattern:
            operands: dict[Any, Any] = dict(enumerate(placed)) | ported
            if not all(isinstance(operand, Pattern | str) for operand in operands.values()):
                raise GeError(
                    "a pattern holds no constant or attribute: test those in `conditions`"
                )
            return Pattern(self._domain, types, operands, next(self._numbers))

        return node

    def __getattr__(self, op_type: str) -> Callable[..., Pattern]:
        return self[op_type]


@dataclass(frozen=True)
class Match:
    nodes: dict[Pattern, ir.Node] = field(default_factory=dict)
    values: dict[str, ir.Value | None] = field(default_factory=dict)  # None for an absent input
    edges: frozenset[tuple[ir.Node, int]] = frozenset()  # where a member reads a member

    @property
    def members(self) -> list[ir.Node]:
        return list(
            dict.fromkeys(self.nodes[p] for p in sorted(self.nodes, key=lambda p: p.number))
        )

    @property
    def is_private(self) -> bool:
        """Whether the last member's first output is all that the rest of the graph can see."""
        made = [value for node in self.members for value in node.outputs]
        made.remove(self.members[-1].outputs[0])
        return not any(v.is_graph_output() or not self.edges.issuperset(v.uses()) for v in made)

    def node(self, name: str) -> ir.Node:
        """The one with this name, or else the last."""
        return next((n for p, n in self.nodes.items() if name and p.name == name), self.members[-1])

    def __getitem__(self, name: str) -> Tensor | OpNode | ir.Node | None:
        """None for a name that this form of the pattern does not have."""
        for pattern, node in self.nodes.items():
            if pattern.name == name:
                return OpNode(node) if node.domain == DOMAIN else node
        value = self.values.get(name)
        return None if value is None else Tensor(value)


def _position(node: ir.Node, port: int | str, opsets: Mapping[str, int]) -> int:
    if isinstance(port, int):
        return port
    is_ge = node.domain == DOMAIN
    ports = OpNode(node).input_ports if is_ge else standard.any_schema(node, opsets).inputs
    if port not in (names := [formal.name for formal in ports]):
        raise unknown_name(f"port of {node.op_type}:", port, names)
    return names.index(port)


def matches(pattern: Pattern, root: ir.Node, opsets: Mapping[str, int]) -> Iterator[Match]:
    """Each way in which the pattern ends at `root`, with both orders of an Add, a Mul and such."""

    def at_node(pattern: Pattern, node: ir.Node, match: Match) -> Iterator[Match]:
        if pattern in match.nodes:
            yield from [match] * (match.nodes[pattern] is node)
        elif node.op_type in pattern.op_types and node.domain == pattern.domain:
            match = Match(match.nodes | {pattern: node}, match.values, match.edges)
            operands = [(_position(node, port, opsets), x) for port, x in pattern.operands.items()]
            yield from at_inputs(node, operands, match)
            if node.op_type in _COMMUTATIVE and len(node.inputs) == 2:
                yield from at_inputs(node, [(1 - index, x) for index, x in operands], match)

    def at_inputs(node: ir.Node, operands: list[tuple[int, Any]], match: Match) -> Iterator[Match]:
        if not operands:
            yield match
            return
        (index, operand), *rest = operands
        value = node.inputs[index] if index < len(node.inputs) else None
        if isinstance(operand, str):
            if match.values.get(operand, value) is value:
                bound = Match(match.nodes, match.values | {operand: value}, match.edges)
                yield from at_inputs(node, rest, bound)
        elif value and (maker := value.producer()) and maker.graph is root.graph:
            linked = Match(match.nodes, match.values, match.edges | {(node, index)})
            for deeper in at_node(operand, maker, linked) if value.index() == 0 else ():
                yield from at_inputs(node, rest, deeper)

    return at_node(pattern, root, Match())


def is_scalar(tensor: Tensor, beside: Tensor) -> bool:
    """Whether it is one constant number, and broadcasting it leaves the shape of `beside` alone."""
    return tensor.is_scalar_constant and (tensor.rank == 0 or tensor.rank <= beside.rank)


def is_number(tensor: Tensor, number: float, beside: Tensor, tolerance: float = 0.0) -> bool:
    return is_scalar(tensor, beside) and math.isclose(
        tensor.value.item(), number, abs_tol=tolerance
    )
