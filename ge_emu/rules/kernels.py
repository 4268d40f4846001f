"""Which kernel a node gets: its dtype, its engine, and whether it takes open shapes."""

import math

from ge_emu.dialect import dims
from ge_emu.rules.rule import Details, rule
from ge_emu.rules.samples import SampleModel
from ge_emu.rules.subjects import CompiledNode, FileNode, KernelChoice, Placement, SizedByData

_INDEX_OPS = (
    "RealDiv",
    "Mod",
    "Sub",
    "Maximum",
    "Minimum",
    "Equal",
    "Greater",
    "Less",
    "GreaterEqual",
    "LessEqual",
)
_FIXES_FOR_AI_CPU = {
    "IsNan": "nan-tests",
    "ScatterElements": "slice-assignment",
    **dict.fromkeys(_INDEX_OPS, "int32-indices"),
}
# With open shapes, no chip takes these.
_NEVER_OPEN = ("InstanceNorm", "NonMaxSuppressionV6")


@rule(
    "no-kernel",
    on=KernelChoice,
    effect="block",
    standing="documented",
    source="the op info files of CANN 8.1",
    code="EZ3003",
    message="{chip} has no {wanted} kernel for {op_type}, and no AI CPU kernel",
    sample=SampleModel(
        "y = Conv<strides=[1,1]>(x, x)", soc="Ascend310P3", options={"precision_mode_v2": "origin"}
    ),
)
def no_kernel(choice: KernelChoice) -> Details | None:
    return None if choice.on_ai_core or choice.has_ai_cpu else Details(wanted=choice.wanted)


@rule(
    "no-kernel-of-its-own",
    on=FileNode,
    ops=["ge_emu::ArgMaxD", "ge_emu::GLU", "ge_emu::GroupNorm", "ge_emu::LayerNormV4"],
    effect="warn",
    standing="inferred",
    source="the op info files of CANN 8.1. Whether atc rewrites these ops is not public",
    kind="limit",
    message=("{chip} has no kernel for {name}, so atc must rewrite it, as is done here"),
    sample=SampleModel("y = ge_emu.GLU(x)", soc="Ascend310"),
)
def no_kernel_of_its_own(node: FileNode) -> Details | None:
    name = node.node.op_type
    return None if node.chip.support(name, is_cube=False).ai_core else Details(name=name)


@rule(
    "ai-cpu",
    on=KernelChoice,
    effect="warn",
    standing="documented",
    source="the op info files of CANN 8.1",
    code="W11001",
    message="{chip} has no {wanted} kernel for {op_type}, so it runs on the AI CPU, which is slow",
    fix=_FIXES_FOR_AI_CPU,
    sample=SampleModel("y = Exp(x)", options={"precision_mode_v2": "origin"}),
)
def ai_cpu(choice: KernelChoice) -> Details | None:
    return Details(wanted=choice.wanted) if choice.has_ai_cpu and not choice.on_ai_core else None


@rule(
    "not-kept",
    on=KernelChoice,
    effect="warn",
    standing="inferred",
    source="the op info files of CANN 8.1",
    message=(
        "keep_dtype cannot keep it: {chip} has no {wanted} kernel for {op_type}, so it runs in "
        "{dtype}"
    ),
    sample=SampleModel("y = Conv<strides=[1,1]>(x, x)", options={"keep_dtype": ["y"]}),
)
def not_kept(choice: KernelChoice) -> Details | None:
    if choice.on_ai_core and choice.is_kept:
        return Details(wanted=choice.wanted, dtype=choice.dtype)
    return None


@rule(
    "other-dtype",
    on=KernelChoice,
    effect="note",
    standing="documented",
    source="the op info files of CANN 8.1",
    message="{chip} has no {wanted} kernel for {op_type}, so it runs in {dtype}",
    sample=SampleModel("y = Exp(x)", options={"precision_mode": "allow_fp32_to_fp16"}),
)
def other_dtype(choice: KernelChoice) -> Details | None:
    if choice.on_ai_core and not choice.is_kept:
        return Details(wanted=choice.wanted, dtype=choice.dtype)
    return None


def _is_large_window(node: Placement) -> bool:
    return math.prod(node.attrs["ksize"]) > 255 or max(node.attrs["strides"], default=1) > 63


@rule(
    "large-max-pool-on-the-ai-cpu",
    on=Placement,
    ops=["MaxPoolV3"],
    effect="move",
    standing="documented",
    source="the MaxPool plugin in ops-nn, and the ONNX operator list of the ATC manual",
    kind="ai-cpu",
    code="W11001",
    message=(
        "a MaxPool whose window is over 255 elements or whose stride is over 63 runs on the AI "
        "CPU, which is slow"
    ),
    sample=SampleModel("y = MaxPool<kernel_shape=[16,16]>(x)", shape="1,1,16,16"),
)
def large_max_pool_on_the_ai_cpu(node: Placement) -> bool:
    return _is_large_window(node)


@rule(
    "large-average-pool-on-the-ai-cpu",
    on=Placement,
    ops=["AvgPoolV2"],
    effect="move",
    standing="documented",
    source="avg_pool_v2.py in CANN 8.1",
    kind="ai-cpu",
    code="W11001",
    message="an AveragePool with a window or a stride this large runs on the AI CPU, which is slow",
    sample=SampleModel("y = AveragePool<kernel_shape=[1,256]>(x)", shape="1,1,1,256"),
)
def large_average_pool_on_the_ai_cpu(node: Placement) -> bool:
    return _is_large_window(node) if node.is_open else max(node.attrs["ksize"], default=1) > 255


@rule(
    "few-of-many",
    on=Placement,
    ops=["TopK"],
    chips=["310", "310P", "310B", "910A"],
    effect="move",
    standing="documented",
    source="the kernel TopKD in CANN 8.1",
    kind="ai-cpu",
    code="W11001",
    message=(
        "a TopK of fewer than 8 among more than 32768 elements runs on the AI CPU, which is slow"
    ),
    sample=SampleModel("k = Constant<value=int64[1] {2}>() y, at = TopK(x, k)", shape="32769"),
)
def few_of_many(node: Placement) -> bool:
    size = node.input("x").size
    return dims.is_static(size) and size > 32768 and node.input("k").ints[0] < 8


@rule(
    "deformable-offsets",
    on=CompiledNode,
    ops=["DeformableConv2D"],
    chips=["310", "310B"],
    effect="warn",
    standing="documented",
    source="the op info files of CANN 8.1",
    kind="ai-cpu",
    code="W11001",
    message="{chip} samples the input of a DeformableConv2D on the AI CPU, which is slow",
    sample=SampleModel(
        "y = DeformableConv2D<strides=[1], pads=[0], groups=1>(x, x, x)", shape="1,3,1,1", opset=16
    ),
)
def deformable_offsets(node: CompiledNode) -> bool:
    return True


@rule(
    "no-open-kernel",
    on=Placement,
    effect="block",
    standing="documented",
    source="the op info files of CANN 8.1",
    kind="open-shape",
    code="EZ3002",
    message="{chip} has no kernel for {op_type} that takes open shapes",
    workaround="fix the shapes, or use gears",
    sample=SampleModel(
        "y = Conv<strides=[1,1]>(x, x)", shape="N,4,4,4", options={"input_shape": "x:-1,4,4,4"}
    ),
)
def no_open_kernel(node: Placement) -> bool:
    return node.is_stuck and (node.chip.needs_open_kernels or node.op_type in _NEVER_OPEN)


@rule(
    "no-known-open-kernel",
    on=Placement,
    chips=["310P", "310B", "910A", "910B"],
    effect="warn",
    standing="inferred",
    source="the op info files of CANN 8.1. A closed pass may rewrite the op first",
    kind="open-shape",
    code="EZ3002",
    message="{chip} lists no kernel for {op_type} that takes open shapes, so atc may refuse it",
    workaround="fix the shapes, or use gears",
    sample=SampleModel(
        "y = LRN<size=3>(x)", shape="N,4,4,4", options={"input_shape": "x:-1,4,4,4"}
    ),
)
def no_known_open_kernel(node: Placement) -> bool:
    return node.is_stuck and node.op_type not in _NEVER_OPEN


@rule(
    "gears-sized-by-data",
    on=SizedByData,
    effect="block",
    standing="documented",
    source="the ATC manual, on gears",
    kind="open-shape",
    message=(
        "the shape of this {op_type}'s result depends on the data, and atc has no gears for such "
        "a model"
    ),
    workaround="compile one model for each shape, or give ranges",
    sample=SampleModel(
        "at = NonZero(x) y = Cast<to=1>(at)",
        shape="N,4",
        options={"input_shape": "x:-1,4", "dynamic_batch_size": "1,2"},
    ),
)
def gears_sized_by_data(node: SizedByData) -> bool:
    return node.has_gears


@rule(
    "sized-by-data",
    on=SizedByData,
    effect="note",
    standing="inferred",
    source="ge_root_model.cc in GE",
    kind="open-shape",
    message=(
        "the shape of this {op_type}'s result depends on the data, so the model is likely to "
        "count as one of open shapes, with a file such as NAME_linux_x86_64.om"
    ),
    sample=SampleModel("at = NonZero(x) y = Cast<to=1>(at)"),
)
def sized_by_data(node: SizedByData) -> bool:
    return not node.has_gears
