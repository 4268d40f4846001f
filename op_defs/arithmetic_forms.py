"""GE's other forms of matrix products, element-wise arithmetic and rankings."""

import numpy as np

from ge_emu.dialect import (
    FLOATS,
    INDEX_TYPES,
    INT32,
    INT64,
    INTEGERS,
    NUMBERS,
    Array,
    Attr,
    Case,
    CaseSampler,
    Form,
    Imported,
    Input,
    Output,
    Role,
    Tensor,
    Writer,
    dims,
)
from ge_emu.op_defs.arithmetic import Add, ClipByValue, Mul, RealDiv
from ge_emu.op_defs.flooring import FloorDiv
from ge_emu.op_defs.matmul import BatchMatMulV2, MatMulV2, turned
from ge_emu.op_defs.ranking import ArgMaxV2, ArgMin, TopK, draw_along_an_axis
from ge_emu.op_defs.reduce import ReduceMax, ReduceMin


class ArithmeticForm(Form, abstract=True):
    """A form of ops that compute, and so round."""

    role = Role.ARITHMETIC


def _draw_factors(draw: CaseSampler, batch: list[int], flags: tuple[str, str]) -> Case:
    """Two matrices that can be multiplied, and the attributes that transpose them."""
    rows, depth, columns = (draw.size() for _ in range(3))
    turn_a = draw.flag()
    turn_b = draw.flag()
    return {
        "x1": draw.tensor([*batch, *turned([rows, depth], turn_a)], special=False),
        "x2": draw.tensor([*batch, *turned([depth, columns], turn_b)], special=False),
        **dict(zip(flags, (turn_a, turn_b))),
    }


class MatMul(ArithmeticForm):
    """MatMulV2 without its int8 form."""

    x1 = Input((*FLOATS, INT32), rank=2)
    x2 = Input(like=x1, rank=2, weight=True)
    bias = Input((*FLOATS, INT32), rank=1, optional=True, weight=True)
    y = Output(like=x1)
    transpose_x1 = Attr(False)
    transpose_x2 = Attr(False)
    ulps = 16

    def rewrite(self, out: Writer, x1: Tensor, x2: Tensor, bias: Tensor | None) -> Imported:
        turns = {"transpose_x1": self.transpose_x1, "transpose_x2": self.transpose_x2}
        return out.add(MatMulV2, x1, x2, bias, **turns)

    def reference(self, x1: Array, x2: Array, bias: Array | None) -> Array:
        y = (x1.T if self.transpose_x1 else x1) @ (x2.T if self.transpose_x2 else x2)
        return y if bias is None else y + bias

    def error_scale(self, x1: Array, x2: Array, bias: Array | None) -> Array:
        return self.reference(abs(x1), abs(x2), None if bias is None else abs(bias))

    @classmethod
    def draw_case(cls, draw: CaseSampler) -> Case:
        case = _draw_factors(draw, [], ("transpose_x1", "transpose_x2"))
        columns = case["x2"].shape[0 if case["transpose_x2"] else 1]
        return case | {"bias": draw.maybe(draw.tensor([columns], special=False))}


class BatchMatMul(ArithmeticForm):
    """BatchMatMulV2 without a bias."""

    x1 = Input((*FLOATS, INT32))
    x2 = Input(like=x1, weight=True)
    y = Output(like=x1)
    adj_x1 = Attr(False)
    adj_x2 = Attr(False)
    ulps = 16

    def rewrite(self, out: Writer, x1: Tensor, x2: Tensor) -> Imported:
        return out.add(BatchMatMulV2, x1, x2, adj_x1=self.adj_x1, adj_x2=self.adj_x2)

    def reference(self, x1: Array, x2: Array) -> Array:
        return (x1.swapaxes(-1, -2) if self.adj_x1 else x1) @ (
            x2.swapaxes(-1, -2) if self.adj_x2 else x2
        )

    def error_scale(self, x1: Array, x2: Array) -> Array:
        return self.reference(abs(x1), abs(x2))

    @classmethod
    def draw_case(cls, draw: CaseSampler) -> Case:
        return _draw_factors(draw, draw.integers(draw.integer(0, 2), 1, 3), ("adj_x1", "adj_x2"))


class Div(ArithmeticForm):
    """RealDiv of floats, and FloorDiv of integers."""

    x1 = Input(NUMBERS)
    x2 = Input(like=x1)
    y = Output(like=x1)

    def rewrite(self, out: Writer, x1: Tensor, x2: Tensor) -> Imported:
        # The Div kernel of CANN 8.1 rounds integers down, where RealDiv's rounds toward zero.
        return out.add(FloorDiv if x1.dtype in INTEGERS else RealDiv, x1, x2)

    def reference(self, x1: Array, x2: Array) -> Array:
        return x1 // x2 if x1.dtype in INTEGERS else x1 / x2

    @classmethod
    def draw_case(cls, draw: CaseSampler) -> Case:
        return FloorDiv.draw_case(draw)


class Square(ArithmeticForm):
    """x x"""

    x = Input(NUMBERS)
    y = Output(like=x)

    def rewrite(self, out: Writer, x: Tensor) -> Imported:
        return out.add(Mul, x, x)

    def reference(self, x: Array) -> Array:
        return np.square(x)


class BiasAdd(ArithmeticForm):
    """x plus a bias for each channel."""

    x = Input(NUMBERS)
    bias = Input(like=x, rank=1, weight=True)
    y = Output(like=x)
    data_format = Attr("NHWC", choices=("NCHW", "NHWC", "NCDHW", "NDHWC"))

    def _channel_axis(self, rank: int) -> int:
        return dims.axis_index(-1 if self.data_format.endswith("C") else 1, rank)

    def rewrite(self, out: Writer, x: Tensor, bias: Tensor) -> Imported:
        axis = self._channel_axis(x.rank)
        dims.check_same(bias.shape, x.shape[axis : axis + 1], "the bias")
        ones = [1] * (x.rank - 1 - axis)
        return out.add(Add, x, out.add("Reshape", bias, (-1, *ones)) if ones else bias)

    def reference(self, x: Array, bias: Array) -> Array:
        axis = self._channel_axis(x.ndim)
        return np.moveaxis(np.moveaxis(x, axis, -1) + bias, -1, axis)

    @classmethod
    def draw_case(cls, draw: CaseSampler) -> Case:
        x = draw.tensor(draw.shape(2, empty=False))
        data_format, axis = draw.choice(("NCHW", 1), ("NHWC", -1))
        return {"x": x, "bias": draw.tensor([x.shape[axis]]), "data_format": data_format}


class ClipByValueV2(ArithmeticForm):
    """ClipByValue under another name."""

    x = Input(NUMBERS)
    clip_value_min = Input(like=x, weight=True)
    clip_value_max = Input(like=x, weight=True)
    y = Output(like=x)

    def rewrite(self, out: Writer, x: Tensor, low: Tensor, high: Tensor) -> Imported:
        return out.add(ClipByValue, x, low, high)

    def reference(self, x: Array, low: Array, high: Array) -> Array:
        return np.where(low > high, low, x.clip(low, high))

    @classmethod
    def draw_case(cls, draw: CaseSampler) -> Case:
        shape = draw.shape()
        shapes = shape, draw.stretched(shape), draw.stretched(shape)
        ports = zip(cls.signature.inputs, shapes)
        return {port.name: draw.tensor(size, special=False) for port, size in ports}


class Relu6(ArithmeticForm):
    """x, kept within 0 and 6."""

    x = Input(FLOATS)
    y = Output(like=x)

    def rewrite(self, out: Writer, x: Tensor) -> Imported:
        return out.add(ClipByValue, x, np.array(0, x.dtype), np.array(6, x.dtype))

    def reference(self, x: Array) -> Array:
        return x.clip(0, 6)

    @classmethod
    def draw_case(cls, draw: CaseSampler) -> Case:
        return {"x": draw.uniform(draw.shape(), -3, 9)}


class GLU(ArithmeticForm):
    """The first half of an axis, times the Sigmoid of the second."""

    x = Input(FLOATS)
    y = Output(like=x)
    dim = Attr(-1)
    ulps = 16

    def rewrite(self, out: Writer, x: Tensor) -> Imported:
        size = x.shape[dims.axis_index(self.dim, x.rank)]
        dims.check_same([size % 2], [0], "what two halves leave of the axis")
        values, gates = out.add("Split", np.int32(self.dim), x, num_split=2)
        return out.add(Mul, values, out.add("Sigmoid", gates))

    def reference(self, x: Array) -> Array:
        values, gates = np.split(x, 2, self.dim)
        return values / (1 + np.exp(-gates))

    def error_scale(self, x: Array) -> Array:
        return np.abs(np.split(x, 2, self.dim)[0])

    @classmethod
    def draw_case(cls, draw: CaseSampler) -> Case:
        x, axis = draw_along_an_axis(draw)
        return {"x": np.concatenate([x, -x], axis), "dim": axis}


class TopKV2(Form):
    """TopK, with indices of either width."""

    x = Input(NUMBERS)
    k = Input(INDEX_TYPES, weight=True)
    sorted = Attr(True)
    dim = Attr(-1)
    largest = Attr(True)
    indices_dtype = Attr(INT32, choices=INDEX_TYPES)
    values = Output(like=x)
    indices = Output(indices_dtype)
    unmodelled = {"sort_policy": 1}  # which torchair writes, and no public header has
    role = Role.MOVEMENT

    def rewrite(self, out: Writer, x: Tensor, k: Tensor) -> Imported:
        values, indices = out.add(TopK, x, k, dim=self.dim, largest=self.largest)
        if self.indices_dtype != INT32:
            indices = out.add("Cast", indices, dst_type=self.indices_dtype)
        return [values, indices]

    def reference(self, x: Array, k: Array) -> list[Array]:
        return TopK({"dim": self.dim, "largest": self.largest}).reference(x, k)

    @classmethod
    def draw_case(cls, draw: CaseSampler) -> Case:
        return TopK.draw_case(draw) | {"indices_dtype": draw.choice(*INDEX_TYPES)}


class Sort(Form):
    """The elements along an axis in order, and their indices. Equal ones keep their order."""

    x = Input(NUMBERS)
    axis = Attr(-1)
    descending = Attr(False)
    stable = Attr(False)
    y2_dtype = Attr(INT32, choices=INDEX_TYPES)
    y1 = Output(like=x)
    y2 = Output(y2_dtype)
    role = Role.MOVEMENT

    def rewrite(self, out: Writer, x: Tensor) -> Imported:
        axis = dims.axis_index(self.axis, x.rank)
        count = out.add("GatherV2", out.add("Shape", x), np.int32(axis), np.int32(0))
        top = TopKV2({"dim": axis, "largest": self.descending, "indices_dtype": self.y2_dtype})
        return top.rewrite(out, x, count)

    def reference(self, x: Array) -> list[Array]:
        top = TopK({"dim": self.axis, "largest": self.descending})
        return top.reference(x, np.array(x.shape[self.axis]))

    @classmethod
    def draw_case(cls, draw: CaseSampler) -> Case:
        x, axis = draw_along_an_axis(draw)
        return {"x": x, "axis": axis, "descending": draw.flag()}


class ReduceProdD(ArithmeticForm):
    """ReduceProd, with the axes as an attribute."""

    x = Input((*FLOATS, *INDEX_TYPES))
    y = Output(like=x)
    axes = Attr(kind=list[int])
    keep_dims = Attr(False)
    ulps = 16

    def rewrite(self, out: Writer, x: Tensor) -> Imported:
        return out.add("ReduceProd", x, tuple(self.axes), keep_dims=self.keep_dims)

    def reference(self, x: Array) -> Array:
        return np.asarray(np.prod(x, tuple(self.axes), keepdims=self.keep_dims))

    @classmethod
    def draw_case(cls, draw: CaseSampler) -> Case:
        x = draw.tensor(draw.integers(draw.integer(1, 3), 1, 2), special=False)
        return {"x": x, "axes": draw.axes(x.ndim, least=1), "keep_dims": draw.flag()}


class ArgMaxD(ArithmeticForm):
    """ArgMaxV2, with the axis as an attribute."""

    x = Input(NUMBERS)
    dimension = Attr(kind=int)
    dtype = Attr(INT64, choices=INDEX_TYPES)
    y = Output(dtype)

    def rewrite(self, out: Writer, x: Tensor) -> Imported:
        return out.add(ArgMaxV2, x, np.int64(self.dimension), dtype=self.dtype)

    def reference(self, x: Array) -> Array:
        return x.argmax(self.dimension)

    @classmethod
    def draw_case(cls, draw: CaseSampler) -> Case:
        return dict(zip(("x", "dimension"), draw_along_an_axis(draw)))


class ExtremeWithIndex(ArithmeticForm, abstract=True):
    """The index of the first extreme element along an axis, and that element."""

    x = Input(NUMBERS)
    dimension = Attr(kind=int)
    keep_dims = Attr(False)
    indice_dtype = Attr(INT32, choices=INDEX_TYPES)
    indice = Output(indice_dtype)
    values = Output(like=x)
    is_largest: bool

    def rewrite(self, out: Writer, x: Tensor) -> Imported:
        axis = np.int64(self.dimension)
        search, reduction = (ArgMaxV2, ReduceMax) if self.is_largest else (ArgMin, ReduceMin)
        index = out.add(search, x, axis, dtype=self.indice_dtype)
        if self.keep_dims:
            index = out.add("ExpandDims", index, axis)
        return [index, out.add(reduction, x, (self.dimension,), keep_dims=self.keep_dims)]

    def reference(self, x: Array) -> list[Array]:
        functions = (x.argmax, x.max) if self.is_largest else (x.argmin, x.min)
        return [np.asarray(f(self.dimension, keepdims=self.keep_dims)) for f in functions]

    @classmethod
    def draw_case(cls, draw: CaseSampler) -> Case:
        x, axis = draw_along_an_axis(draw)
        return {"x": x, "dimension": axis, "keep_dims": draw.flag()}


class ArgMaxWithValue(ExtremeWithIndex):
    """The index of the first largest element along an axis, and that element."""

    is_largest = True


class ArgMinWithValue(ExtremeWithIndex):
    """The index of the first smallest element along an axis, and that element."""

    is_largest = False
