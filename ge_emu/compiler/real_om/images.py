"""An input with static AIPP. The kernels are rebuilt as if AIPP's result were the input."""

from collections.abc import Mapping, Sequence
from typing import Any

from ge_emu.ascend_files.aipp_config import AippConfig
from ge_emu.ascend_files.om_aipp import aipp_block, aipp_settings
from ge_emu.ascend_files.om_file import Attributes, Descriptor, Operator
from ge_emu.compiler.real_om.ports import NHWC, OmPort, require
from ge_emu.graph.dtypes import FLOAT16, PROTO_CODES
from ge_emu.graph.layouts import Blocked
from ge_emu.op_defs.aipp import CROP, MATRIX, SIDES, each_channel

# The file states every field. Those of a step that is switched off would only cause warnings.
_FIELDS_BY_SWITCH = {
    "csc_switch": MATRIX + each_channel("input_bias", 3) + each_channel("output_bias", 3),
    "crop": CROP,
    "padding": SIDES,
}


def block_of(data: Operator, position: int) -> str | None:
    """The block of insert_op_conf for the input at a position, if it has AIPP."""
    settings = aipp_settings(data)
    if not settings:
        return None
    for switch, names in _FIELDS_BY_SWITCH.items():
        if not settings.get(switch):
            settings = {name: value for name, value in settings.items() if name not in names}
    return aipp_block(settings | {"related_input_rank": position})


def result_shape(values: Mapping[str, Any], image: Sequence[int]) -> tuple[int, ...]:
    """The NCHW shape that AIPP's settings make of an image's NHWC shape."""
    require(len(image) == 4, "its image is not in NHWC")
    batch, height, width, channels = image
    if values.get("crop"):
        height, width = (values.get(name, 0) for name in CROP[2:])
    if values.get("padding"):
        top, bottom, left, right = (values.get(name, 0) for name in SIDES)
        height += top + bottom
        width += left + right
    return batch, channels, height, width


def result_of(config: AippConfig, image: Descriptor, channels: int) -> OmPort:
    """The feature map that AIPP makes of an image."""
    require(not config.is_dynamic, "dynamic AIPP is not rebuilt")
    require(image.format == NHWC, "its image is not in NHWC")
    batch, _, *plane = result_shape(config.values, image.shape)
    shape = (batch, channels, *plane)
    require(min(shape) > 0, "its AIPP gives no image of a fixed size")
    stored = tuple(map(int, Blocked(channels).stored_shape(shape)))
    desc = Descriptor(PROTO_CODES[FLOAT16.name], stored, Blocked.name, Attributes([]), 0)
    return OmPort(desc, FLOAT16, Blocked.name, shape)
