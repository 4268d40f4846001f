"""The chip's kernel fusions. GE calls them UB fusions, after the Unified Buffer."""

import itertools

from ge_emu.dialect.node import OpNode
from ge_emu.dialect.vector import Elementwise
from ge_emu.graph import dims, graphs
from ge_emu.passes.kernels.grouping import KernelFusion

_AFTER_CONV = {
    *("Relu", "ClipByValue", "LeakyRelu", "PRelu", "Add", "Mul", "Minimum"),
    *("Sigmoid", "Tanh", "Softplus", "Mish"),
}


def _is_elementwise(node: OpNode) -> bool:
    return isinstance(node.op, Elementwise) and graphs.ENGINE not in node.node.metadata_props


def _only_reader(members: list[OpNode], node: OpNode) -> bool:
    return graphs.sole_consumer(members[-1].node.outputs[0]) is node.node


class ConvFusion(KernelFusion, abstract=True):
    heads = ("Conv2D",)


class TbeConvSigmoidMulQuantFusionPass(ConvFusion):
    """Conv and SiLU."""

    most_members = 3

    def can_follow(self, members: list[OpNode], node: OpNode) -> bool:
        inner = {member.node.outputs[0] for member in members}
        return (
            node.op_type == ("Sigmoid", "Mul")[len(members) - 1] and set(node.node.inputs) == inner
        )

    def is_whole(self, members: list[OpNode]) -> bool:
        return len(members) == 3


class TbeConvCommonRules0FusionPass(ConvFusion):
    """Conv and up to five element-wise ops, each with one reader."""

    most_members, locked = 6, True

    def can_follow(self, members: list[OpNode], node: OpNode) -> bool:
        return node.op_type in _AFTER_CONV and _is_elementwise(node) and _only_reader(members, node)


class TbeConvDoubleInFusionPass(TbeConvCommonRules0FusionPass):
    """Where two convolutions feed one op, the one with more input channels takes it."""

    locked = False

    def is_head(self, node: OpNode) -> bool:
        reader = graphs.sole_consumer(node.node.outputs[0])
        if reader is None:
            return False
        rivals = [n for n in reader.predecessors() if graphs.is_ge(n, "Conv2D")]
        depths = [OpNode(conv).ports["filter"].shape[1] for conv in (node.node, *rivals)]
        return len(rivals) == 2 and dims.is_static(*depths) and depths[0] == max(depths)


class TbeConvFixPipeFusionPass(ConvFusion):
    """The FixPipe unit casts, activates and changes format as a result leaves the cube."""

    _STAGES = {"Cast": 1, "Relu": 2, "LeakyRelu": 2, "PRelu": 2, "TransData": 3}

    def can_follow(self, members: list[OpNode], node: OpNode) -> bool:
        stages = [self._STAGES.get(member.op_type, 0) for member in (*members, node)]
        is_next_stage = all(a < b for a, b in itertools.pairwise(stages))
        is_tail = len(members) > 1 and _is_elementwise(node) and node.op_type in _AFTER_CONV
        return (is_next_stage or is_tail) and _only_reader(members, node)


class TbeAippConvReluMaxpoolingFusion(KernelFusion):
    """The one case in which a chip fuses a pool: ResNet's stem, with AIPP and small channels."""

    heads = ("Aipp", "DynamicAipp")

    def is_head(self, node: OpNode) -> bool:
        is_on = self.context.options["enable_small_channel"]
        return is_on and node.outputs[0].shape[1:] == (3, 224, 224)

    def can_follow(self, members: list[OpNode], node: OpNode) -> bool:
        attrs, name = node.attrs, node.op_type
        if not _only_reader(members, node) or self.is_whole(members):
            return False
        if len(members) > 1 and name != "MaxPoolV3":
            return len(members) == 2 and name in ("Relu", "LeakyRelu")
        plain = {"strides": [1, 1, 2, 2], "dilations": [1] * 4}
        if len(members) > 1:
            wanted = {"ksize": [1, 1, 3, 3], "pads": [1] * 4, "padding_mode": "CALCULATED"}
            return (plain | wanted | {"ceil_mode": False}).items() <= attrs.items()
        if name != "Conv2D" or not (plain | {"pads": [3] * 4}).items() <= attrs.items():
            return False
        filters, *rest = node.ports["filter"].shape
        return rest == [3, 7, 7] and dims.is_static(filters) and filters <= 96

    def is_whole(self, members: list[OpNode]) -> bool:
        return members[-1].op_type == "MaxPoolV3"


class TbeFullyconnectionElemwiseDequantFusionPass(KernelFusion):
    """A matrix product and one or two element-wise ops, the first not a Mul."""

    most_members, heads = 3, ("MatMulV2", "BatchMatMulV2")

    def is_head(self, node: OpNode) -> bool:
        return graphs.ENGINE not in node.node.metadata_props

    def can_follow(self, members: list[OpNode], node: OpNode) -> bool:
        allowed = _AFTER_CONV | {"Gelu"}
        barred = {"Mul"} if len(members) == 1 else set()
        return (
            node.op_type in allowed - barred
            and _is_elementwise(node)
            and _only_reader(members, node)
        )


class AutomaticUbFusion(KernelFusion):
    """Connected element-wise ops that no other kernel took."""

    def is_head(self, node: OpNode) -> bool:
        return _is_elementwise(node)

    def can_follow(self, members: list[OpNode], node: OpNode) -> bool:
        return _is_elementwise(node)
