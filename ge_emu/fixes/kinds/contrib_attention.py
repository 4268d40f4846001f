"""onnxruntime's own attention ops."""

from typing import Any

import numpy as np

from ge_emu.dialect import INT32, SourceNode, Tensor, holds
from ge_emu.fixes import spellings
from ge_emu.fixes.fix import Fix
from ge_emu.fixes.kinds.contrib import MICROSOFT
from ge_emu.fixes.kinds.new_ops import fixed
from ge_emu.fixes.pen import Pen


def _padding(n: SourceNode, g: Pen, mask: Tensor | None, keys: Any) -> Any:
    """A mask has each sample's length, a flag for each key, or one for each query and key."""
    if mask is None:
        return None
    n.require(mask.rank < 4)
    if mask.rank == 1:  # the samples' ends, and perhaps their starts after those
        batch, places = g.sizes(keys, 0, 1), g.cast(g.count_to(g.length(keys, 2)), INT32)
        n.require(not holds(lambda: mask.shape[0] == 3 * n.inputs[0].shape[0] + 2))
        starts = g.slice(g.join(mask, g.Sub(mask, mask)), batch, g.Mul(batch, 2))
        is_early = g.Less(places, g.unsqueeze(starts, 1))
        is_hidden = g.Or(is_early, g.Not(g.Less(places, g.unsqueeze(g.slice(mask, 0, batch), 1))))
    else:
        is_hidden = spellings.unseen(g, mask)
    is_hidden = g.unsqueeze(is_hidden, 1) if mask.rank == 3 else g.unsqueeze(is_hidden, 1, 2)
    return spellings.hiding(g, is_hidden, n.attrs.get("mask_filter_value", -10000.0))


def _attended(
    n: SourceNode, g: Pen, q: Any, k: Any, v: Any, size: int, mask: Any, bias: Any, past: Any
) -> Any:
    is_causal = n.attrs.get("unidirectional")
    causal = spellings.hiding(g, spellings.ahead(g, q, k, past)) if is_causal else None
    biases = [bias, _padding(n, g, mask, k), causal]
    weights, values = spellings.attend(g, q, k, v, n.attrs.get("scale") or size**-0.5, biases)
    return spellings.join_heads(g, g.MatMul(weights, values))


def _pieces(g: Pen, weights: Tensor | None, sizes: list[int]) -> list[Any]:
    """Along the last axis."""
    if weights is None:
        return [None] * len(sizes)
    if holds(lambda: weights.value.size):
        return [
            np.ascontiguousarray(part)
            for part in np.split(weights.value, np.cumsum(sizes[:-1]), -1)
        ]
    return g.split(weights, sizes, weights.rank - 1)


def _attention(n: SourceNode, g: Pen) -> Any:
    x, weights, bias, mask, past, attention_bias = n.first(6)
    n.require(not (n.attrs.get("do_rotary") or n.attrs.get("past_present_share_buffer")))
    sizes = list(n.attrs.get("qkv_hidden_sizes") or [fixed(weights.shape[1]) // 3] * 3)
    heads, parts = n.attrs["num_heads"], zip(_pieces(g, weights, sizes), _pieces(g, bias, sizes))
    products = (g.MatMul(x, w) if b is None else g.Add(g.MatMul(x, w), b) for w, b in parts)
    q, k, v = (spellings.split_heads(g, product, heads) for product in products)
    if past:
        past, past_value = g.Gather(past, 0), g.Gather(past, 1)
        k, v = g.join(past, k, axis=2), g.join(past_value, v, axis=2)
    y = _attended(n, g, q, k, v, sizes[0] // heads, mask, attention_bias, past)
    return [y, g.join(g.unsqueeze(k, 0), g.unsqueeze(v, 0))]


def _multi_head(n: SourceNode, g: Pen) -> Any:
    q, k, v, bias, mask, attention_bias, past_key, past_value, *others = n.first(10)
    n.require(k and v and q.rank == 3 and k.rank in (3, 4) and not any(others))
    heads, width = n.attrs["num_heads"], fixed(q.shape[2])
    biases = _pieces(g, bias, [width, width, fixed(bias.shape[0]) - 2 * width if bias else 0])
    q, k, v = (
        x if x.rank == 4 else spellings.split_heads(g, x if b is None else g.Add(x, b), heads)
        for x, b in zip((q, k, v), biases)
    )
    if past_key:
        k, v = g.join(past_key, k, axis=2), g.join(past_value, v, axis=2)
    return [_attended(n, g, q, k, v, width // heads, mask, attention_bias, past_key), k, v]


class ContribAttention(Fix):
    """onnxruntime's attention ops are spelt out. A query that sees no key gives other numbers."""

    name, exact, ops = "contrib-attention", False, ("Attention", "MultiHeadAttention")
    answers = tuple(f"no-parser {MICROSOFT}::{op}" for op in ops)

    def apply(self, n: SourceNode, g: Pen) -> Any:
        return (_attention if n.node.op_type == "Attention" else _multi_head)(n, g)


class GroupQueryAttention(Fix):
    """GroupQueryAttention is spelt out, for a cache that holds the past tokens and no padding."""

    name, exact, ops = "group-query-attention", False, ("GroupQueryAttention",)
    answers = (f"no-parser {MICROSOFT}::GroupQueryAttention",)

    def apply(self, n: SourceNode, g: Pen) -> Any:
        q, k, v, past_key, past_value, _, _, cos, sin, positions, bias, *others = n.first(17)
        n.require(
            not any(others) and n.attrs.get("smooth_softmax", -1) < 1 and n.attrs.get("causal", 1)
        )
        heads = n.attrs["num_heads"], n.attrs["kv_num_heads"]
        counts = [*heads, heads[1]]
        size = fixed(q.shape[2]) // (heads[0] if k else sum(counts))
        parts = (q, k, v) if k else g.split(q, [count * size for count in counts], 2)
        q, k, v = (spellings.split_heads(g, x, count) for x, count in zip(parts, counts))
        if n.attrs.get("do_rotary"):
            if not positions:
                own = g.count_to(g.length(q, 2))
                positions = g.unsqueeze(g.Add(own, g.length(past_key, 2)) if past_key else own, 0)
            turned, is_interleaved = 2 * fixed(cos.shape[1]), n.attrs.get("rotary_interleaved")
            cos, sin = (g.Gather(table, positions) for table in (cos, sin))
            q, k = (spellings.rotate(g, x, size, cos, sin, turned, is_interleaved) for x in (q, k))
        if past_key:
            k, v = g.join(past_key, k, axis=2), g.join(past_value, v, axis=2)
        causal = spellings.ahead(g, q, k, past_key, n.attrs.get("local_window_size", -1))
        biases, scale = [bias, spellings.hiding(g, causal)], n.attrs.get("scale") or size**-0.5
        weights, values = spellings.attend(
            g, q, k, v, scale, biases, heads, n.attrs.get("softcap", 0.0)
        )
        return [spellings.join_heads(g, g.MatMul(weights, values)), k, v]
