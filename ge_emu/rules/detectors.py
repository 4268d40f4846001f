"""Where NonMaxSuppression, RoiAlign and Huawei's attention op differ from their specifications."""

from ge_emu.chips.releases import Releases
from ge_emu.dialect import FLOAT32, SourceNode, Tensor, dims, holds, import_as
from ge_emu.graph.dtypes import FLOAT16
from ge_emu.op_defs.detection import NonMaxSuppressionV6, ROIAlign
from ge_emu.op_defs.transformer import PromptFlashAttention
from ge_emu.rules.rule import Departure, Details, rule
from ge_emu.rules.samples import SampleModel
from ge_emu.rules.subjects import CompiledNode, TypedNode

MOST_BOXES = 700  # of one class, that atc's manual promises
_PADDED_NMS = (
    "atc gives a NonMaxSuppression a fixed shape: each class has a block of "
    "max_output_boxes_per_class rows, filled up with -1. A box's corners must be in order"
)
_NMS_SAMPLE = SampleModel(
    """
    most = Constant<value=int64 {3}>()
    kept = NonMaxSuppression(x, x, most)
    y = Cast<to=1>(kept)
    """,
    shape="1,4,4",
)


def _drops_padding(node: TypedNode) -> bool:
    """Whether a NonMaxSuppression's rows are read only to drop those of -1, as the fix does it."""
    rows = node.source.node.outputs[0]
    gathers = [consumer for consumer in rows.consumers() if consumer.graph is not None]
    if rows.is_graph_output() or [gather.op_type for gather in gathers] != ["Gather", "Gather"]:
        return False
    return any(
        test.op_type == "Greater" and any(after.op_type == "NonZero" for after in test.successors())
        for gather in gathers
        for test in gather.outputs[0].consumers()
    )


def _import_padded_nms(n: SourceNode) -> Tensor:
    """Import a NonMaxSuppression that gives each class a block of rows."""
    most = n.inputs[2].ints[0]
    boxes = n.inputs[0].shape[1]
    if most <= MOST_BOXES:
        block = max(most, 0)
    elif dims.is_static(boxes):  # exporters write 2^63 - 1. The code of 2022 cuts it so too
        block = min(most, boxes)
    else:
        block = -1
    return import_as(NonMaxSuppressionV6, n, block=block)[0]


def _padded_nms(node: TypedNode) -> Departure | None:
    max_output_boxes = node.input(2)
    if max_output_boxes.value.size == 0:
        return None
    return Departure(importer=_import_padded_nms, is_harmless=_drops_padding(node))


@rule(
    "padded-nms",
    on=TypedNode,
    ops=["NonMaxSuppression"],
    chips=["310", "310B", "910A", "910B"],
    effect="depart",
    standing="documented",
    source="the ONNX operator list of the ATC manual, and the op info files of CANN 8.1",
    message=_PADDED_NMS,
    workaround="drop the rows of -1",
    fix="nms-padding",
    sample=_NMS_SAMPLE,
)
def padded_nms(node: TypedNode) -> Departure | None:
    return _padded_nms(node)


@rule(
    "padded-nms-on-the-310P",
    on=TypedNode,
    ops=["NonMaxSuppression"],
    chips=["310P"],
    cann=Releases(last="8.0"),
    effect="depart",
    standing="documented",
    source="the ONNX operator list of the ATC manual, up to 8.0.RC3",
    message=_PADDED_NMS,
    workaround="drop the rows of -1",
    fix="nms-padding",
    sample=_NMS_SAMPLE,
)
def padded_nms_on_the_310p(node: TypedNode) -> Departure | None:
    return _padded_nms(node)


@rule(
    "open-nms-on-the-310P",
    on=TypedNode,
    ops=["NonMaxSuppression"],
    chips=["310P"],
    cann=Releases(first="8.1"),
    effect="warn",
    standing="inferred",
    source=(
        "the op info files of CANN 8.1 have a kernel for open shapes, and later manuals drop the "
        "fixed shape"
    ),
    kind="hazard",
    risks_results=True,
    message=(
        "a NonMaxSuppression may have ONNX's open shape, or a fixed one that is filled up with "
        "rows of -1"
    ),
    workaround="drop any rows of -1",
    fix="nms-padding",
    sample=_NMS_SAMPLE,
)
def open_nms_on_the_310p(node: TypedNode) -> bool:
    return not _drops_padding(node)


@rule(
    "averaging-roi-align",
    on=TypedNode,
    ops=["RoiAlign"],
    effect="depart",
    standing="documented",
    source="the RoiAlign plugin in ops-cv",
    message="atc ignores the mode of a RoiAlign, and always averages",
    sample=SampleModel("""
        r = Constant<value=float[1,4] {0,0,2,2}>()
        b = Constant<value=int64[1] {0}>()
        y = RoiAlign<mode="max", sampling_ratio=1>(x, r, b)
        """),
)
def averaging_roi_align(node: TypedNode) -> Departure | None:
    return Departure(attrs={"mode": None}) if node.attrs["mode"] != "avg" else None


@rule(
    "narrow-boxes",
    on=CompiledNode,
    ops=["ROIAlign", "RoiExtractor"],
    effect="warn",
    standing="documented",
    source="the op info files of CANN 8.1",
    kind="departure",
    message=(
        "the boxes take the dtype of the features, float16, whose step is half a pixel from 512 on"
    ),
    workaround="list the node in keep_dtype",
    fix="wide-boxes",
    sample=SampleModel(
        """
        r = Constant<value=float[1,4] {600.25,0,604.25,1}>()
        b = Constant<value=int64[1] {0}>()
        y = RoiAlign<output_width=4, sampling_ratio=1>(x, r, b)
        """,
        shape="1,1,2,640",
    ),
)
def narrow_boxes(node: CompiledNode) -> bool:
    rois = node.input("rois")
    if rois.dtype != FLOAT16:
        return False
    if not rois.is_constant:
        return True
    are_small_and_whole = (rois.value % 1 == 0).all() and abs(rois.value).max(initial=0) <= 512
    return not are_small_and_whole


@rule(
    "unshifted-roi-align",
    on=CompiledNode,
    ops=["ROIAlign"],
    chips=["310", "310B"],
    effect="warn",
    standing="inferred",
    source="roi_align.py in CANN 8.1. Which kernel runs is our reading",
    kind="hazard",
    risks_results=True,
    message=(
        "this chip's RoiAlign is likely to leave out the shift of half_pixel, which is made here"
    ),
    workaround="subtract 0.5 / spatial_scale from the boxes, and write output_half_pixel",
    fix="roi-shift",
    sample=SampleModel("""
        r = Constant<value=float[1,4] {0,0,2,2}>()
        b = Constant<value=int64[1] {0}>()
        y = RoiAlign(x, r, b)
        """),
)
def unshifted_roi_align(node: CompiledNode) -> bool:
    return node.op(ROIAlign).is_shifted and not node.is_open


@rule(
    "roi-align-wants-fp32",
    on=CompiledNode,
    ops=["ROIAlign"],
    chips=["910A", "910B"],
    effect="warn",
    standing="inferred",
    source="roi_align.py in CANN 8.1. Which kernel runs is our reading",
    kind="limit",
    message="this chip's RoiAlign is likely to refuse half_pixel unless it runs in fp32",
    workaround="list the node in keep_dtype",
    fix="wide-boxes",
    sample=SampleModel("""
        r = Constant<value=float[1,4] {0,0,2,2}>()
        b = Constant<value=int64[1] {0}>()
        y = RoiAlign(x, r, b)
        """),
)
def roi_align_wants_fp32(node: CompiledNode) -> bool:
    is_shifted = node.op(ROIAlign).is_shifted
    return is_shifted and not node.is_open and node.input("features").dtype != FLOAT32


@rule(
    "attention-band",
    on=CompiledNode,
    ops=["PromptFlashAttention"],
    effect="warn",
    standing="documented",
    source="the NPUPromptFlashAttention plugin in ops-transformer",
    kind="hazard",
    risks_results=True,
    message=(
        "with a mask, a card promises only the keys from {pre_tokens} back to {next_tokens} "
        "ahead. Here the mask alone decides"
    ),
    workaround="give pre_tokens and next_tokens that cover all that the mask shows",
    sample=SampleModel(
        """
        m = Greater(x, x)
        y = NPUPromptFlashAttention<num_heads=1, input_layout="BSH">(x, x, x, , m)
        """,
        shape="1,4,4",
        opset=16,
        soc="Ascend310P3",
    ),
)
def attention_band(node: CompiledNode) -> Details | None:
    op = node.op(PromptFlashAttention)
    mask = node.input("atten_mask")
    if holds(lambda: op.band_covers(node.input("query"), node.input("key"), mask)):
        return None
    return Details(pre_tokens=op.pre_tokens, next_tokens=op.next_tokens)
