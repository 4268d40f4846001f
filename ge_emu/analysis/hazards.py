"""Limits and faults of the real toolchain that rounding does not explain. Each names its source."""

from collections.abc import Iterator

import onnx_ir as ir

from ge_emu.op_defs.conv import Conv2D
from ge_emu.op_defs.movement import PadV3
from ge_emu.schema import dims, graphs
from ge_emu.schema.bound import Bound
from ge_emu.schema.chips import Chip
from ge_emu.schema.dtypes import FLOAT16, FLOAT32, store
from ge_emu.schema.findings import ERROR, INFO, WARNING
from ge_emu.schema.tensor import holds

# Severity, kind, message and source.
Hazard = tuple[str, str, str, str]

_PLUGINS = "the ONNX plugins in Huawei's ops-nn, ops-math and ops-cv"


def source_hazards(node: ir.Node, chip: Chip) -> Iterator[Hazard]:
    """Of a node as the ONNX file has it."""
    attrs, inputs = graphs.attribute_values(node), graphs.present_inputs(node)
    op_type = node.op_type if node.domain == "" else ""

    def departs(what: str) -> Hazard:
        return (
            WARNING,
            "hazard",
            f"ATC's parser {what}, so a card's results will differ from these",
            _PLUGINS,
        )

    if op_type == "NonMaxSuppression" and len(inputs) < 5:
        message = "with fewer than 5 inputs, NonMaxSuppression has crashed ATC for Ascend310P3"
        yield WARNING, "hazard", message, "ultralytics/ultralytics, pull request 25436"
    if op_type == "QuantizeLinear":
        message = "ATC 7.0.1 was reported to have no parser for QuantizeLinear"
        yield WARNING, "hazard", message, "OutFRid/edge-perception-bench"
    if op_type == "Gemm" and len(inputs) == 2 and attrs.get("alpha", 1) != 1:
        yield departs("ignores alpha in a Gemm with no C")
    if op_type in ("MaxPool", "AveragePool") and attrs.get("auto_pad") == "SAME_LOWER":
        yield departs("treats a pool's SAME_LOWER as SAME_UPPER")
    if op_type == "MaxPool":
        if len(attrs.get("dilations", ())) == 2 and max(attrs["dilations"]) > 1:
            yield departs("drops the dilations of a 2-D MaxPool")
        if any(value.name for value in node.outputs[1:]) or attrs.get("storage_order"):
            yield (
                ERROR,
                "limit",
                "ATC refuses a MaxPool with an Indices output or storage_order 1",
                _PLUGINS,
            )
    if (
        op_type == "Resize"
        and attrs.get("mode", "nearest") == "nearest"
        and "ceil" in attrs.get("nearest_mode", "")
    ):
        yield departs("never reads a Resize's nearest_mode")
    is_half_pixel = attrs.get("coordinate_transformation_mode", "half_pixel") == "half_pixel"
    if (
        op_type == "Resize"
        and attrs.get("mode") == "linear"
        and is_half_pixel
        and chip.family == "310B"
    ):
        message = (
            "a linear half_pixel Resize was reported to drift on the 310B in every precision mode"
        )
        yield WARNING, "hazard", message, "zhouxzh/Ascend310, samples/case4/docs"


def compiled_hazards(node: Bound, chip: Chip) -> Iterator[Hazard]:
    """Of a GE node whose dtypes are chosen."""
    op = node.op
    if isinstance(op, Conv2D):
        yield from _conv_limits(node, op, chip)
        if chip.family == "910B" and node.inputs[0].dtype == FLOAT32:
            message = "the 910B runs fp32 convolutions in HF32 (11-bit mantissa): not emulated"
            yield INFO, "hazard", message, "the ATC manual, --allow_hf32"
    if isinstance(op, PadV3) and chip.family == "310B":
        x, paddings, _ = node.inputs
        if holds(lambda: x.rank == 4 and max(op.pairs(paddings.ints)[1]) > 0):
            message = "a Pad along the channels was reported to leave non-zero values on the 310B"
            yield WARNING, "hazard", message, "zhouxzh/mediapipe_hand_ascend310b"
    epsilon = op.attrs.get("epsilon")
    if (
        isinstance(epsilon, float)
        and epsilon
        and op.result_dtype == FLOAT16
        and not store(epsilon, FLOAT16)
    ):
        is_narrow = op.attrs.get("narrow_inside")
        outcome = (
            "this chip's kernel loses it"
            if is_narrow
            else "this kernel adds it in fp32, so it is safe"
        )
        message = f"its epsilon is {epsilon:g}, which float16 cannot hold; {outcome}"
        yield (
            WARNING if is_narrow else INFO,
            "constant-underflow",
            message,
            "the kernel's source in CANN 8.1",
        )


def _conv_limits(node: Bound, op: Conv2D, chip: Chip) -> Iterator[Hazard]:
    """The figures of GE's header are not enforced, but past some of them a slow kernel runs."""
    x, filter, _ = node.inputs
    source = "conv_compute.py in CANN 8.1"
    for what, values, limit in (
        ("filter size", op.filter_shape(filter)[2:], 511 if chip.wide_cube else 255),
        ("stride", op.strides, 63),
        ("pad", op.pads, 255),
        ("dilation", op.dilations, 255),
    ):
        if (most := max((size for size in values if dims.is_static(size)), default=0)) > limit:
            if what == "filter size" and not dims.is_static(*x.shape):
                message = f"its {what} is {most}, and with open shapes Conv2D allows {limit}"
                yield ERROR, "limit", message, source
            else:
                message = f"its {what} is {most}: past {limit}, Conv2D is slow, and can time out"
                yield WARNING, "hazard", message, source
