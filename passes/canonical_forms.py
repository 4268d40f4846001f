"""Ops that have no kernel of their own name become the ones that do."""

from ge_emu.passes.base import Rewrite
from ge_emu.schema.bound import Bound
from ge_emu.schema.writer import Writer


class Globalavgpoolpass(Rewrite):
    """GlobalAveragePool(x) = ReduceMean(x, the spatial axes)"""

    anchors, locked = ("GlobalAveragePool",), True

    def rewrite(self, node: Bound) -> bool:
        (x,) = node.inputs
        axes, writer = tuple(range(2, x.rank)), Writer.replacing(node.node)
        writer.finish([node.node], writer.add("ReduceMean", x, axes, keep_dims=True))
        return True


class BatchNormBnInferFusionPass(Rewrite):
    """A BatchNorm that no convolution took in becomes BNInfer."""

    anchors, locked = ("BatchNorm",), True

    def rewrite(self, node: Bound) -> bool:
        if node.op.attrs["data_format"] != "NCHW":
            return False
        writer = Writer.replacing(node.node)
        y = writer.add("BNInfer", *node.inputs, epsilon=node.op.attrs["epsilon"])
        writer.finish([node.node], y)
        return True
