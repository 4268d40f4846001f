"""Spells out STFT and DFT as products with a table of cosines and sines."""

import math

import numpy as np
import onnx_ir as ir

from ge_emu.dialect import SourceNode, Tensor, dims, holds
from ge_emu.fixes.builder import END, FixBuilder
from ge_emu.fixes.fix import Replacement, fixed, rewrite
from ge_emu.graph.builder import Operand

_LARGEST_TABLE = 2**27  # elements: 5792 complex points, or 8192 real ones
_MOST_TAPS = 255  # of a filter that every chip's fast Conv2D takes


def _turns(length: int, points: int, bins: int) -> tuple[np.ndarray, np.ndarray]:
    """The cosine and the sine of 2 pi point bin / length, each as [points, bins]."""
    angles = 2 * np.pi * np.arange(length) / length
    # A real signal's first bin must have no imaginary part at all, or its phase could turn over.
    cos, sin = np.round([np.cos(angles), np.sin(angles)], 14).astype(np.float32)
    steps = np.outer(np.arange(points), np.arange(bins)) % length
    return cos[steps], sin[steps]


def _table(length: int, points: int, parts: int, bins: int, is_inverse: bool = False) -> np.ndarray:
    """What each part of each point adds to each bin's two parts: [points, parts, bins, 2]."""
    cos, sin = _turns(length, points, bins)
    if not is_inverse:
        sin = 0 - sin
    rows = [np.stack([cos, sin], -1)]
    if parts == 2:
        rows.append(np.stack([0 - sin, cos], -1))
    table = np.stack(rows, 1)
    # The cube sums in fp32 but rounds its result, which would overflow before a later division.
    return table / np.float32(length) if is_inverse else table


def _table_to_real(length: int, points: int) -> np.ndarray:
    """The table from half a spectrum back to a real signal: [points, 2, length, 1]."""
    table = _table(length, points, 2, length, is_inverse=True)[..., :1]
    table[1 : (length + 1) // 2] *= 2  # each of these also stands for its mirror image
    return table


def _dft(n: SourceNode, g: FixBuilder) -> Replacement:
    x, given_length, given_axis = n.first(3)
    axis = (given_axis.one_int if given_axis else n.attrs.get("axis", -2)) % x.rank
    parts = fixed(x.shape[-1])
    is_inverse = bool(n.attrs["inverse"])
    is_to_real = is_inverse and bool(n.attrs["onesided"])
    if given_length:
        length = given_length.one_int
    else:
        length = 2 * (fixed(x.shape[axis]) - 1) if is_to_real else fixed(x.shape[axis])
    half = length // 2 + 1
    points = half if is_to_real else length
    bins = half if n.attrs["onesided"] and not is_inverse else length
    n.require(0 < points * parts * bins * 2 <= _LARGEST_TABLE and (parts == 2 or not is_to_real))

    size = x.shape[axis]
    signal: Operand = x
    if dims.is_static(size):
        points = min(points, fixed(size))  # the zeros that fill a short signal up add nothing
    else:
        signal = g.pad(signal, [(0, points if a == axis else 0) for a in range(x.rank)])
    if not holds(lambda: size == points):
        signal = g.slice(signal, 0, points, axis)
    if is_to_real:
        table = _table_to_real(length, points)
    else:
        table = _table(length, points, parts, bins, is_inverse)

    others = [a for a in range(x.rank - 1) if a != axis]
    order = [*others, axis, x.rank - 1]
    is_moved = order != sorted(order)
    if is_moved:
        signal = g.transpose(signal, *order)
    kept = [0] * len(others)
    rows = g.Reshape(signal, [*kept, points * parts])
    product = g.MatMul(rows, g.floats(table.reshape(points * parts, -1)))
    y = g.Reshape(product, [*kept, *table.shape[2:]])
    return g.transpose(y, *np.argsort(order).tolist()) if is_moved else y


def _in_hops(g: FixBuilder, x: Tensor, hop_size: int, spare: int) -> ir.Value:
    """Write a signal with `spare` more zeros as [batch, hop_size, hops], without any short hop."""
    flat = g.pad(g.Reshape(x, [0, -1]), [(0, 0), (0, spare)])
    end: Operand
    if dims.is_static(*x.shape[1:]):
        end = (math.prod(map(fixed, x.shape[1:])) + spare) // hop_size * hop_size
    else:
        end = g.Mul(g.Div(g.sizes(flat, 1, 2), hop_size), hop_size)
    hops = g.Reshape(g.slice(flat, 0, end, axis=1), [0, -1, hop_size])
    return g.transpose(hops, 0, 2, 1)


def _as_filters(table: np.ndarray, hop_size: int) -> np.ndarray:
    """A table of [numbers of a frame, outputs] as a Conv's [outputs, hop_size, taps]."""
    padded = np.pad(table, [(0, -len(table) % hop_size), (0, 0)])
    return padded.reshape(-1, hop_size, table.shape[1]).transpose(2, 1, 0)


def _stft(n: SourceNode, g: FixBuilder) -> Replacement:
    """Write a Conv that has each place within a hop as a channel.

    Its stride is then 1 and its filter short. One over the plain signal would pass a chip's limits.
    """
    x, step, window, given_length = n.first(4)
    parts = fixed(x.shape[2]) if x.rank == 3 else 1  # PyTorch leaves the last axis out
    n.require(window or given_length)
    is_length_known = given_length and holds(lambda: given_length.one_int)
    length = given_length.one_int if is_length_known or not window else fixed(window.shape[0])
    bins = length // 2 + 1 if n.attrs["onesided"] else length
    hop_size = step.one_int * parts
    n.require(hop_size > 0 and 0 < max(length * parts, hop_size) * bins * 2 <= _LARGEST_TABLE)

    table = _table(length, length, parts, bins)
    is_window_known = window is not None and holds(lambda: window.value is not None)
    if is_window_known:
        table *= window.value.astype(np.float32).reshape(-1, 1, 1, 1)
    filters = _as_filters(table.reshape(length * parts, 2 * bins), hop_size)
    # The window's place for each weight, if the model computes its window.
    places = _as_filters(np.arange(length).repeat(parts)[:, None], hop_size)
    taps = filters.shape[2]
    hops = _in_hops(g, x, hop_size, spare=taps * hop_size - length * parts)

    total = None
    for first in range(0, taps, _MOST_TAPS):
        last = min(first + _MOST_TAPS, taps)
        weights: Operand = g.floats(filters[..., first:last])
        if window and not is_window_known:
            weights = g.Mul(weights, g.Gather(window, places[..., first:last]))
        shifted = hops if taps <= _MOST_TAPS else g.slice(hops, first, last - taps or END, axis=2)
        sums = g.Conv(shifted, weights, kernel_shape=[last - first])
        total = sums if total is None else g.Add(total, sums)
    assert total is not None
    return g.Reshape(g.transpose(total, 0, 2, 1), [0, 0, bins, 2])


@rewrite("fourier")
def _fourier(n: SourceNode, g: FixBuilder) -> Replacement:
    """atc has no parser for STFT and DFT, so they become a Conv and a MatMul."""
    return _stft(n, g) if n.node.op_type == "STFT" else _dft(n, g)
