"""Conv(x, w, b) + c = Conv(x, w, b + c), where c has one value for each channel."""

from typing import Any

import numpy as np

from ge_emu.passes.base import Rewrite
from ge_emu.passes.matching import consumer, is_private, partner
from ge_emu.schema import dims, graphs
from ge_emu.schema.bound import Bound
from ge_emu.schema.dtypes import store
from ge_emu.schema.writer import Writer


def rewrite_conv(conv: Bound, follower: Bound, filter: Any, bias: np.ndarray) -> None:
    """Replace a convolution and the node after it by the convolution with new weights."""
    *data, old_filter, _ = conv.inputs
    writer = Writer.replacing(conv.node, follower.node)
    attrs = graphs.attribute_values(conv.node)
    y = writer.add(type(conv.op), *data, filter, store(bias, old_filter.dtype), **attrs)
    writer.finish([conv.node, follower.node], y)


def bias_of(conv: Bound) -> np.ndarray:
    bias = conv.inputs[-1]
    return bias.value.astype(np.float64) if bias else np.zeros(conv.outputs[0].shape[1])


class TBEConvAddFusion(Rewrite):
    anchors = ("Conv2D", "Conv3D", "Conv2DTranspose", "Conv3DTranspose")

    def rewrite(self, node: Bound) -> bool:
        add, (filter, bias), y = consumer(node, "Add"), node.inputs[-2:], node.outputs[0]
        if add is None or not (addend := partner(add, node)).is_constant:
            return False
        shape = dims.aligned(addend.shape, y.rank)
        self.require(not node.op.attrs["data_format"].endswith("C"), "the channels come last")
        self.require(is_private(node), "the convolution's output is used elsewhere too")
        self.require(bias is None or bias.is_constant, "the bias is not a constant")
        self.require(
            len(shape) == y.rank and addend.size == shape[1] and shape[1] in (1, y.shape[1]),
            "the constant does not have one value for each channel",
        )
        self.require(dims.is_static(y.shape[1]), "the number of channels is not fixed")
        rewrite_conv(node, add, filter, bias_of(node) + addend.value.ravel())
        return True
