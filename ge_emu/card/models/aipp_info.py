"""The settings of an input's static AIPP, under the names of aclAippInfo's fields."""

import math
from collections.abc import Sequence
from copy import deepcopy

from ge_emu.card.errors import AclError, Code
from ge_emu.card.mistakes import Mistake
from ge_emu.card.models.aipp import INPUT_FORMATS, AippType, aipp_type
from ge_emu.card.models.offline_model import OfflineModel, aipp_op, dims_of
from ge_emu.compiler.model import CompiledModel
from ge_emu.graph.dtypes import GE_CODES
from ge_emu.graph.layouts import FORMAT_CODES
from ge_emu.op_defs.aipp import NV12, Aipp

Fields = dict[str, object]

_FORMAT_CODES = {name: code for code, name in INPUT_FORMATS.items()}


def static_aipp_info(offline: OfflineModel, index: int) -> Fields:
    kind, _ = aipp_type(offline, index)
    if kind is not AippType.STATIC:  # programs ask in order to find out, so this is quiet
        raise AclError(Code.NO_AIPP, Mistake.NO_STATIC_AIPP, is_quiet=True, index=index)
    port = offline.inputs[index]
    op = _static_op(offline.compiled, index)
    _, height, width, _ = port.dims
    variants = offline.compiled.gears or (offline.compiled,)
    crop = op.crop or [0] * 4
    matrix = op.matrix or [0] * 9
    sides = ("top", "bottom", "left", "right")
    return {
        "inputFormat": _FORMAT_CODES[op.input_format],
        "srcImageSizeW": max(width, 0),
        "srcImageSizeH": max(height, 0),
        "cropSwitch": int(bool(op.crop)),
        **dict(zip(("loadStartPosH", "loadStartPosW", "cropSizeH", "cropSizeW"), crop)),
        **dict.fromkeys(("resizeSwitch", "resizeOutputW", "resizeOutputH", "singleLineMode"), 0),
        "paddingSwitch": int(any(op.padding)),
        **{f"{side}PaddingSize": size for side, size in zip(sides, op.padding)},
        "cscSwitch": int(bool(op.matrix)),
        "rbuvSwapSwitch": int(op.rbuv_swap_switch),
        "axSwapSwitch": int(op.ax_swap_switch),
        **{f"matrixR{n // 3}C{n % 3}": value for n, value in enumerate(matrix)},
        **_numbered("outputBias", op.output_bias),
        **_numbered("inputBias", op.input_bias),
        **_numbered("meanChn", op.mean_chn),
        **_numbered("minChn", op.min_chn),
        **_numbered("varReciChn", op.var_reci_chn),
        "srcFormat": FORMAT_CODES[op.data_format],
        "srcDatatype": GE_CODES[str(op.dtype)],
        "srcDimNum": len(port.dims),
        "shapeCount": len(variants),
        "outDims": [_shapes(variant, index) for variant in variants],
    }


def _static_op(model: CompiledModel, index: int) -> Aipp:
    op = aipp_op(model, index)
    assert isinstance(op, Aipp)
    return op


def _numbered(stem: str, values: Sequence[float]) -> Fields:
    return {f"{stem}{channel}": value for channel, value in enumerate(values)}


def _shapes(model: CompiledModel, index: int) -> Fields:
    """The shape that the original model takes, which is also what AIPP gives, in one gear."""
    op = _static_op(model, index)
    batch, height, width, _ = dims_of(model.inputs[index])
    if op.input_format == NV12 and height > 0:
        height = height * 2 // 3
    if op.crop:
        height, width = op.crop[2:]
    margins = sum(op.padding[:2]), sum(op.padding[2:])
    plane = [side if side < 0 else side + margin for side, margin in zip((height, width), margins)]
    is_planar = op.data_format == "NCHW"
    dims = [batch, op.channels, *plane] if is_planar else [batch, *plane, op.channels]
    size = 0 if min(dims) < 0 else math.prod(dims) * op.dtype.itemsize
    shape = {"name": "", "dimCount": len(dims), "dims": dims}
    return {"srcDims": shape, "srcSize": size, "aippOutdims": deepcopy(shape), "aippOutSize": size}
