"""MatMul(a, b) + c = MatMul(a, b, bias=c), which adds c before the rounding."""

from ge_emu.passes.base import Rewrite
from ge_emu.passes.matching import consumer, is_private, partner
from ge_emu.schema import graphs
from ge_emu.schema.bound import Bound
from ge_emu.schema.writer import Writer


class MatMulBiasAddFusionPass(Rewrite):
    anchors = ("MatMulV2", "BatchMatMulV2")

    def rewrite(self, node: Bound) -> bool:
        a, b, bias = node.inputs
        add = consumer(node, "Add")
        if add is None or bias is not None:
            return False
        addend = partner(add, node)
        fits = addend.rank == 1 and b.rank > 1 and addend.shape == node.outputs[0].shape[-1:]
        if not (fits or addend.is_constant) or addend.source is node.node.outputs[0]:
            return False
        self.require(fits, "the addend is not a vector as long as the output's last axis")
        self.require(is_private(node), "the product is used elsewhere too")
        writer = Writer.replacing(node.node, add.node)
        y = writer.add(type(node.op), a, b, addend, **graphs.attribute_values(node.node))
        writer.finish([node.node, add.node], y)
        return True
