"""Huawei's own ops that decode and select a detector's boxes."""

import numpy as np
import onnx_ir as ir

from ge_emu.chips.catalogue import Chip
from ge_emu.dialect import (
    CARRIED,
    FLOAT16,
    FLOAT32,
    INT32,
    INT64,
    UNCOUNTED,
    Array,
    Attr,
    Attrs,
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
    dims,
    holds,
    imports_huawei,
)
from ge_emu.graph.dtypes import store
from ge_emu.op_defs.detection import suppress
from ge_emu.op_defs.huawei_ops import HuaweiOp, import_huawei

# Only the best so many boxes of a class are looked at. The number varies a little with the chip.
_CANDIDATES = 4000
_TENTH = float(np.float16(0.1))
_NO_SCORE = np.float32(-np.inf)


class BatchMultiClassNonMaxSuppression(HuaweiOp):
    """For each sample, the best `max_total_size` boxes of all classes, each class suppressed alone.

    `boxes` has corners, for each class or for all. Unused rows are 0. With `scaled_down`, the
    boxes go through fp16 at a tenth of their size.
    """

    boxes = Input(CARRIED, rank=4)
    scores = Input(like=boxes, rank=3)
    nmsed_boxes = Output(like=boxes)
    nmsed_scores = Output(like=boxes)
    nmsed_classes = Output(like=boxes)
    nmsed_num = Output(INT32)
    score_threshold = Attr(kind=float)
    iou_threshold = Attr(kind=float)
    max_size_per_class = Attr(kind=int)
    max_total_size = Attr(kind=int)
    scaled_down = Attr(False)
    role = Role.ARITHMETIC
    instructions = UNCOUNTED
    unmodelled = {"change_coordinate_frame": False, "transpose_box": False, "image_size": []}
    unmodelled_inputs = ("clip_window", "num_valid_boxes")

    def infer(self, boxes: Tensor, scores: Tensor) -> list[Shape]:
        batch, count, classes = scores.shape
        dims.check_same(
            boxes.shape, (batch, count, 1 if boxes.shape[2] == 1 else classes, 4), "boxes"
        )
        if min(self.max_size_per_class, self.max_total_size) < 1:
            raise GeError("max_size_per_class and max_total_size must be 1 or more")
        rows = batch, self.max_total_size
        return [(*rows, 4), rows, rows, (batch,)]

    def reference(self, boxes: Array, scores: Array) -> list[Array]:
        batch, count, classes = scores.shape
        total = self.max_total_size
        if self.scaled_down:
            boxes = store(boxes * _TENTH, FLOAT16).astype(np.float64)
        boxes = np.broadcast_to(boxes, (batch, count, classes, 4))
        rows = np.zeros((batch, total, 6))
        counts = np.zeros(batch, int)
        for sample in range(batch):
            found = []
            for label in range(classes):
                best = np.argsort(-scores[sample, :, label], kind="stable")[:_CANDIDATES]
                corners = boxes[sample, best, label]
                score = scores[sample, best, label]
                limits = self.max_size_per_class, self.iou_threshold, self.score_threshold
                found += [(*corners[i], score[i], label) for i in suppress(corners, score, *limits)]
            found = sorted(found, key=lambda row: -row[4])[:total]
            rows[sample, : len(found)] = np.reshape(found, (-1, 6))
            counts[sample] = len(found)
        return [rows[..., :4] * (10 if self.scaled_down else 1), rows[..., 4], rows[..., 5], counts]

    def _surviving_scores(
        self, g: Emitter, by_class: ir.Value, scores: Tensor, count: ir.Value
    ) -> ir.Value:
        """The scores as [samples x classes, 1, boxes], with -Inf for each suppressed box."""
        rated = g.Reshape(g.Transpose(scores, perm=[0, 2, 1]), g.join([-1, 1], count))
        nothing = g.Expand(_NO_SCORE, g.Shape(rated))
        if not holds(lambda: dims.is_static(scores.shape[1]) and scores.shape[1] <= _CANDIDATES):
            best, indices = g.nodes("TopK", [rated, g.Min(count, _CANDIDATES)], {}, 2)
            rated = g.ScatterElements(nothing, indices, best, axis=2)
        thresholds = (
            np.array([min(max(self.iou_threshold, 0), 1)], FLOAT32),
            np.array([self.score_threshold], FLOAT32),
        )
        rows = g.NonMaxSuppression(by_class, rated, [self.max_size_per_class], *thresholds)
        return g.ScatterND(nothing, rows, g.GatherND(rated, rows))

    def lower(self, g: Emitter, boxes: Tensor, scores: Tensor) -> Lowered:
        corners = g.round(g.Mul(boxes, _TENTH), "float16") if self.scaled_down else boxes
        count = g.sizes(scores, 1, 2)
        total = self.max_total_size
        every = g.Expand(corners, g.join(g.Shape(scores), [4]))
        # Each class of each sample is suppressed as a separate batch.
        by_class = g.Reshape(g.Transpose(every, perm=[0, 2, 1, 3]), g.join([-1], count, [4]))
        kept = self._surviving_scores(g, by_class, scores, count)
        batch = g.sizes(scores, 0, 1)
        padded = g.Pad(g.Reshape(kept, g.join(batch, [-1])), [0, 0, 0, total], _NO_SCORE)
        best, indices = g.nodes("TopK", [padded, [total]], {}, 2)
        is_used = g.Greater(best, _NO_SCORE)
        indices = g.Where(is_used, indices, 0)
        flat = g.Reshape(by_class, g.join(batch, [-1, 4]))
        chosen = g.GatherND(flat, g.Unsqueeze(indices, [2]), batch_dims=1)
        return [
            g.Where(
                g.Unsqueeze(is_used, [2]), g.Mul(chosen, 10.0 if self.scaled_down else 1.0), 0.0
            ),
            g.Where(is_used, best, 0.0),
            g.cast(g.Div(indices, count), FLOAT32),
            g.cast(g.ReduceSum(g.cast(is_used, INT64), [1], keepdims=0), INT32),
        ]

    def chip_attributes(self, chip: Chip) -> Attrs:
        return {"scaled_down": self.result_dtype == FLOAT16 and not chip.is_ideal}

    @classmethod
    def draw_case(cls, draw: CaseSampler) -> Case:
        batch = draw.integer(1, 2)
        count = draw.size()
        classes = draw.integer(1, 3)
        corners = draw.rng.integers(0, 9, (batch, count, draw.choice(1, classes), 2))
        sides = draw.rng.integers(1, 9, corners.shape)
        return {
            "boxes": np.concatenate([corners, corners + sides], -1).astype(draw.dtype),
            "scores": draw.uniform([batch, count, classes], 0, 1),
            "score_threshold": draw.choice(0.05, 0.6),
            "iou_threshold": 0.4142,
            "max_size_per_class": draw.integer(1, 6),
            "max_total_size": draw.integer(1, 12),
            "scaled_down": draw.dtype == FLOAT16 and draw.flag(),
        }


class YoloxBoundingBoxDecode(HuaweiOp):
    """Corners, from priors (x, y, stride x, stride y) and YOLOX's deltas."""

    priors = Input(CARRIED, rank=2)
    bboxes = Input(like=priors, rank=3)
    decoded_bboxes = Output(like=bboxes)
    ulps = 16
    role = Role.ARITHMETIC
    instructions = UNCOUNTED

    def infer(self, priors: Tensor, bboxes: Tensor) -> Shape:
        dims.check_same(priors.shape, (bboxes.shape[1], 4), "priors")
        dims.check_same(bboxes.shape[2:], (4,), "the last axis of bboxes")
        return bboxes.shape

    def reference(self, priors: Array, bboxes: Array) -> Array:
        centres = bboxes[..., :2] * priors[:, 2:] + priors[:, :2]
        halves = np.exp(bboxes[..., 2:]) * priors[:, 2:] / 2
        return np.concatenate([centres - halves, centres + halves], -1)

    def lower(self, g: Emitter, priors: Tensor, bboxes: Tensor) -> Lowered:
        positions, strides = g.nodes("Split", [priors, [2, 2]], {"axis": -1}, 2)
        shifts, logs = g.nodes("Split", [bboxes, [2, 2]], {"axis": -1}, 2)
        centres = g.Add(g.Mul(shifts, strides), positions)
        halves = g.Mul(g.Mul(g.Exp(logs), strides), 0.5)
        return g.Concat(g.Sub(centres, halves), g.Add(centres, halves), axis=-1)

    def error_scale(self, priors: Array, bboxes: Array) -> Array:
        return np.tile(self.reference(np.abs(priors), np.abs(bboxes))[..., 2:], 2)

    @classmethod
    def draw_case(cls, draw: CaseSampler) -> Case:
        count = draw.size()
        deltas = draw.uniform([draw.integer(1, 2), count, 4], -2, 2)
        return {"priors": draw.uniform([count, 4], 0, 32), "bboxes": deltas}


@imports_huawei("BatchMultiClassNMS", covers=lambda node: not any(node.inputs[2:]))
def _import_batch_nms(n: SourceNode) -> Imported:
    return import_huawei(BatchMultiClassNonMaxSuppression, n, scaled_down=False)


@imports_huawei("YoloxBoundingBoxDecode")
def _import_yolox_decode(n: SourceNode) -> Imported:
    return import_huawei(YoloxBoundingBoxDecode, n)
