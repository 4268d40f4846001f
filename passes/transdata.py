"""Remove the TransData that formats.py inserted and that nothing needs."""

import onnx_ir as ir

from ge_emu.passes.base import Pass
from ge_emu.schema import graphs


def _packs(node: ir.Node | None) -> bool | None:
    """None for any node but an inserted TransData."""
    if node is None or not graphs.is_inserted(node, "TransData"):
        return None
    return node.attributes["dst_format"].as_string() == "NC1HWC0"


class TransOpSymmetryEliminationPass(Pass):
    """Out of NC1HWC0 and straight back in is nothing."""

    group = ""

    def run(self, graph: ir.Graph) -> int:
        cancelled = 0
        for node in [node for node in graph if _packs(node)]:
            before = graphs.present_inputs(node)[0].producer()
            if before is not None and _packs(before) is False:
                node.outputs[0].replace_all_uses_with(graphs.present_inputs(before)[0])
                graphs.remove(node)
                if not graphs.is_used(before.outputs[0]):
                    graphs.remove(before)
                cancelled += 1
        return cancelled


class SameTransdataBreadthFusionPass(Pass):
    """Readers that convert the same tensor share one conversion."""

    group = ""

    def run(self, graph: ir.Graph) -> int:
        first: dict[ir.Value | None, ir.Node] = {}
        shared = 0
        for node in [node for node in graph if _packs(node)]:
            if (kept := first.setdefault(node.inputs[0], node)) is not node:
                node.outputs[0].replace_all_uses_with(kept.outputs[0])
                graphs.remove(node)
                shared += 1
        return shared
