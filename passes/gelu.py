"""The two ways that exporters spell Gelu out."""

import math

from ge_emu.passes.base import Rewrite
from ge_emu.passes.matching import consumer, is_number, is_private, partner, producer
from ge_emu.schema.bound import Bound
from ge_emu.schema.tensor import Tensor
from ge_emu.schema.writer import Writer


class GeluFusion(Rewrite, abstract=True):
    def fuse(self, x: Tensor, odd_part: list[Bound], approximate: str) -> bool:
        """Match x (1 + f) / 2, with the half on x or on the product; `odd_part` computes f."""
        add = consumer(odd_part[-1], "Add")
        product = add and consumer(add, "Mul")
        if add is None or product is None or not is_number(partner(add, odd_part[-1]), 1, x):
            return False
        factor = partner(product, add)
        if factor.source is x.source:
            half = consumer(product, "Mul")
            halved, tail = half and partner(half, product), [add, product, half]
        else:
            half = producer(factor, product, "Mul")
            reads_x = half is not None and x.source in half.node.inputs
            halved, tail = partner(half, x) if half and reads_x else None, [half, add, product]
        self.require(halved and is_number(halved, 0.5, x), "the 0.5 is not on x or on the product")
        members = [*odd_part, *filter(None, tail)]
        self.require(is_private(*members[:-1]), "an inner tensor is used elsewhere too")
        nodes = [member.node for member in members]
        writer = Writer.replacing(*nodes)
        writer.finish(nodes, writer.add("Gelu", x, approximate=approximate))
        return True


class GeluONNXFusionPass(GeluFusion):
    """x (1 + Erf(x / sqrt(2))) / 2 = Gelu(x). The chip's Gelu kernel then uses the tanh form."""

    anchors = ("Erf",)

    def rewrite(self, node: Bound) -> bool:
        scale = producer(node.inputs[0], node, "RealDiv", "Mul")
        if scale is None:
            return False
        x, divisor = scale.inputs
        self.require(
            scale.signature.name == "RealDiv" and is_number(divisor, 1.41421, x, 1e-5),
            "x is not divided by the square root of 2",
        )
        return self.fuse(x, [scale, node], "none")


class GeluFusionPass(GeluFusion):
    """x (1 + Tanh(sqrt(2 / pi) (x + 0.044715 x^3))) / 2 = Gelu(x)"""

    anchors = ("Pow",)

    def rewrite(self, node: Bound) -> bool:
        x, exponent = node.inputs
        chain = [node]
        for op_type in ("Mul", "Add", "Mul", "Tanh"):
            if (follower := consumer(chain[-1], op_type)) is None:
                return False
            chain.append(follower)
        _, cubic, total, scale, _ = chain
        if not (
            is_number(exponent, 3, x)
            and is_number(partner(cubic, node), 0.044715, x, 1e-6)
            and partner(total, cubic).source is x.source
            and is_number(partner(scale, total), math.sqrt(2 / math.pi), x, 1e-5)
        ):
            return False
        chip = self.context.chip
        self.require(self.name not in chip.skipped_passes, f"{chip.name} does not have this pass")
        return self.fuse(x, chain, "tanh")
