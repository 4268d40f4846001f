"""Ops that change how a tensor is stored, and not what it means."""

from typing import Any

import numpy as np
import onnx_ir as ir

from ge_emu.schema.layouts import C0, Blocked
from ge_emu.schema.toolkit import (
    ALL_TYPES,
    CARRIED,
    FLOATS,
    INTEGERS,
    Array,
    Attr,
    Case,
    Draw,
    Elementwise,
    Emitter,
    GeError,
    Input,
    Op,
    Output,
    Role,
    Shape,
    SourceNode,
    Tensor,
    Unknown,
    dims,
    imports,
)


class Cast(Elementwise):
    """Convert to another dtype. Floats become integers by rounding toward zero."""

    x = Input(ALL_TYPES)
    dst_type = Attr(kind=np.dtype)
    y = Output(dst_type)
    opcode, computes_shapes = "copy", True

    def reference(self, x: Array) -> Array:
        return x

    def is_native(self, x: Tensor) -> bool:
        return x.dtype in CARRIED and self.dst_type in CARRIED

    def lower(self, g: Emitter, x: Tensor) -> Any:
        return g.cast(x, self.dst_type)

    def blocked_inputs(self, x: Tensor) -> list[Tensor]:
        return super().blocked_inputs(x) if x.dtype in CARRIED else []

    @classmethod
    def draw_case(cls, draw: Draw) -> Case:
        target = draw.choice(*ALL_TYPES, *FLOATS, *FLOATS)
        if draw.dtype in FLOATS and target in INTEGERS:  # out of range, the result is undefined
            return {"x": draw.uniform(draw.shape(), 0, 100), "dst_type": target}
        return {"x": draw.tensor(), "dst_type": target}


class TransData(Op):
    """Convert between NCHW and NC1HWC0. On the way back, `channels` says how many are real."""

    src = Input(ALL_TYPES)
    dst = Output(like=src)
    src_format = Attr(kind=str, choices=("NCHW", "NC1HWC0"))
    dst_format = Attr(kind=str, choices=("NCHW", "NC1HWC0"))
    channels = Attr(0)
    role, unmodelled = Role.MOVEMENT, {"src_subformat": 0, "dst_subformat": 0, "groups": 1}

    @property
    def packs(self) -> bool:
        return self.dst_format == "NC1HWC0"

    def layout(self, shape: Shape) -> Blocked:
        if self.src_format == self.dst_format or len(shape) != (4 if self.packs else 5):
            raise GeError(
                f"cannot turn {self.src_format} {dims.show(shape)} into {self.dst_format}"
            )
        if self.packs and self.channels and dims.differ(shape[1], self.channels):
            raise GeError(f"expected {self.channels} channels, but got {dims.show(shape)}")
        channels = self.channels or shape[1] * (1 if self.packs else C0)
        if not dims.is_static(channels):
            raise Unknown
        return Blocked(channels)

    def infer(self, src: Tensor) -> Shape:
        layout = self.layout(src.shape)
        return layout.stored_shape(src.shape) if self.packs else layout.origin_shape(src.shape)

    def reference(self, src: Array) -> Array:
        layout = self.layout(src.shape)
        return layout.pack(src) if self.packs else layout.unpack(src)

    def is_native(self, src: Tensor) -> bool:
        return src.dtype in CARRIED and bool(self.layout(src.shape))

    def native(self, g: Emitter, src: Tensor) -> Any:
        return g.kernel("HostTransData", [src], channels=self.layout(src.shape).channels)

    def lower(self, g: Emitter, src: Tensor) -> Any:
        layout = self.layout(src.shape)
        padded, batch, plane = layout.blocks * C0, g.sizes(src, 0, 1), g.sizes(src, 2, 4)
        if self.packs:
            whole = g.Pad(src, [0, 0, 0, 0, 0, padded - layout.channels, 0, 0])
            split = g.Reshape(whole, g.join(batch, [layout.blocks, C0], plane), allowzero=1)
            return g.Transpose(split, perm=[0, 1, 3, 4, 2])
        split = g.Transpose(src, perm=[0, 1, 4, 2, 3])
        whole = g.Reshape(split, g.join(batch, [padded], plane), allowzero=1)
        return g.Slice(whole, [0], [layout.channels], [1])

    @classmethod
    def draw_case(cls, draw: Draw) -> Case:
        x = draw.tensor([draw.integer(0, 2), draw.size(), draw.size(), draw.size()])
        if draw.flag():
            return {"src": x, "src_format": "NCHW", "dst_format": "NC1HWC0"}
        channels = x.shape[1]
        packed = Blocked(channels).pack(x)
        return {"src": packed, "src_format": "NC1HWC0", "dst_format": "NCHW", "channels": channels}


@imports("Cast", "CastLike")
def _import_cast(n: SourceNode) -> Any:
    x, like = n.first(2)
    dtype = like.dtype if like else ir.DataType(n.attrs["to"]).numpy()
    n.require(dtype in ALL_TYPES)
    return x if x.dtype == dtype else n.add(Cast, x, dst_type=dtype)
