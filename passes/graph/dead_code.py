"""Remove nodes that no output depends on."""

import onnx_ir as ir

from ge_emu.graph import edits
from ge_emu.passes.base import Pass


class PrunePass(Pass):
    """Removes the nodes that no output depends on."""

    group = ""

    def run(self, graph: ir.Graph) -> int:
        return edits.remove_dead_nodes(graph)
