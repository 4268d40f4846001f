"""What a pass is, and what it works with."""

import contextlib
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar

import onnx_ir as ir

from ge_emu.passes.precision import Precision
from ge_emu.schema import graphs
from ge_emu.schema.bound import Bound
from ge_emu.schema.chips import Chip
from ge_emu.schema.findings import Finding, NearMiss
from ge_emu.schema.tensor import Unknown

# As in ATC's switch file, these names switch several passes at once.
GRAPH_FUSION, UB_FUSION, ALL_FUSION = "GraphFusion", "UBFusion", "ALL"

USER_PASSES: dict[str, type["Pass"]] = {}


@dataclass
class Context:
    chip: Chip
    precision: Precision
    switches: Mapping[str, bool]
    fusions: Counter[str] = field(default_factory=Counter)
    findings: list[Finding] = field(default_factory=list)
    near_misses: list[NearMiss] = field(default_factory=list)
    opsets: Mapping[str, int] = field(default_factory=dict)
    small_channel: bool = False
    reuse_memory: bool = True
    dump: Callable[[str, ir.Graph], None] = lambda stage, graph: None

    def is_on(self, step: type["Pass"]) -> bool:
        names = (step.name, step.group, ALL_FUSION) if step.group else (step.name,)
        return next((self.switches[name] for name in names if name in self.switches), True)

    def report(
        self, node: ir.Node, severity: str, kind: str, message: str, source: str = ""
    ) -> None:
        self.findings.append(Finding(graphs.source_name(node), severity, message, kind, source))


class Pass:
    """Subclassing is all it takes: a user's pass runs after the built-in graph fusions.

    `name`, the class's unless stated, is its key in `fusions` and in `fusion_switch`.
    """

    name: ClassVar[str]
    group: ClassVar[str] = GRAPH_FUSION
    locked: ClassVar[bool] = False  # ATC's switch file cannot turn it off

    def __init_subclass__(cls, abstract: bool = False) -> None:
        cls.name = vars(cls).get("name", cls.__name__)
        if not abstract and not cls.__module__.startswith("ge_emu."):
            USER_PASSES[cls.name] = cls

    def __init__(self, context: Context) -> None:
        self.context = context

    def run(self, graph: ir.Graph) -> int:
        """Change one graph, the model's or a body's, and return how many times the pass applied."""
        raise NotImplementedError


class Declined(Exception):
    """Raised by `Rewrite.require`."""


class Rewrite(Pass, abstract=True):
    """A pass that tries a rewrite at each node whose type is among `anchors`."""

    anchors: ClassVar[tuple[str, ...]]

    def rewrite(self, node: Bound) -> bool:
        """False if the pattern is not there. Call `require` before changing anything."""
        raise NotImplementedError

    def require(self, condition: object, reason: str) -> None:
        """Give up unless the condition holds; the report shows the reason."""
        if not condition:
            raise Declined(reason)

    def run(self, graph: ir.Graph) -> int:
        applied = 0
        for node in list(graph):
            if node.graph is graph and graphs.is_ge(node, *self.anchors):
                try:
                    with contextlib.suppress(Unknown):
                        applied += bool(self.rewrite(Bound(node)))
                except Declined as reason:
                    name = graphs.source_name(node)
                    self.context.near_misses.append(NearMiss(self.name, name, str(reason)))
        return applied
