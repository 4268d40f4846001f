"""BatchNorm(Conv(x, w, b)) = Conv(x, w k, (b - mean) k + offset), k = scale / sqrt(var + eps)."""

from typing import ClassVar

import numpy as np

from ge_emu.op_defs.normalization import BNInfer
from ge_emu.passes.base import Rewrite
from ge_emu.passes.conv_add import bias_of, rewrite_conv
from ge_emu.passes.matching import is_private, producer
from ge_emu.schema.bound import Bound
from ge_emu.schema.dtypes import carrier, store


class ConvBatchnormFusionPass(Rewrite):
    anchors = ("BatchNorm",)
    convolutions: ClassVar[tuple[str, ...]] = ("Conv2D", "Conv3D")
    filter_axis = 0

    def rewrite(self, node: Bound) -> bool:
        x, *statistics = node.inputs
        conv = producer(x, node, *self.convolutions)
        if conv is None:
            return False
        assert isinstance(node.op, BNInfer)
        filter, bias = conv.inputs[-2:]
        chip = self.context.chip
        self.require(self.name not in chip.skipped_passes, f"{chip.name} does not have this pass")
        self.require(is_private(conv), "the convolution's output is used elsewhere too")
        weights = [filter, *statistics, bias or filter]
        self.require(all(w.is_constant for w in weights), "a weight is not a constant")
        last = node.op.channels_last or conv.op.attrs["data_format"].endswith("C")
        self.require(not last, "the channels come last")
        self.require(self.filter_axis == 0 or conv.op.attrs["groups"] == 1, "it has groups")

        mean, factor, offset = node.op.terms(2, *(statistic.value for statistic in statistics))
        along_filters = factor.reshape(-1, *[1] * (filter.rank - self.filter_axis - 1))
        with np.errstate(all="ignore"):
            scaled = filter.value * along_filters.astype(carrier(filter.dtype))
            rewrite_conv(
                conv, node, store(scaled, filter.dtype), (bias_of(conv) - mean) * factor + offset
            )
        return True


class Conv2DTransposeBatchnormFusionPass(ConvBatchnormFusionPass):
    convolutions = ("Conv2DTranspose",)
    filter_axis = 1
