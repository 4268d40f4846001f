"""Resizes that atc computes otherwise than ONNX specifies, or refuses."""

from typing import Any

import numpy as np
import onnx_ir as ir

from ge_emu.compiler.resizing import Resizing
from ge_emu.dialect import FLOAT32, INT64, SourceNode, Tensor, dims, holds
from ge_emu.fixes.fix import Fix
from ge_emu.fixes.kinds.new_ops import fixed
from ge_emu.fixes.pen import Pen
from ge_emu.graph import graphs, standard

_TRANSFORM = "coordinate_transformation_mode"
_MOST_WEIGHTS = 2**24


def _weights(n: SourceNode, opset: int, axis: int) -> np.ndarray:
    """[length, count]: a Resize is linear along each axis, so onnxruntime is shown an identity."""
    x, rank = n.inputs[0], n.inputs[0].rank
    length, count = fixed(x.shape[axis]), fixed(Tensor(n.node.outputs[0]).shape[axis])
    n.require(length * count <= _MOST_WEIGHTS and not n.attrs.get("extrapolation_value"))
    stated = [own % rank for own in n.attrs.get("axes", range(rank))]
    place = stated.index(axis) if axis in stated else None
    attrs = graphs.attribute_values(n.node)
    attrs.pop("axes", None)
    is_old = n.version < 11 or n.node.op_type == "Upsample"
    _, roi, scales, sizes = (None, None, *n.first(2)[1:], None) if is_old else n.first(4)
    has_sizes = sizes and not holds(lambda: sizes.size == 0)
    if attrs.pop("keep_aspect_ratio_policy", "stretch") != "stretch" and has_sizes:
        ratios = np.float32(sizes.value) / np.float32([fixed(x.shape[own]) for own in stated])
        scale = (
            ratios.min() if n.attrs["keep_aspect_ratio_policy"] == "not_larger" else ratios.max()
        )
        n.require(int(np.float32(length) * scale) == count)
        has_sizes, factors = False, [scale] * len(stated)
    elif not has_sizes:
        factors = attrs.pop("scales", None) or scales.value
    own_scales = (
        None if has_sizes else np.float32([1, 1, 1, 1 if place is None else factors[place]])
    )
    box = None
    if n.attrs.get(_TRANSFORM) == "tf_crop_and_resize":
        ends = (0, 1) if place is None else roi.value[[place, place + len(stated)]]
        box = np.float32([0, 0, 0, ends[0], 1, 1, 1, ends[1]])
    arrays = (
        [own_scales]
        if is_old
        else [box, own_scales, np.int64([1, length, 1, count]) if has_sizes else None]
    )
    if opset in (11, 12) and not is_old:  # there they cannot be left out
        arrays[:2] = (np.float32([]) if array is None else array for array in arrays[:2])
    feeds = {
        f"in{i}": array
        for i, array in enumerate([np.eye(length, dtype=FLOAT32)[None, :, None], *arrays])
        if array is not None
    }
    values = {
        name: ir.val(name, ir.DataType.from_numpy(array.dtype), array.shape)
        for name, array in feeds.items()
    }
    attrs["mode"] = n.attrs["mode"].removeprefix("bi")
    node = ir.node(n.node.op_type, [values.get(f"in{i}") for i in range(len(arrays) + 1)], attrs)
    model = standard.alone(node, {"": max(opset, 9)})
    (result,) = standard.run_anywhere(
        model, dict(zip((v.name or "" for v in model.graph.inputs), feeds.values()))
    )
    return result[0, :, 0]


def _along(g: Pen, x: Any, rank: int, axis: int, weights: np.ndarray) -> Any:
    if np.isin(weights, (0, 1)).all() and (weights.sum(0) == 1).all():
        sources = weights.argmax(0)
        return (
            x if np.array_equal(sources, range(len(weights))) else g.Gather(x, sources, axis=axis)
        )
    if axis == rank - 1:
        return g.MatMul(x, g.floats(weights))
    order = [*range(axis), *range(axis + 1, rank), axis]
    y = g.MatMul(g.transpose(x, *order), g.floats(weights))
    return g.transpose(y, *np.argsort(order).tolist())


def _nearest_at_any_size(n: SourceNode, g: Pen) -> Any:
    """ONNX's formula, in nodes that atc folds once it knows the sizes."""
    x, _, scales, sizes = n.first(4)
    transform, rounding, y = n.attrs[_TRANSFORM], n.attrs["nearest_mode"], x
    n.require(
        transform in ("asymmetric", "half_pixel", "pytorch_half_pixel") and "axes" not in n.attrs
    )
    n.require(n.attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch")
    g.dtype, has_sizes = FLOAT32, sizes and not holds(lambda: sizes.size == 0)
    for axis in range(x.rank):
        if holds(
            lambda: sizes.sizes[axis] == x.shape[axis] if has_sizes else scales.value[axis] == 1
        ):
            continue
        length = g.cast(g.length(x, axis), FLOAT32)
        count = (
            g.Gather(sizes, axis)
            if has_sizes
            else g.cast(g.Mul(length, g.Gather(scales, axis)), INT64)
        )
        scale = g.Div(g.cast(count, FLOAT32), length) if has_sizes else g.Gather(scales, axis)
        place = g.cast(g.count_to(count), FLOAT32)
        place = (
            g.Div(place, scale)
            if transform == "asymmetric"
            else g.Sub(g.Div(g.Add(place, 0.5), scale), 0.5)
        )
        if transform == "pytorch_half_pixel":
            place = g.Mul(place, g.cast(g.Greater(count, 1), FLOAT32))
        if rounding.startswith("round"):
            place = (
                g.Ceil(g.Sub(place, 0.5))
                if rounding.endswith("floor")
                else g.Floor(g.Add(place, 0.5))
            )
        else:
            place = g.Ceil(place) if rounding == "ceil" else g.Floor(place)
        y = g.Gather(y, g.cast(g.Min(g.Max(place, 0.0), g.Sub(length, 1.0)), INT64), axis=axis)
    return y


class Resize(Fix):
    """atc computes this Resize otherwise, so it is written in a way that means the same to both."""

    name, ops = "resize", ("Resize", "Upsample")
    answers = (
        *("linear-resize", "nearest-resize", "old-nearest-resize", "closed-resize"),
        *("nearest-resize-in-3d", "resize-not-planar", "trilinear-transform", "upsample-mode"),
    )

    def applies(self, n: SourceNode) -> bool:
        is_new = n.attrs.get(_TRANSFORM) == "half_pixel_symmetric"  # opset 18 has no such word
        return bool(self.answered(n.node)) or (is_new and not self.draft.chip.is_ideal)

    def apply(self, n: SourceNode, g: Pen) -> Any:
        x, y = n.inputs[0], Tensor(n.node.outputs[0])
        is_planar = x.rank in (4, 5) and "axes" not in n.attrs and n.attrs["mode"] == "linear"
        if is_planar and Resizing.of(n, self.draft.chip).workaround == "write pytorch_half_pixel":
            return g.again(**{_TRANSFORM: "pytorch_half_pixel"})
        is_cropped = n.attrs.get(_TRANSFORM) == "tf_crop_and_resize"
        axes = [
            a
            for a in range(x.rank)
            if x.shape[a] != y.shape[a] or (dims.is_static(x.shape[a]) and (a > 1 or is_cropped))
        ]
        if not dims.is_static(*(side.shape[axis] for side in (x, y) for axis in axes)):
            n.require(n.attrs["mode"] == "nearest" and n.version >= 11)
            return _nearest_at_any_size(n, g)
        n.require(x.dtype == g.dtype or n.attrs["mode"] == "nearest")
        result = x
        for axis in axes[::-1]:
            result = _along(g, result, x.rank, axis, _weights(n, g.opset, axis))
        return result
