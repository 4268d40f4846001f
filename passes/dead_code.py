"""Remove nodes that no output depends on."""

import onnx_ir as ir

from ge_emu.passes.base import Pass
from ge_emu.schema import graphs


class PrunePass(Pass):
    group = ""

    def run(self, graph: ir.Graph) -> int:
        return graphs.remove_dead_nodes(graph)
