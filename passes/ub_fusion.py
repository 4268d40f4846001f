"""The chip's kernel fusions. GE calls them UB fusions, after the Unified Buffer."""

from ge_emu.passes.grouping import KernelFusion
from ge_emu.schema import graphs
from ge_emu.schema.bound import Bound
from ge_emu.schema.program import Elementwise

_AFTER_CONV = {
    *("Relu", "ClipByValue", "LeakyRelu", "PRelu", "Add", "Mul", "Minimum"),
    *("Sigmoid", "Tanh", "Softplus", "Mish"),
}


def _is_elementwise(node: Bound) -> bool:
    return isinstance(node.op, Elementwise) and graphs.ENGINE not in node.node.metadata_props


def _only_reader(members: list[Bound], node: Bound) -> bool:
    return graphs.sole_consumer(members[-1].node.outputs[0]) is node.node


class ConvFusion(KernelFusion, abstract=True):
    def is_head(self, node: Bound) -> bool:
        return node.signature.name == "Conv2D"


class TbeConvSigmoidMulQuantFusionPass(ConvFusion):
    """Conv and SiLU."""

    most_members = 3

    def can_follow(self, members: list[Bound], node: Bound) -> bool:
        inner = {member.node.outputs[0] for member in members}
        return (
            node.signature.name == ("Sigmoid", "Mul")[len(members) - 1]
            and set(node.node.inputs) == inner
        )

    def is_whole(self, members: list[Bound]) -> bool:
        return len(members) == 3


class TbeConvCommonRules0FusionPass(ConvFusion):
    """Conv and up to five element-wise ops, each with one reader."""

    most_members = 6

    def can_follow(self, members: list[Bound], node: Bound) -> bool:
        return (
            node.signature.name in _AFTER_CONV
            and _is_elementwise(node)
            and _only_reader(members, node)
        )


class TbeFullyconnectionElemwiseDequantFusionPass(KernelFusion):
    """A matrix product and one or two element-wise ops, the first not a Mul."""

    most_members = 3

    def is_head(self, node: Bound) -> bool:
        return (
            node.signature.name in ("MatMulV2", "BatchMatMulV2")
            and graphs.ENGINE not in node.node.metadata_props
        )

    def can_follow(self, members: list[Bound], node: Bound) -> bool:
        allowed = _AFTER_CONV | {"Gelu"}
        barred = {"Mul"} if len(members) == 1 else set()
        return (
            node.signature.name in allowed - barred
            and _is_elementwise(node)
            and _only_reader(members, node)
        )


class AutomaticUbFusion(KernelFusion):
    """Connected element-wise ops that no other kernel took."""

    def is_head(self, node: Bound) -> bool:
        return _is_elementwise(node)

    def can_follow(self, members: list[Bound], node: Bound) -> bool:
        return _is_elementwise(node)
