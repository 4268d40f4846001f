"""Rebuilds an op that is a kernel of its own, and so has kept its attributes.

Most are ops that ge-emu defines. The rest are forms that only atc writes, such as the types that
end in D, whose constant inputs have become attributes.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ge_emu.compiler.real_om import cube, scalars
from ge_emu.compiler.real_om.fused import write_elementwise
from ge_emu.compiler.real_om.ports import NCHW, NHWC, OmPort, require
from ge_emu.compiler.real_om.writing import Held, KernelWriter
from ge_emu.dialect.op import REGISTRY, Op
from ge_emu.dialect.vector import Elementwise
from ge_emu.frontend.ge_graph import Edge
from ge_emu.graph.layouts import PLAIN, FractalNz

# Ops that give their first input's memory, perhaps in another shape.
VIEWS = (
    *("CacheUpdate", "ExpandDims", "Flatten", "FlattenV2", "Identity", "MemcpyAsync"),
    *("MemcpyAddrAsync", "Reshape", "Squeeze", "SqueezeV3", "Unsqueeze", "UnsqueezeV3"),
)
_OTHER_NAMES = {"ArgMaxD": "ArgMaxV2", "ConcatV2D": "ConcatD"}
_MAXIMUM, _AVERAGE = range(2)  # the modes of Caffe's Pooling


def write_unfused(kernel: KernelWriter) -> list[Edge]:
    """Write one op, and return its outputs."""
    op = kernel.op
    if op.type in cube.BY_TYPE:
        require(max(kernel.used, default=0) <= cube.BIAS, "it has a fourth input")
        return [cube.BY_TYPE[op.type](kernel, cube.BIAS in kernel.used, False)]
    if op.type in VIEWS:
        require(kernel.output.is_view_of(kernel.port(0)), "it changes its input's layout")
        return [kernel.edge(kernel.reshape(kernel.input(0), kernel.output.shape))]
    if op.type in _RULES:
        return [_RULES[op.type](kernel)]
    name = op.type if op.type in REGISTRY else _OTHER_NAMES.get(op.type, op.type.removesuffix("D"))
    require(name in REGISTRY, f"ge-emu has no definition of {op.type}")
    definition = REGISTRY[name]
    attrs = _attributes(kernel, definition)
    if issubclass(definition, Elementwise) and name == op.type and not _has_channels(definition):
        scalars.check_stated(kernel)
        return [kernel.add(name, *map(kernel.operand, kernel.used), **attrs)]
    return _in_source_axes(kernel, definition, attrs)


def _has_channels(definition: type[Op]) -> bool:
    """Whether the op has to know which axis the channels are."""
    return definition.is_channels_first or "data_format" in definition.declared


def _attributes(kernel: KernelWriter, definition: type[Op]) -> dict[str, Any]:
    """The attributes that belong to the op's definition, and not to atc's bookkeeping."""
    stated = kernel.op.attrs
    ports = {port.name for port in definition.signature.inputs}
    # Newer files list them, so one that ge-emu does not know is refused and not dropped.
    names = {*definition.declared, *definition.unmodelled, *stated.many("_ir_attr_names", str)}
    attrs = {name: stated.get(name) for name in sorted(names - ports)}
    if "dtype" in definition.declared:
        attrs["dtype"] = kernel.output.dtype
    return {name: value for name, value in attrs.items() if value is not None}


def _in_source_axes(
    kernel: KernelWriter, definition: type[Op], attrs: dict[str, Any]
) -> list[Edge]:
    """Write an op whose attributes count the axes as the source model does."""
    op = kernel.op
    name = definition.signature.name
    inputs: list[Held | np.ndarray | None] = [
        kernel.input_as_in_source(index) if source else None
        for index, source in enumerate(kernel.sources)
    ]
    if name != op.type:
        for place, port in enumerate(definition.signature.inputs):
            value = op.attrs.get(port.name)
            if isinstance(value, int) or op.attrs.many(port.name, int):
                inputs.insert(place, np.array(value, np.int64))
    while inputs and inputs[-1] is None:
        inputs.pop()
    formats = []
    if kernel.used:
        data = kernel.port(kernel.used[0])
        axes = data.desc.origin_format
        is_turned = data.is_plain and {data.axes, axes} == {NCHW, NHWC}
        require(not is_turned, f"its input lies in {data.format}, and its attributes count {axes}")
        declared = definition.declared.get("data_format")
        if declared and axes in declared.choices:
            attrs["data_format"] = axes
        elif _has_channels(definition) and axes == NHWC:
            formats = [NHWC]  # so the importer transposes it, or refuses the op
    if "Softmax" in name and not kernel.port(0).is_plain:
        require(len(attrs.get("axes", [-1])) == 1, "its axes may be those of its stored format")
    node = kernel.add(name, *inputs, formats=formats, **attrs).producer
    results = (Edge(node, port) for port in range(len(op.outputs)))
    return list(map(kernel.edge, map(kernel.as_output, results, map(OmPort.of, op.outputs))))


def _transdata(kernel: KernelWriter) -> Edge:
    """A change of format, which changes the plain array only if it reorders the axes."""
    before = kernel.port(0)
    after = kernel.output
    x = kernel.input(0)
    if FractalNz.name in (before.format, after.format):
        is_flat = all(
            port.is_plain or not port.axes or port.shape[2:] == (1, 1) for port in (before, after)
        )
        require(is_flat, f"it goes from {before.format} to {after.format}")
        return kernel.edge(kernel.reshape(x, after.shape))
    # A side in ND has the order of the source model.
    old, new = (
        other.desc.origin_format if port.format == PLAIN and len(port.shape) == 4 else port.axes
        for port, other in ((before, after), (after, before))
    )
    is_known = len(old) == 4 and sorted(old) == sorted(new)
    require(is_known, f"it goes from {before.format} {list(before.shape)} to {after.format}")
    return kernel.edge(kernel.transpose(x, old, new))


def _cast(kernel: KernelWriter) -> Edge:
    return kernel.add("Cast", kernel.input(0), dst_type=kernel.output.dtype)


def _prelu(kernel: KernelWriter) -> Edge:
    return kernel.add("PRelu", kernel.operand(0), kernel.per_channel(1))


def _relu6(kernel: KernelWriter) -> Edge:
    return write_elementwise(kernel, "Relu6", [kernel.operand(0)], {})


def _scale_and_shift(kernel: KernelWriter, x: Held | Edge, scale: int) -> Edge:
    """Multiply by the input at `scale`, and add the next if it is there."""
    result = kernel.add("Mul", x, kernel.per_channel(scale))
    if scale + 1 in kernel.used:
        return kernel.add("Add", result, kernel.per_channel(scale + 1))
    return result


def _batch_norm(kernel: KernelWriter) -> Edge:
    """BNInferenceD, for which atc has turned the mean and the variance into a term and a factor."""
    inputs = [kernel.operand(0), kernel.per_channel(1), kernel.per_channel(2)]
    result = write_elementwise(kernel, "BNInferenceD", inputs, {})
    return _scale_and_shift(kernel, result, 3) if len(kernel.used) > 3 else result


def _scale(kernel: KernelWriter) -> Edge:
    require(kernel.op.attrs.one("axis", 1) == 1, "it scales another axis than the channels")
    return _scale_and_shift(kernel, kernel.operand(0), 1)


def _eltwise(kernel: KernelWriter) -> Edge:
    attrs = kernel.op.attrs
    op_type = {0: "Mul", 1: "Add", 2: "Maximum"}.get(attrs.one("mode", 1), "")
    require(op_type and set(attrs.many("coeff", float)) <= {1}, "it weighs its inputs")
    result = kernel.edge(kernel.operand(0))
    for index in kernel.used[1:]:
        result = kernel.add(op_type, result, kernel.operand(index))
    return result


def _image(kernel: KernelWriter) -> Held:
    require(kernel.port(0).axes == kernel.output.axes == NCHW, "its maps are not in NC1HWC0")
    return kernel.input(0)


def _caffe_pooling(kernel: KernelWriter) -> Edge:
    attrs = kernel.op.attrs
    mode = attrs.one("mode", _MAXIMUM)
    if attrs.one("global_pooling", False) and mode in (_MAXIMUM, _AVERAGE):
        op_type = "ReduceMax" if mode == _MAXIMUM else "ReduceMean"
        return kernel.add(op_type, _image(kernel), np.array([2, 3]), keep_dims=True)
    require(mode == _MAXIMUM, "the divisors of its average are not read")
    require(set(attrs.many("dilation", int)) <= {1}, "it has a dilation")
    return kernel.add(
        "MaxPoolV3",
        _image(kernel),
        ksize=[1, 1, *attrs.many("window", int)],
        strides=[1, 1, *attrs.many("stride", int)],
        pads=attrs.many("pad", int),
        ceil_mode=attrs.one("ceil_mode", 0) == 0,  # as Caffe numbers its ways to round
    )


def _max_pool(kernel: KernelWriter) -> Edge:
    """MaxPoolV3, and TensorFlow's MaxPool."""
    attrs = kernel.op.attrs
    return kernel.add(
        "MaxPoolV3",
        _image(kernel),
        ksize=[1, 1, *cube.along_plane(kernel, 0, "ksize")],
        strides=[1, 1, *cube.along_plane(kernel, 0, "strides")],
        padding_mode=attrs.get("padding" if kernel.op.type == "MaxPool" else "padding_mode"),
        **{name: attrs.get(name) for name in ("pads", "global_pooling", "ceil_mode")},
    )


def _resize(kernel: KernelWriter) -> Edge:
    """A bilinear or nearest Resize, to the size that its output has."""
    x = _image(kernel)
    flags = {n: kernel.op.attrs.one(n, False) for n in ("align_corners", "half_pixel_centers")}
    sizes = np.array(kernel.output.shape, np.int64)
    if "Nearest" in kernel.op.type:
        return kernel.add("ResizeNearestNeighborV2", x, sizes[2:], **flags)
    require(not all(flags.values()), "it has both align_corners and half_pixel_centers")
    transform = "half_pixel" if flags["half_pixel_centers"] else "asymmetric"
    if flags["align_corners"]:
        transform = "align_corners"
    return kernel.add(
        "Resize", x, None, None, sizes, mode="linear", coordinate_transformation_mode=transform
    )


def _sliced(kernel: KernelWriter, x: Held, slices: list[slice]) -> Edge:
    """Cut the first axes of x, and give the result the output's shape."""
    ranges = [range(size)[cut] for size, cut in zip(x.shape, slices)]
    starts = [cut.start for cut in ranges]
    # To a slice, -1 is the last element, and not the place before the first.
    ends = [cut.stop if cut.stop >= 0 else -size - 1 for cut, size in zip(ranges, x.shape)]
    bounds = (starts, ends, range(len(ranges)), [cut.step for cut in ranges])
    result = kernel.add("StridedSliceV2", x, *(np.array(given, np.int64) for given in bounds))
    shape = (*map(len, ranges), *x.shape[len(ranges) :])
    output = kernel.output
    stated = output.shape if output.is_plain else output.desc.origin_shape
    is_same = [size for size in shape if size != 1] == [size for size in stated if size != 1]
    require(is_same and math.prod(shape), "its bounds do not give its output's shape")
    result = kernel.edge(kernel.reshape(Held(result, shape), stated))
    return kernel.edge(kernel.as_output(result, output))


def _strided_slice(kernel: KernelWriter) -> Edge:
    """StridedSliceD, whose masks are TensorFlow's."""
    attrs = kernel.op.attrs
    x = kernel.input_as_in_source(0)
    bounds = [attrs.many(name, int) for name in ("begin", "end", "strides")]
    is_stated = len(set(map(len, bounds))) == 1 and 0 < len(bounds[0]) <= 8 and all(bounds[2])
    require(is_stated, "it does not state its bounds")
    slices: list[slice] = []
    ellipsis = None
    for place, (begin, end, stride) in enumerate(zip(*bounds)):
        names = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
        masked = {name for name in names if attrs.one(f"{name}_mask", 0) >> place & 1}
        if "ellipsis" in masked:
            ellipsis = len(slices)
        elif "new_axis" in masked:
            continue
        elif "shrink_axis" in masked:
            slices.append(slice(begin, begin + 1 or None))
        else:
            start = None if "begin" in masked else begin
            slices.append(slice(start, None if "end" in masked else end, stride))
    require(len(slices) <= len(x.shape), "it has more bounds than axes")
    if ellipsis is not None:
        slices[ellipsis:ellipsis] = [slice(None)] * (len(x.shape) - len(slices))
    return _sliced(kernel, x, slices)


def _slice(kernel: KernelWriter) -> Edge:
    x = kernel.input_as_in_source(0)
    starts, sizes = (kernel.op.attrs.many(name, int) for name in ("offsets", "size"))
    require(len(starts) == len(sizes) == len(x.shape), "it does not state its bounds")
    ends = [None if size == -1 else start + size for start, size in zip(starts, sizes)]
    return _sliced(kernel, x, list(map(slice, starts, ends)))


_RULES: dict[str, Callable[[KernelWriter], Edge]] = {
    "BNInferenceD": _batch_norm,
    "Cast": _cast,
    "Eltwise": _eltwise,
    "MaxPool": _max_pool,
    "MaxPoolV3": _max_pool,
    "Pooling": _caffe_pooling,
    "PRelu": _prelu,
    "Relu6": _relu6,
    "ResizeBilinearV2": _resize,
    "ResizeBilinearV2D": _resize,
    "ResizeNearestNeighborV2": _resize,
    "ResizeNearestNeighborV2D": _resize,
    "Scale": _scale,
    "SliceD": _slice,
    "StridedSliceD": _strided_slice,
    "TransData": _transdata,
}
