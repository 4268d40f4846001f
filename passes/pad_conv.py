"""Conv(Pad(x, zeros)) = Conv(x), with the pads added to the convolution's own."""

import numpy as np

from ge_emu.op_defs.movement import PadV3
from ge_emu.passes.base import Rewrite
from ge_emu.passes.matching import is_private, producer
from ge_emu.schema import graphs
from ge_emu.schema.bound import Bound
from ge_emu.schema.writer import Writer


class PadConv2dFusionPass(Rewrite):
    anchors = ("Conv2D",)

    def rewrite(self, node: Bound) -> bool:
        padded, filter, bias = node.inputs
        pad = producer(padded, node, "PadV3")
        if pad is None:
            return False
        assert isinstance(pad.op, PadV3)
        x, paddings, value = pad.inputs
        attrs = node.op.attrs
        self.require(
            is_private(pad) and len(padded.source.uses()) == 1,
            "the padded tensor is used elsewhere too",
        )
        self.require(paddings.is_constant, "the pads are not constants")
        is_zero = value is None or (value.is_constant and not value.value.any())
        self.require(pad.op.mode == "constant" and is_zero, "the padding is not zeros")
        self.require(attrs["data_format"] == "NCHW", "the channels come last")
        self.require(attrs["auto_pad"] == "NOTSET", "the convolution pads by auto_pad")
        amounts: np.ndarray = np.ravel(pad.op.pairs(paddings.ints))
        self.require(not amounts[:4].any(), "it pads the batch or the channels")
        self.require(amounts.min() >= 0, "a pad is negative")
        pads = amounts[4:] + attrs["pads"]
        self.require(pads.max() <= 255, "the pads add up to more than 255")
        self.require(
            pads[:2].max() < filter.shape[2], "the top or bottom pad reaches the kernel's height"
        )

        writer = Writer.replacing(pad.node, node.node)
        writer.name = node.node.name or ""
        stated = graphs.attribute_values(node.node) | {"pads": pads}
        writer.finish([pad.node, node.node], writer.add("Conv2D", x, filter, bias, **stated))
        return True
