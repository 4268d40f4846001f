"""d / Sqrt(ReduceMean(d^2) + eps) [gamma + beta] = LayerNorm(x), where d = x - ReduceMean(x)."""

from typing import Any

import numpy as np

from ge_emu.op_defs.reduce import Reduction
from ge_emu.passes.base import Rewrite
from ge_emu.passes.matching import consumer, is_number, is_private, is_scalar, partner, producer
from ge_emu.schema import dims
from ge_emu.schema.bound import Bound
from ge_emu.schema.writer import Writer


def _axes(mean: Bound) -> tuple[int, ...]:
    assert isinstance(mean.op, Reduction)
    return mean.op.reduced_axes(*mean.inputs)


class LayerNormONNXFusionPass(Rewrite):
    anchors = ("Sqrt",)

    def rewrite(self, node: Bound) -> bool:
        add, divide = producer(node.inputs[0], node, "Add"), consumer(node, "RealDiv")
        if add is None or divide is None:
            return False
        variance = next(filter(None, (producer(t, node, "ReduceMean") for t in add.inputs)), None)
        square = variance and producer(variance.inputs[0], node, "Pow", "Mul")
        if variance is None or square is None:
            return False
        subtract = producer(square.inputs[0], node, "Sub")
        mean = subtract and producer(subtract.inputs[1], node, "ReduceMean")
        if subtract is None or mean is None:
            self.require(False, "no mean is subtracted, as in an RMS norm")
            return False
        x, centred, epsilon = subtract.inputs[0], subtract.outputs[0].source, partner(add, variance)
        if mean.inputs[0].source is not x.source or divide.inputs[0].source is not centred:
            return False

        is_square = square.signature.name == "Pow" and is_number(square.inputs[1], 2, x)
        self.require(is_square, "the square is not a Pow with exponent 2")
        self.require(
            mean.op.attrs["keep_dims"] and variance.op.attrs["keep_dims"], "a mean drops its axes"
        )
        axes = _axes(mean)
        trailing = axes and axes == _axes(variance) == tuple(range(axes[0], x.rank))
        self.require(trailing, "the means are not over the same trailing axes")
        self.require(
            is_scalar(epsilon, x) and epsilon.value.item() <= 0.1,
            "epsilon is not a constant up to 0.1",
        )
        self.require(
            is_private(mean, square, variance, add, node)
            and len(centred.uses()) == 2
            and not centred.is_graph_output(),
            "an inner tensor is used elsewhere too",
        )
        shape = x.shape[axes[0] :]
        affine, weights = self._affine(divide, shape)
        self.require(affine or dims.is_static(*shape), "the normalised axes have no fixed size")

        nodes = [n.node for n in (mean, subtract, square, variance, add, node, divide, *affine)]
        writer = Writer.replacing(*nodes)
        y, *_ = writer.add(
            "LayerNorm",
            x,
            *(weights or (np.ones(shape, x.dtype), np.zeros(shape, x.dtype))),
            begin_norm_axis=axes[0],
            begin_params_axis=axes[0],
            epsilon=epsilon.value.item(),
        )
        writer.finish(nodes, y)
        return True

    @staticmethod
    def _affine(divide: Bound, shape: dims.Shape) -> tuple[list[Bound], list[Any]]:
        """The Mul and the Add that follow, with gamma and beta: both or neither."""
        scale = consumer(divide, "Mul")
        shift = scale and consumer(scale, "Add")
        if scale is None or shift is None or not is_private(divide, scale):
            return [], []
        weights = [partner(scale, divide), partner(shift, scale)]
        fit = all(weight.is_constant and weight.shape == shape for weight in weights)
        return ([scale, shift], weights) if fit else ([], [])
