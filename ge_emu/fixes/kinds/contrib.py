"""Spells out onnxruntime's own ops, which its optimisers write."""

from typing import Any

import onnx_ir as ir

from ge_emu.dialect import INT32, SourceNode, Tensor
from ge_emu.fixes import decompositions
from ge_emu.fixes.builder import FixBuilder
from ge_emu.fixes.fix import Fix, Replacement, Rewriter
from ge_emu.fixes.kinds.new_ops import rms_norm, rotary
from ge_emu.graph.builder import Operand

_BERTS_EPSILON = 1e-12


def _sum(g: FixBuilder, first: Operand, *others: ir.Value | Tensor | None) -> Operand:
    """Add up the operands that are there, from left to right."""
    total = first
    for other in others:
        if other is not None:
            total = g.Add(total, other)
    return total


def _gelu(n: SourceNode, g: FixBuilder) -> Replacement:
    """Write Gelu, BiasGelu or FastGelu. The last two may add a bias first."""
    x, bias = n.first(2)
    return decompositions.gelu(g, _sum(g, x, bias), is_tanh=n.node.op_type == "FastGelu")


def _quick_gelu(n: SourceNode, g: FixBuilder) -> Replacement:
    (x,) = n.inputs
    return g.Mul(x, g.Sigmoid(g.Mul(x, n.attrs.get("alpha", 1.702))))


def _skip_layer_norm(n: SourceNode, g: FixBuilder) -> Replacement:
    x, skip, gamma, beta, bias = n.first(5)
    total = _sum(g, x, bias, skip)  # the bias first, which then goes into the product before it
    epsilon = n.attrs.get("epsilon", _BERTS_EPSILON)
    return [decompositions.layer_norm(g, total, gamma, beta, epsilon), None, None, total]


def _skip_rms_norm(n: SourceNode, g: FixBuilder) -> Replacement:
    x, skip, gamma, bias = n.first(4)
    total = _sum(g, x, bias, skip)
    epsilon = n.attrs.get("epsilon", _BERTS_EPSILON)
    return [decompositions.rms_norm(g, total, gamma, [-1], epsilon), None, None, total]


def _embed_norm(n: SourceNode, g: FixBuilder) -> Replacement:
    ids, segments, word_table, position_table, segment_table, gamma, beta, mask, positions = (
        n.first(9)
    )
    if positions is None:
        positions = g.count_to(g.length(ids, 1))
    by_word = g.Gather(word_table, ids)
    by_position = g.Gather(position_table, positions)
    by_segment = g.Gather(segment_table, segments) if segments else None
    total = _sum(g, by_word, by_position, by_segment)
    counted = g.cast(mask, INT32) if mask else g.Sub(ids, ids)  # with no mask, the lengths are 0
    lengths = g.reduce("ReduceSum", counted, [1], keepdims=0)
    epsilon = n.attrs.get("epsilon", _BERTS_EPSILON)
    return [decompositions.layer_norm(g, total, gamma, beta, epsilon), lengths, total]


def _group_norm(n: SourceNode, g: FixBuilder) -> Replacement:
    x, gamma, beta = n.inputs
    is_channels_last = n.attrs.get("channels_last", 1)
    if is_channels_last:
        x = g.transpose(x, 0, 3, 1, 2)
    gamma = g.cast(gamma, g.dtype)
    beta = g.cast(beta, g.dtype)
    epsilon = n.attrs.get("epsilon", 1e-5)
    y = decompositions.group_norm(g, x, 4, n.attrs["groups"], gamma, beta, epsilon)
    if n.attrs["activation"]:  # SiLU
        y = g.Mul(y, g.Sigmoid(y))
    return g.transpose(y, 0, 2, 3, 1) if is_channels_last else y


def _activated(n: SourceNode, g: FixBuilder, x: Operand, parameters: list[float]) -> Operand:
    """Apply the activation that a fused op names, if it names one."""
    activation = n.attrs.get("activation")
    if not activation:
        return x
    if activation == "Clip":
        return g.clip(x, *parameters)
    return g.node(activation, [x], dict(zip(("alpha", "beta"), parameters)))


def _plain_attributes(n: SourceNode) -> dict[str, Any]:
    return {name: value for name, value in n.attrs.items() if not name.startswith("activation")}


def _fused_conv(n: SourceNode, g: FixBuilder) -> Replacement:
    x, w, bias, residual = n.first(4)
    y = _sum(g, g.Conv(x, w, bias, **_plain_attributes(n)), residual)
    return _activated(n, g, y, list(n.attrs.get("activation_params", ())))


def _fused_gemm(n: SourceNode, g: FixBuilder) -> Replacement:
    names = ("activation_alpha", "activation_beta")
    y = g.Gemm(*n.inputs, **_plain_attributes(n))
    return _activated(n, g, y, [n.attrs[name] for name in names if name in n.attrs])


def _fused_matmul(n: SourceNode, g: FixBuilder) -> Replacement:
    def transposed(x: Tensor, letter: str) -> Operand:
        swaps_last_two = n.attrs.get(f"trans{letter}")
        moves_first_axis = n.attrs.get(f"transBatch{letter}")
        if not (swaps_last_two or moves_first_axis) or x.rank < 2:
            return x
        order = [*range(1, x.rank - 1), 0, x.rank - 1] if moves_first_axis else list(range(x.rank))
        if swaps_last_two:
            order[-2:] = order[-1], order[-2]
        return g.transpose(x, *order)

    a = transposed(n.inputs[0], "A")
    b = transposed(n.inputs[1], "B")
    alpha = n.attrs.get("alpha", 1.0)
    if abs(alpha) < 1:  # ahead of the product, which then cannot overflow
        return g.MatMul(g.Mul(a, alpha), b)
    return g.MatMul(a, b) if alpha == 1 else g.Mul(g.MatMul(a, b), alpha)


def _rotary(n: SourceNode, g: FixBuilder) -> Replacement:
    x, positions, cos, sin = n.inputs
    n.require(n.attrs.get("scale", 1) == 1 and not n.attrs.get("is_packed_batching"))
    if positions.rank < 2:  # it then holds the first position alone
        positions = g.unsqueeze(g.Add(g.count_to(g.length(x, x.rank - 2)), positions), 0)
    return rotary(n, g, x, cos, sin, positions)


# Of the domain com.microsoft. rules/model_file.py names this fix for the same ops.
_REWRITERS: dict[str, Rewriter] = {
    "Gelu": _gelu,
    "BiasGelu": _gelu,
    "FastGelu": _gelu,
    "QuickGelu": _quick_gelu,
    "SkipLayerNormalization": _skip_layer_norm,
    "SkipSimplifiedLayerNormalization": _skip_rms_norm,
    "EmbedLayerNormalization": _embed_norm,
    "GroupNorm": _group_norm,
    "FusedConv": _fused_conv,
    "FusedGemm": _fused_gemm,
    "FusedMatMul": _fused_matmul,
    "RotaryEmbedding": _rotary,
}
# onnxruntime has these in the standard domain.
_UNPREFIXED: dict[str, Rewriter] = {
    "SimplifiedLayerNormalization": rms_norm,
}


class Contrib(Fix):
    """atc has no parser for onnxruntime's own ops, so they are spelt out."""

    name = "contrib-ops"

    def apply(self, n: SourceNode, g: FixBuilder) -> Replacement:
        rewriters = _REWRITERS if n.node.domain else _UNPREFIXED
        return rewriters[n.node.op_type](n, g)
