"""Huawei's own ops that pool the features inside boxes."""

import itertools

import numpy as np
import onnx_ir as ir

from ge_emu.dialect import (
    CARRIED,
    FLOAT32,
    INT64,
    UNCOUNTED,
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
    Role,
    Shape,
    SourceNode,
    Tensor,
    Unknown,
    dims,
    imports_huawei,
)
from ge_emu.op_defs.detection import ROIAlign, check_pooled_sizes
from ge_emu.op_defs.huawei_ops import HuaweiOp, import_huawei


class RoiExtractor(HuaweiOp):
    """ROIAlign of each box (sample, x1, y1, x2, y2), on the level that suits its size."""

    features = Input(CARRIED, rank=4, many=True)
    rois = Input(like=features, rank=2)
    y = Output(like=rois)
    finest_scale = Attr(56)
    spatial_scale = Attr([1 / 4, 1 / 8, 1 / 16, 1 / 32])
    pooled_height = Attr(7)
    pooled_width = Attr(7)
    sample_num = Attr(0)
    pool_mode = Attr("avg", choices=("avg",))
    aligned = Attr(True)
    ulps = 64
    role = Role.ARITHMETIC
    instructions = UNCOUNTED
    unmodelled = {"roi_scale_factor": 0.0}
    unmodelled_inputs = ("index",)

    def infer(self, features: list[Tensor], rois: Tensor) -> Shape:
        if not 0 < len(features) <= len(self.spatial_scale):
            raise GeError(f"spatial_scale needs an entry for each of {len(features)} feature maps")
        check_pooled_sizes(self)
        dims.check_same(rois.shape[1:], (5,), "the last axis of rois")
        for level in features:
            dims.check_same(level.shape[:2], features[0].shape[:2], "the maps' first two axes")
        return rois.shape[0], features[0].shape[1], self.pooled_height, self.pooled_width

    def _align(self, level: int) -> ROIAlign:
        """The ROIAlign for one level of the pyramid."""
        attrs = {name: self.attrs[name] for name in ("pooled_height", "pooled_width", "sample_num")}
        return ROIAlign(
            attrs
            | {
                "spatial_scale": self.spatial_scale[level],
                "half_pixel": self.aligned,
                "roi_end_mode": 0,
            }
        )

    def reference(self, features: list[Array], rois: Array) -> Array:
        y = np.zeros((len(rois), features[0].shape[1], self.pooled_height, self.pooled_width))
        sides = np.sqrt(((rois[:, 3] - rois[:, 1]) * (rois[:, 4] - rois[:, 2])).clip(0))
        tops = self.finest_scale * 2.0 ** np.arange(1, len(features))
        levels = np.searchsorted(tops, sides)
        for level, feature in enumerate(features):
            boxes = rois[levels == level]
            y[levels == level] = self._align(level).reference(
                feature, boxes[:, 1:], boxes[:, 0].astype(int)
            )
        return y

    def lower(self, g: Emitter, features: list[Tensor], rois: Tensor) -> Lowered:
        samples, x1, y1, x2, y2 = (g.Gather(rois, column, axis=1) for column in range(5))
        area = g.Unsqueeze(g.Mul(g.Sub(x2, x1), g.Sub(y2, y1)), [1])
        tops = (self.finest_scale * 2.0 ** np.arange(1, len(features) + 1)) ** 2
        tops[-1] = np.inf
        levels = g.ReduceSum(g.cast(g.Greater(area, tops.astype(FLOAT32)), INT64), [1], keepdims=0)
        pooled = [self.pooled_height, self.pooled_width]
        y = g.Expand(0.0, g.join(g.sizes(rois, 0, 1), g.sizes(features[0], 1, 2), pooled))
        for level, feature in enumerate(features):
            rows = g.Reshape(g.NonZero(g.Equal(levels, level)), [-1])
            corners = g.Slice(g.Gather(rois, rows), [1], [5], [1])
            aligned = self._align(level).lower(
                g, feature, corners, g.cast(g.Gather(samples, rows), INT64)
            )
            y = g.ScatterND(y, g.Unsqueeze(rows, [1]), aligned)
        return y

    def error_scale(self, features: list[Array], rois: Array) -> float:
        return max(np.abs(level).max() for level in features)

    @classmethod
    def draw_case(cls, draw: CaseSampler) -> Case:
        count = draw.integer(0, 6)
        channels = draw.size()
        levels = draw.integer(1, 3)
        corners = draw.rng.integers(0, 24, (count, 2)) / 2
        sides = draw.rng.integers(1, 40, (count, 2)) / 2
        samples = draw.rng.integers(0, 2, (count, 1))
        sizes = [[2, channels, 16 >> level, 17 >> level] for level in range(levels)]
        return {
            "features": [draw.tensor(shape, special=False) for shape in sizes],
            "rois": np.hstack([samples, corners, corners + sides]).astype(draw.dtype),
            "finest_scale": 3,
            "spatial_scale": [0.5, 0.25, 0.125],
            "pooled_height": draw.choice(1, 2, 4),
            "pooled_width": draw.choice(1, 2, 4),
            "sample_num": draw.integer(0, 2),
            "aligned": draw.flag(),
        }


class PSROIPoolingV2(HuaweiOp):
    """R-FCN's position-sensitive mean. `rois` is [samples, 5, boxes]: sample, x1, y1, x2, y2.

    Corners are rounded to whole pixels, and the far one counts as inside. Each bin is the mean of
    the feature pixels that it touches, in a separate channel.
    """

    x = Input(CARRIED, rank=4)
    rois = Input(like=x, rank=3)
    y = Output(like=x)
    spatial_scale = Attr(kind=float)
    output_dim = Attr(kind=int)
    group_size = Attr(kind=int)
    ulps = 64
    role = Role.ARITHMETIC
    instructions = UNCOUNTED

    def infer(self, x: Tensor, rois: Tensor) -> Shape:
        dims.check_same(x.shape[1:2], (self.output_dim * self.group_size**2,), "the channels")
        dims.check_same(rois.shape[1:2], (5,), "the second axis of rois")
        return rois.shape[0] * rois.shape[2], self.output_dim, self.group_size, self.group_size

    def _bins(self, near: float, far: float, size: int) -> list[slice]:
        """The pixels of each bin along one axis.

        The edges are in fp32, which decides on which side of a pixel's edge they fall.
        """
        scale = np.float32(self.spatial_scale)
        start = np.float32(round(near)) * scale
        end = np.float32(round(far) + 1) * scale
        step = max(end - start, np.float32(0.1)) / np.float32(self.group_size)
        edges = (np.arange(self.group_size + 1, dtype=np.float32) * step + start).clip(0, size)
        return [slice(int(np.floor(a)), int(np.ceil(b))) for a, b in itertools.pairwise(edges)]

    def reference(self, x: Array, rois: Array) -> Array:
        side = self.group_size
        boxes = rois.transpose(0, 2, 1).reshape(-1, 5)
        maps = x.reshape(len(x), self.output_dim, side, side, *x.shape[2:])
        y = np.zeros((len(boxes), self.output_dim, side, side))
        for box, (sample, x1, y1, x2, y2) in enumerate(boxes):
            rows = self._bins(y1, y2, x.shape[2])
            columns = self._bins(x1, x2, x.shape[3])
            for i, j in np.ndindex(side, side):
                cell = maps[round(sample), :, i, j, rows[i], columns[j]]
                y[box, :, i, j] = cell.mean((1, 2)) if cell.size else 0
        return y

    def _shares(self, g: Emitter, near: ir.Value, far: ir.Value, size: ir.Value) -> ir.Value:
        """Write how much each pixel along one axis counts in each bin, as [boxes, bins, size]."""
        start = g.Mul(near, self.spatial_scale)
        end = g.Mul(g.Add(far, 1.0), self.spatial_scale)
        step = g.Div(g.Max(g.Sub(end, start), 0.1), float(self.group_size))
        bins = np.arange(self.group_size, dtype=np.float32)[:, None]
        first, last = (g.Add(g.Mul(bins + ahead, step), start) for ahead in (0, 1))
        pixels = g.cast(g.Range(0, size, 1), FLOAT32)
        is_inside = g.And(g.GreaterOrEqual(pixels, g.Floor(first)), g.Less(pixels, g.Ceil(last)))
        ones = g.cast(is_inside, FLOAT32)
        return g.Div(ones, g.Max(g.ReduceSum(ones, [2]), 1.0))

    def lower(self, g: Emitter, x: Tensor, rois: Tensor) -> Lowered:
        if 0 in rois.shape:  # onnxruntime's Einsum ends the process
            raise Unknown
        boxes = g.Reshape(g.Round(g.Transpose(rois, perm=[0, 2, 1])), [-1, 5, 1, 1])
        sample, x1, y1, x2, y2 = (g.Gather(boxes, column, axis=1) for column in range(5))
        batch, height, width = (g.Gather(g.Shape(x), axis) for axis in (0, 2, 3))
        samples = g.Reshape(g.cast(g.Range(0, batch, 1), FLOAT32), [-1, 1, 1])
        is_in_sample = g.cast(g.Equal(g.Unsqueeze(sample, [1]), samples), FLOAT32)
        rows = g.Mul(is_in_sample, g.Unsqueeze(self._shares(g, y1, y2, height), [1]))
        grid = [0, self.output_dim, self.group_size, self.group_size]
        maps = g.Reshape(x, g.join(grid, g.sizes(x, 2)))
        strips = g.Einsum(maps, rows, equation="ndijhw,rnih->rdijw")
        return g.Einsum(strips, self._shares(g, x1, x2, width), equation="rdijw,rjw->rdij")

    def error_scale(self, x: Array, rois: Array) -> float:
        return np.abs(x).max()

    @classmethod
    def draw_case(cls, draw: CaseSampler) -> Case:
        batch = draw.integer(1, 2)
        count, side, depth = draw.integers(3, 1, 4)
        corners = draw.rng.integers(-8, 60, (batch, 2, count)) / 4
        sides = draw.rng.integers(0, 50, corners.shape) / 4
        samples = np.broadcast_to(np.arange(batch)[:, None, None], (batch, 1, count))
        return {
            "x": draw.tensor([batch, depth * side**2, 7, 9], special=False),
            "rois": np.concatenate([samples, corners, corners + sides], 1).astype(draw.dtype),
            "spatial_scale": draw.choice(0.25, 0.5, 1.0),
            "output_dim": depth,
            "group_size": side,
        }


@imports_huawei("RoiExtractor")
def _import_roi_extractor(n: SourceNode) -> Imported:
    return import_huawei(RoiExtractor, n)


@imports_huawei("PSROIPooling")
def _import_position_sensitive_pool(n: SourceNode) -> Imported:
    return import_huawei(PSROIPoolingV2, n)
