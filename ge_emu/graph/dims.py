"""Sizes that may be symbolic. A Dim is an int or a sympy expression, so plain arithmetic works."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import onnx_ir as ir
import sympy

from ge_emu.base.errors import GeError

Dim = Any
Shape = tuple[Dim, ...]


class _Formula(ir.SymbolicDim):
    """Keeps the expression beside its text: exporters' dim names do not all parse."""

    __slots__ = ("expression",)

    def __init__(self, expression: Dim) -> None:
        super().__init__(str(expression))
        self.expression = expression


_formula = functools.lru_cache(maxsize=4096)(_Formula)


@functools.lru_cache(maxsize=4096)
def symbol(name: str) -> Dim:
    return sympy.Symbol(name, integer=True, nonnegative=True)


def unknown() -> Dim:
    """A size equal to no other."""
    return sympy.Dummy(integer=True, nonnegative=True)


def unknown_shape(rank: int) -> Shape:
    return tuple(unknown() for _ in range(rank))


def simple(dim: Dim) -> Dim:
    if type(dim) is int:
        return dim
    if dim is None:
        return unknown()
    return dim if isinstance(dim, sympy.Expr) and not dim.is_Integer else int(dim)


def is_static(*dims: Dim) -> bool:
    return all(isinstance(simple(dim), int) for dim in dims)


def from_ir(shape: ir.Shape) -> Shape:
    def convert(dim: int | ir.SymbolicDim) -> Dim:
        if isinstance(dim, int):
            return dim
        if isinstance(dim, _Formula):
            return dim.expression
        return unknown() if dim.value is None else symbol(dim.value)

    return tuple(map(convert, shape))


def to_ir(shape: Iterable[Dim], owner: str | None = None) -> ir.Shape:
    """Unknown sizes are named after `owner`, so later nodes can tell that they are the same."""

    def convert(axis: int, dim: Dim) -> int | ir.SymbolicDim:
        if isinstance(dim, int):
            return dim
        if dim.has(sympy.Dummy):
            return ir.SymbolicDim(f"{owner}[{axis}]" if owner else None)
        return _formula(dim)

    return ir.Shape([convert(axis, simple(dim)) for axis, dim in enumerate(shape)])


def unnamed(shape: ir.Shape | None) -> ir.Shape | None:
    """For onnxruntime, which would trust that sizes with one name are equal."""
    return shape and ir.Shape([size if isinstance(size, int) else None for size in shape])


def show(shape: Iterable[Dim]) -> str:
    return "[" + ", ".join("?" if str(dim)[0] == "_" else str(dim) for dim in shape) + "]"


def differ(a: Dim, b: Dim) -> bool:
    """True only where the sizes are certain to be different."""
    return is_static(a, b) and a != b


def conflict(a: Sequence[Dim], b: Sequence[Dim]) -> bool:
    return len(a) != len(b) or any(map(differ, a, b))


def check_same(a: Sequence[Dim], b: Sequence[Dim], what: str) -> None:
    if conflict(a, b):
        raise GeError(f"{what}: {show(a)} does not match {show(b)}")


def ceil_div(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


def axis_index(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise GeError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def axis_indices(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    return tuple(sorted({axis_index(axis, rank) for axis in axes}))


def with_dim(shape: Sequence[Dim], axis: int, *dims: Dim) -> Shape:
    """The shape with one axis replaced by `dims`."""
    axis = axis_index(axis, len(shape))
    return (*shape[:axis], *dims, *shape[axis + 1 :])


def aligned(shape: Sequence[Dim], rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + tuple(shape)


def broadcast(*shapes: Sequence[Dim]) -> Shape:
    rank = max(map(len, shapes))
    result = []
    for dims in zip(*(aligned(shape, rank) for shape in shapes)):
        sizes = {simple(dim) for dim in dims} - {1}
        fixed = {size for size in sizes if isinstance(size, int)}
        if len(fixed) > 1:
            raise GeError(f"shapes {' and '.join(map(show, shapes))} do not broadcast")
        choices = fixed or sizes or {1}
        result.append(choices.pop() if len(choices) == 1 else unknown())
    return tuple(result)
