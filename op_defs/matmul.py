"""Matrix products."""

import math
from typing import Any

import numpy as np

from ge_emu.dialect import (
    CARRIED,
    FLOAT16,
    FLOAT32,
    FLOATS,
    INDEX_TYPES,
    NUMBERS,
    Array,
    Attr,
    Case,
    CaseSampler,
    Emitter,
    GeError,
    Input,
    Op,
    Output,
    Shape,
    SourceNode,
    Tensor,
    dims,
    imports,
)
from ge_emu.graph.layouts import C0

_TYPES = (*FLOATS, *INDEX_TYPES)


def pack_columns(matrix: Array) -> Array:
    """[..., columns] as the cube kernels read a constant: [column blocks, all the rest, C0]."""
    *rest, columns = matrix.shape
    whole, left_over = divmod(columns, C0)
    dtype = FLOAT16 if matrix.dtype == FLOAT16 else FLOAT32
    packed = np.zeros((whole + bool(left_over), *rest, C0), dtype)
    packed[:whole] = np.moveaxis(matrix[..., : whole * C0].reshape(*rest, whole, C0), -2, 0)
    packed[whole:, ..., :left_over] = matrix[..., whole * C0 :]
    return packed.reshape(len(packed), math.prod(rest), C0)


def packed_matrix(g: Emitter, matrix: Tensor, transposed: bool = False) -> Any:
    """A constant right-hand side, packed once however often it is compiled."""
    packed = matrix.derived(
        f"packed {transposed}", lambda x: pack_columns(x.T if transposed else x)
    )
    return g.constant(packed)


class MatrixProduct(Op, abstract=True):
    x1 = Input(_TYPES)
    x2 = Input(like=x1, weight=True)
    bias = Input(_TYPES, rank=1, optional=True, weight=True)
    y = Output(like=x1)
    unmodelled, ulps, cube_ports = {"offset_x": 0}, 16, ("x1", "x2")

    @property
    def transposes(self) -> list[bool]:
        return [self.attrs[attr.name] for attr in self.signature.attributes]

    def infer(self, x1: Tensor, x2: Tensor, bias: Tensor | None) -> Shape:
        a, b = (
            (*x.shape[:-2], *x.shape[:-3:-1]) if transposed else x.shape
            for x, transposed in zip((x1, x2), self.transposes)
        )
        if not a or not b or dims.differ(a[-1], b[-2] if len(b) > 1 else b[0]):
            raise GeError(f"cannot multiply {dims.show(a)} by {dims.show(b)}")
        shape = dims.broadcast(a[:-2], b[:-2]) + a[-2:-1] + (b[-1:] if len(b) > 1 else ())
        if bias:
            dims.check_same(bias.shape, shape[-1:], "the bias")
        return shape

    def reference(self, x1: Array, x2: Array, bias: Array | None) -> Array:
        a, b = (
            x.swapaxes(-1, -2) if turned and x.ndim > 1 else x
            for x, turned in zip((x1, x2), self.transposes)
        )
        return a @ b if bias is None else a @ b + bias

    def lower(self, g: Emitter, x1: Tensor, x2: Tensor, bias: Tensor | None) -> Any:
        a, b = (
            g.Transpose(x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
            if turned and x.rank > 1
            else x
            for x, turned in zip((x1, x2), self.transposes)
        )
        return g.Add(g.MatMul(a, b), bias) if bias else g.MatMul(a, b)

    def is_native(self, x1: Tensor, x2: Tensor, bias: Tensor | None) -> bool:
        return x1.dtype in CARRIED and min(x1.rank, x2.rank) >= 2

    def native(self, g: Emitter, x1: Tensor, x2: Tensor, bias: Tensor | None) -> Any:
        (turn_a, turn_b), program = self.transposes, str(g.epilogue)
        if not (x2.is_constant and x2.rank == 2):
            return g.matmul(x1, x2, bias, turn_a, turn_b, program)
        packed, shape = packed_matrix(g, x2, turn_b), x2.shape[:: -1 if turn_b else 1]
        return g.matmul(x1, packed, bias, turn_a, program=program, packed=shape)

    def error_scale(self, x1: Array, x2: Array, bias: Array | None) -> Array:
        return self.reference(abs(x1), abs(x2), None if bias is None else abs(bias))

    @classmethod
    def draw_case(cls, draw: CaseSampler) -> Case:
        rows, depth, columns = (draw.choice(draw.size(True), draw.size(), 130) for _ in range(3))
        batch = [] if cls.signature.inputs[0].rank else draw.integers(draw.integer(0, 2), 1, 3)
        turn_a, turn_b = draw.flag(), draw.flag()
        a, b = [rows, depth][:: -1 if turn_a else 1], [depth, columns][:: -1 if turn_b else 1]
        return {
            "x1": draw.tensor(draw.stretched(batch) + a),
            "x2": draw.tensor(draw.stretched(batch) + b),
            "bias": draw.maybe(draw.tensor([columns])),
            **{attr.name: flag for attr, flag in zip(cls.signature.attributes, (turn_a, turn_b))},
        }


class MatMulV2(MatrixProduct):
    """x1 x2 + bias, summed in fp32."""

    x1 = Input(_TYPES, rank=2)
    x2 = Input(like=x1, rank=2, weight=True)
    y = Output(like=x1)
    transpose_x1 = Attr(False)
    transpose_x2 = Attr(False)


class BatchMatMulV2(MatrixProduct):
    """MatMulV2 on the last two axes; the others broadcast."""

    adj_x1 = Attr(False)
    adj_x2 = Attr(False)


class Einsum(Op):
    """A sum of products in Einstein's notation."""

    x = Input(NUMBERS, many=True)
    y = Output(like=x)
    equation = Attr(kind=str)
    N = Attr(1)
    kernel_name, ulps, cube_ports = "BatchMatMulV2", 16, ("x",)

    def infer(self, x: list[Tensor]) -> Shape:
        terms, arrow, result = self.equation.replace(" ", "").replace("...", ".").partition("->")
        sizes: dict[str, Shape] = {}
        for term, tensor in zip(terms.split(","), x, strict=True):
            rest = tensor.shape
            for letter in term:
                count = tensor.rank - len(term) + 1 if letter == "." else 1
                sizes[letter] = dims.broadcast(sizes.get(letter, ()), rest[:count])
                rest = rest[count:]
        if not arrow:
            result = "".join(c for c in sorted(sizes) if c == "." or terms.count(c) == 1)
        return tuple(size for letter in result for size in sizes.get(letter, ()))

    def reference(self, x: list[Array]) -> Array:
        return np.einsum(self.equation.replace(" ", ""), *x, optimize=True)

    def lower(self, g: Emitter, x: list[Tensor]) -> Any:
        return g.Einsum(*x, equation=self.equation)

    def error_scale(self, x: list[Array]) -> Array:
        return self.reference([np.abs(term) for term in x])

    @classmethod
    def draw_case(cls, draw: CaseSampler) -> Case:
        equation = draw.choice(
            "ij,jk", "bhqd,bhkd->bhqk", "ii->i", "ij->", "...ij,j->...i", "i,j->ji"
        )
        sizes = {letter: draw.integer(1, 6) for letter in ".bdhijkq"}
        terms = equation.replace("...", "..").partition("->")[0].split(",")
        x = [draw.tensor([sizes[letter] for letter in term], special=False) for term in terms]
        return {"x": x, "equation": equation, "N": len(x)}


@imports("MatMul")
def _import_matmul(n: SourceNode) -> Any:
    return n.add(BatchMatMulV2, *n.inputs)


@imports("Gemm")
def _import_gemm(n: SourceNode) -> Any:
    def scaled(x: Tensor, factor: float) -> Tensor:
        return x if factor == 1 else n.add("Muls", x, value=factor)

    a, b, c = n.first(3)
    product = n.add(MatMulV2, a, b, transpose_x1=n.attrs["transA"], transpose_x2=n.attrs["transB"])
    y = scaled(product, n.attrs["alpha"])
    return n.add("Add", y, scaled(c, n.attrs["beta"])) if c and n.attrs["beta"] else y


@imports("Einsum")
def _import_einsum(n: SourceNode) -> Any:
    return n.add(Einsum, n.inputs, equation=n.attrs["equation"], N=len(n.inputs))
