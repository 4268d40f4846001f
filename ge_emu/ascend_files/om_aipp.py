"""The AIPP settings that an .om keeps on an input, in the words of atc's insert_op_conf."""

from typing import Any

from ge_emu.ascend_files.aipp_config import field_names
from ge_emu.ascend_files.om_file import Attributes, Operator

# The names of two enums, by number.
_MODES = ["undefined", "static", "dynamic"]
_FORMATS = [
    "UNDEFINED",
    "YUV420SP_U8",
    "XRGB8888_U8",
    "RGB888_U8",
    "YUV400_U8",
    "NC1HWC0DI_FP16",
    "NC1HWC0DI_S8",
    "ARGB8888_U8",
    "YUYV_U8",
    "YUV422SP_U8",
    "AYUV444_U8",
]


def aipp_settings(data: Operator) -> dict[str, Any]:
    """The fields that a Data op states. An input without AIPP has none."""
    stated = data.attrs.get("aipp")
    if not isinstance(stated, Attributes):
        return {}
    settings = {}
    enums = {"aipp_mode": _MODES, "input_format": _FORMATS}
    for name, given in stated.items():
        value = given[0] if isinstance(given, list) and given else given
        if name in enums and isinstance(value, int) and 0 <= value < len(enums[name]):
            value = enums[name][value]
        if name in field_names() and isinstance(value, str | int | float):
            settings[name] = value
    return settings


def aipp_block(settings: dict[str, Any]) -> str:
    """The block of insert_op_conf for one input's settings."""
    fields = []
    for name, value in settings.items():
        if name != "related_input_name":
            fields.append(f"{name}: {str(value).lower() if isinstance(value, bool) else value}")
    return f"aipp_op {{ {' '.join(fields)} }}"
