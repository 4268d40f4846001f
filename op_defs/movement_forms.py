"""GE's other forms of the ops that join, cut, pick and fill."""

import math

import numpy as np

from ge_emu.dialect import (
    ALL_TYPES,
    BOOL,
    INDEX_TYPES,
    Array,
    Attr,
    Case,
    CaseSampler,
    Form,
    GeError,
    Imported,
    Input,
    Output,
    Role,
    Tensor,
    Writer,
    dims,
    holds,
)
from ge_emu.op_defs.concat import ConcatD, Split
from ge_emu.op_defs.indexing import GatherV2
from ge_emu.op_defs.movement import PadV3, StridedSliceV2, Transpose, Trilu

_TO_THE_END = 2**31 - 1  # as the end of a slice, in either direction


class MovementForm(Form, abstract=True):
    """A form of ops that only copy elements."""

    role = Role.MOVEMENT


class OfOneTensor(MovementForm, abstract=True):
    """A movement whose first input is x, and whose result has x's dtype."""

    x = Input(ALL_TYPES)
    y = Output(like=x)


class Joining(MovementForm, abstract=True):
    """ConcatD, with the axis as an input."""

    N = Attr(1)

    def joined(self, out: Writer, x: list[Tensor], axis: Tensor) -> Tensor:
        return out.add(ConcatD, x, concat_dim=axis.one_int, N=len(x))

    @classmethod
    def draw_case(cls, draw: CaseSampler) -> Case:
        case = ConcatD.draw_case(draw)
        return case | {"concat_dim": draw.ints(case["concat_dim"])}


class ConcatV2(Joining):
    """ConcatD, with the axis as its last input."""

    x = Input(ALL_TYPES, many=True)
    concat_dim = Input(INDEX_TYPES, weight=True)
    y = Output(like=x)

    def rewrite(self, out: Writer, x: list[Tensor], axis: Tensor) -> Imported:
        return self.joined(out, x, axis)

    def reference(self, x: list[Array], axis: Array) -> Array:
        return np.concatenate(x, axis.item())


class Concat(Joining):
    """ConcatD, with the axis as its first input."""

    concat_dim = Input(INDEX_TYPES, weight=True)
    x = Input(ALL_TYPES, many=True)
    y = Output(like=x)

    def rewrite(self, out: Writer, axis: Tensor, x: list[Tensor]) -> Imported:
        return self.joined(out, x, axis)

    def reference(self, axis: Array, x: list[Array]) -> Array:
        return np.concatenate(x, axis.item())


class Pack(MovementForm):
    """Stack tensors of one shape along a new axis."""

    x = Input(ALL_TYPES, many=True)
    y = Output(like=x)
    axis = Attr(0)
    N = Attr(1)

    def rewrite(self, out: Writer, x: list[Tensor]) -> Imported:
        parts = [out.add("Unsqueeze", part, axes=[self.axis]) for part in x]
        return out.add(ConcatD, parts, concat_dim=self.axis, N=len(x))

    def reference(self, x: list[Array]) -> Array:
        return np.stack(x, self.axis)

    @classmethod
    def draw_case(cls, draw: CaseSampler) -> Case:
        shape = draw.shape(0, 3)
        x = [draw.tensor(shape) for _ in range(draw.integer(1, 3))]
        return {"x": x, "axis": draw.axis(len(shape) + 1), "N": len(x)}


class Unpack(MovementForm):
    """The `num` slices along an axis, each without that axis."""

    x = Input(ALL_TYPES)
    num = Attr(kind=int)
    axis = Attr(0)
    y = Output(like=x, count=num)

    def rewrite(self, out: Writer, x: Tensor) -> Imported:
        if holds(lambda: dims.differ(x.shape[dims.axis_index(self.axis, x.rank)], self.num)):
            raise GeError(f"axis {self.axis} of {dims.show(x.shape)} does not have size {self.num}")
        parts = out.add(Split, np.int64(self.axis), x, num_split=self.num)
        return [out.add("Squeeze", part, axis=[self.axis]) for part in parts]

    def reference(self, x: Array) -> list[Array]:
        return list(np.moveaxis(x, self.axis, 0))

    @classmethod
    def draw_case(cls, draw: CaseSampler) -> Case:
        x = draw.tensor(draw.integers(draw.integer(1, 3), 1, 4))
        axis = draw.axis(x.ndim)
        return {"x": x, "axis": axis, "num": x.shape[axis]}


class Gather(OfOneTensor):
    """GatherV2 along the first axis."""

    indices = Input(INDEX_TYPES)
    validate_indices = Attr(True)
    negative_index_support = Attr(False)
    unmodelled = {"batch_dims": 0, "is_preprocessed": False}

    def rewrite(self, out: Writer, x: Tensor, indices: Tensor) -> Imported:
        is_signed = self.negative_index_support
        return out.add(GatherV2, x, indices, np.int32(0), negative_index_support=is_signed)

    def reference(self, x: Array, indices: Array) -> Array:
        return x[indices]

    @classmethod
    def draw_case(cls, draw: CaseSampler) -> Case:
        x = draw.tensor(draw.shape(1, 3, empty=False))
        return {"x": x, "indices": draw.indices(draw.shape(0, 2), 0, len(x))}


class Slice(OfOneTensor):
    """`size` elements from `offsets` on, along each axis. A size of -1 takes the rest."""

    offsets = Input(INDEX_TYPES, weight=True)
    size = Input(like=offsets, weight=True)

    @staticmethod
    def _is_outside(x: Tensor, offsets: Tensor, size: Tensor) -> bool:
        return any(
            start < 0 or count < -1 or (dims.is_static(total) and start + max(count, 0) > total)
            for start, count, total in zip(offsets.ints, size.ints, x.shape)
        )

    def rewrite(self, out: Writer, x: Tensor, offsets: Tensor, size: Tensor) -> Imported:
        if holds(lambda: self._is_outside(x, offsets, size)):
            raise GeError(
                f"the size {dims.show(size.sizes)} at the offsets {dims.show(offsets.sizes)} "
                f"does not lie within {dims.show(x.shape)}"
            )
        takes_rest = out.add("Less", size, np.zeros((), size.dtype))
        last = np.array(_TO_THE_END, size.dtype)
        end = out.add("SelectV2", takes_rest, last, out.add("Add", offsets, size))
        return out.add(StridedSliceV2, x, offsets, end)

    def reference(self, x: Array, offsets: Array, size: Array) -> Array:
        return x[tuple(slice(i, None if n < 0 else i + n) for i, n in zip(offsets, size))]

    @classmethod
    def draw_case(cls, draw: CaseSampler) -> Case:
        x = draw.tensor(draw.shape(1, empty=False))
        offsets = [draw.integer(0, n - 1) for n in x.shape]
        size = [draw.integer(-1, n - i) for n, i in zip(x.shape, offsets)]
        return {"x": x, "offsets": draw.ints(offsets), "size": draw.ints(size)}


class ReverseV2(OfOneTensor):
    """Reverse the given axes."""

    axis = Input(INDEX_TYPES, weight=True)

    def rewrite(self, out: Writer, x: Tensor, axis: Tensor) -> Imported:
        axes = dims.axis_indices(axis.ints, x.rank)
        back = (-1,) * len(axes)
        return out.add(StridedSliceV2, x, back, (-_TO_THE_END,) * len(axes), axes, back)

    def reference(self, x: Array, axis: Array) -> Array:
        return np.flip(x, tuple(axis.flat))

    @classmethod
    def draw_case(cls, draw: CaseSampler) -> Case:
        x = draw.tensor(draw.shape(1, empty=False))
        return {"x": x, "axis": draw.ints(draw.axes(x.ndim, least=1))}


class Permute(OfOneTensor):
    """Transpose, with the order as an attribute. The axes that it leaves out follow, in order."""

    order = Attr([0])

    def _whole_order(self, rank: int) -> tuple[int, ...]:
        stated = [dims.axis_index(axis, rank) for axis in self.order]
        return (*stated, *(axis for axis in range(rank) if axis not in stated))

    def rewrite(self, out: Writer, x: Tensor) -> Imported:
        return out.add(Transpose, x, self._whole_order(x.rank))

    def reference(self, x: Array) -> Array:
        return np.moveaxis(x, self.order, range(len(self.order)))

    @classmethod
    def draw_case(cls, draw: CaseSampler) -> Case:
        x = draw.tensor(draw.shape(1))
        return {"x": x, "order": draw.axes(x.ndim, least=1)}


class FlattenV2(OfOneTensor):
    """Merge the axes from `axis` to `end_axis`, both included."""

    axis = Attr(1)
    end_axis = Attr(-1)

    def _merged(self, rank: int) -> slice:
        first = dims.axis_index(self.axis, rank)
        last = dims.axis_index(self.end_axis, rank)
        if first > last:
            raise GeError(f"axis {self.axis} is behind end_axis {self.end_axis}")
        return slice(first, last + 1)

    def rewrite(self, out: Writer, x: Tensor) -> Imported:
        merged = self._merged(x.rank)
        head = np.array([*[0] * merged.start, -1], np.int64)  # each 0 copies x's size
        sizes = out.add("Shape", x, dtype=np.int64)
        tail = out.add(StridedSliceV2, sizes, (merged.stop,), (x.rank,))
        return out.add("Reshape", x, out.add(ConcatD, [head, tail], concat_dim=0, N=2))

    def reference(self, x: Array) -> Array:
        shape = list(x.shape)
        merged = self._merged(x.ndim)
        shape[merged] = [math.prod(shape[merged])]
        return x.reshape(shape)

    @classmethod
    def draw_case(cls, draw: CaseSampler) -> Case:
        x = draw.tensor(draw.shape(1, empty=False))
        first, last = sorted(draw.integers(2, 0, x.ndim - 1))
        return {"x": x, "axis": first, "end_axis": last - draw.choice(0, x.ndim)}


class Padding(OfOneTensor, abstract=True):
    """PadV3, whose `paddings` have a row of (begin, end) for each axis."""

    paddings = Input(INDEX_TYPES, weight=True)
    filling: str  # the mode, as PadV3 and numpy both name it

    def rewrite(self, out: Writer, x: Tensor, paddings: Tensor) -> Imported:
        return out.add(PadV3, x, paddings, mode=self.filling)

    def reference(self, x: Array, paddings: Array) -> Array:
        return np.pad(x, paddings.reshape(-1, 2), self.filling)  # type: ignore[call-overload]

    @classmethod
    def draw_case(cls, draw: CaseSampler) -> Case:
        x = draw.tensor(draw.integers(draw.integer(1, 4), 3, 5))
        case: Case = {attr.name: attr.choices[0] for attr in cls.signature.attributes}
        return case | {"x": x, "paddings": draw.indices([x.ndim, 2], 0, 3)}


class Pad(Padding):
    """Pad each axis with zeros."""

    filling = "constant"


class MirrorPad(Padding):
    """Pad each axis with its reflection."""

    mode = Attr(kind=str, choices=("REFLECT",))
    filling = "reflect"


class Triangle(OfOneTensor, abstract=True):
    """Trilu, with the diagonal as an attribute."""

    diagonal = Attr(0)
    is_upper: bool

    def rewrite(self, out: Writer, x: Tensor) -> Imported:
        return out.add(Trilu, x, np.int64(self.diagonal), upper=self.is_upper)

    def reference(self, x: Array) -> Array:
        return (np.triu if self.is_upper else np.tril)(x, self.diagonal)

    @classmethod
    def draw_case(cls, draw: CaseSampler) -> Case:
        return {"x": draw.tensor(draw.shape(2)), "diagonal": draw.integer(-3, 3)}


class Triu(Triangle):
    """Keep each matrix from `diagonal` up, and zero the rest."""

    is_upper = True


class Tril(Triangle):
    """Keep each matrix from `diagonal` down, and zero the rest."""

    is_upper = False


class MaskedFill(MovementForm):
    """`value` where the mask holds, and x elsewhere."""

    x = Input(ALL_TYPES)
    mask = Input([BOOL])
    value = Input(like=x, weight=True)
    y = Output(like=x)

    def rewrite(self, out: Writer, x: Tensor, mask: Tensor, value: Tensor) -> Imported:
        return out.add("SelectV2", mask, value, x)

    def reference(self, x: Array, mask: Array, value: Array) -> Array:
        return np.where(mask, value, x)

    @classmethod
    def draw_case(cls, draw: CaseSampler) -> Case:
        x = draw.tensor()
        mask = draw.tensor(draw.stretched(x.shape), BOOL)
        return {"x": x, "mask": mask, "value": draw.tensor([])}


class FilledLike(OfOneTensor, abstract=True):
    """One number, in x's shape and dtype."""

    number: int

    def rewrite(self, out: Writer, x: Tensor) -> Imported:
        return out.add("Fill", out.add("Shape", x), np.array(self.number, x.dtype))

    def reference(self, x: Array) -> Array:
        return np.full_like(x, self.number)


class ZerosLike(FilledLike):
    """Zeros, in x's shape and dtype."""

    number = 0


class OnesLike(FilledLike):
    """Ones, in x's shape and dtype."""

    number = 1
