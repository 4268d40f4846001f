"""Moves between channels and blocks of pixels."""

import numpy as np

from ge_emu.dialect import (
    ALL_TYPES,
    Array,
    Attr,
    Case,
    CaseSampler,
    Emitter,
    GeError,
    Imported,
    Input,
    Lowered,
    Output,
    Shape,
    SizedNode,
    SourceNode,
    Tensor,
    Work,
    dims,
    import_as,
    imports,
)
from ge_emu.op_defs.movement import Movement
from ge_emu.op_defs.window import Windowed


class BlockMovement(Movement, Windowed, abstract=True):
    """An op on square blocks of pixels. A subclass defines it for NCHW."""

    x = Input(ALL_TYPES, rank=4)
    y = Output(like=x)
    block_size = Attr(kind=int, onnx="blocksize")
    data_format = Attr("NHWC", choices=("NCHW", "NHWC"))

    def moved_shape(self, shape: Shape) -> Shape:
        raise NotImplementedError

    def moved(self, x: Array) -> Array:
        raise NotImplementedError

    def infer(self, x: Tensor) -> Shape:
        return self.from_first(self.moved_shape(self.to_first(x.shape)))

    def reference(self, x: Array) -> Array:
        y = self.moved(x.transpose(self.to_first(self.axes)))
        return y.transpose(self.from_first(self.axes))

    def lower(self, g: Emitter, x: Tensor) -> Lowered:
        g.require_dtype(self.signature.name, x)
        attrs = {"blocksize": self.block_size, "mode": self.attrs.get("mode")}
        y = g.node(self.signature.name, [self.transposed(g, x, self.to_first(self.axes))], attrs)
        return self.transposed(g, y, self.from_first(self.axes))

    def work(self, node: SizedNode, x: Tensor) -> Work:
        return Work(vector_bytes=self.vector_bytes(node), turned=node.runs(1))


class DepthToSpace(BlockMovement):
    """Spread channels over blocks of pixels."""

    mode = Attr("DCR", choices=("DCR", "CRD"))

    def moved_shape(self, shape: Shape) -> Shape:
        batch, channels, height, width = shape
        b = self.block_size
        if b < 1 or dims.differ(channels % (b * b), 0):
            raise GeError(f"{channels} channels do not fill blocks of {b} x {b}")
        return batch, channels // (b * b), height * b, width * b

    def moved(self, x: Array) -> Array:
        batch, channels, height, width = x.shape
        b = self.block_size
        depth = channels // (b * b)
        if self.mode == "DCR":
            spread = np.einsum("nijchw->nchiwj", x.reshape(batch, b, b, depth, height, width))
        else:
            spread = np.einsum("ncijhw->nchiwj", x.reshape(batch, depth, b, b, height, width))
        return spread.reshape(batch, depth, height * b, width * b)

    @classmethod
    def draw_case(cls, draw: CaseSampler) -> Case:
        b = draw.integer(1, 3)
        batch, depth, height, width = draw.integers(4, 1, 4)
        x = draw.tensor([batch, depth * b * b, height, width])
        case = {"x": x, "block_size": b, "mode": draw.choice("DCR", "CRD")}
        return cls.in_drawn_format(draw, case)


class SpaceToDepth(BlockMovement):
    """Gather blocks of pixels into channels."""

    def moved_shape(self, shape: Shape) -> Shape:
        batch, channels, height, width = shape
        b = self.block_size
        if b < 1 or dims.differ(height % b, 0) or dims.differ(width % b, 0):
            raise GeError(f"{dims.show(shape)} does not divide into blocks of {b} x {b}")
        return batch, channels * b * b, height // b, width // b

    def moved(self, x: Array) -> Array:
        b = self.block_size
        return np.concatenate([x[:, :, i::b, j::b] for i in range(b) for j in range(b)], axis=1)

    @classmethod
    def draw_case(cls, draw: CaseSampler) -> Case:
        b = draw.integer(1, 3)
        batch, depth, height, width = draw.integers(4, 1, 4)
        x = draw.tensor([batch, depth, height * b, width * b])
        return cls.in_drawn_format(draw, {"x": x, "block_size": b})


@imports("DepthToSpace", "SpaceToDepth")
def _import_blocks(n: SourceNode) -> Imported:
    op = DepthToSpace if n.node.op_type == "DepthToSpace" else SpaceToDepth
    return import_as(op, n, data_format="NCHW")
