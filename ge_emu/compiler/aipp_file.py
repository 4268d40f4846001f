"""ATC's insert_op_conf file, which is protobuf text, and the Aipp nodes that it asks for."""

import functools
import re
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from ge_emu.errors import GeError, punctuation_hint, unknown_name
from ge_emu.files import PathLike, read_text
from ge_emu.op_defs.aipp import BYTES_IN_A_ROW, NV12, UINT8
from ge_emu.schema import dims, graphs
from ge_emu.schema.chips import Chip
from ge_emu.schema.dtypes import CARRIED, is_among
from ge_emu.schema.tensor import Tensor, dtype_of
from ge_emu.schema.writer import Writer

_MATRIX = [f"matrix_r{row}c{column}" for row in range(3) for column in range(3)]
_SIDES = [f"{side}_padding_size" for side in ("top", "bottom", "left", "right")]
_CROP = ["load_start_pos_h", "load_start_pos_w", "crop_size_h", "crop_size_w"]
_SOURCE = ["src_image_size_h", "src_image_size_w"]
_FROM_YUV = [298, 516, 0, 298, -100, -208, 298, 0, 409]
_TO_YUV = [66, 129, 25, -38, -74, 112, 112, -94, -18]
_BIASES = [16, 128, 128]


def _each(stem: str, count: int) -> list[str]:
    return [f"{stem}_{channel}" for channel in range(count)]


# A field's type, or its choices, or its least and greatest value.
_RESERVED = {"resize": bool, "single_line_mode": bool, "rotation_angle": float}
_FIELDS: dict[str, Any] = {
    "aipp_mode": ["static", "dynamic"],
    "input_format": list(BYTES_IN_A_ROW),
    "related_input_rank": (0, 2**31 - 1),
    "related_input_name": str,
    **dict.fromkeys([*_SOURCE, *_CROP], (0, 4096)),
    **dict.fromkeys(["crop", "padding", "csc_switch", "rbuv_swap_switch", "ax_swap_switch"], bool),
    **dict.fromkeys(_MATRIX, (-32768, 32767)),
    **dict.fromkeys(_each("input_bias", 3) + _each("output_bias", 3), (0, 255)),
    **dict.fromkeys(_each("mean_chn", 4), (0, 255)),
    **dict.fromkeys(_each("min_chn", 4), (0.0, 255.0)),
    **dict.fromkeys([*_each("var_reci_chn", 4), "padding_value"], (-65504.0, 65504.0)),
    **dict.fromkeys(_SIDES, (0, 32)),
    **_RESERVED,
    # These matter only in dynamic mode, or with a reserved field.
    "support_rotation": bool,
    "cpadding_value": float,
    **dict.fromkeys(["max_src_image_size", "resize_output_w", "resize_output_h"], int),
}


@functools.cache
def _message_class() -> Any:
    kinds = descriptor_pb2.FieldDescriptorProto
    types = {bool: kinds.TYPE_BOOL, int: kinds.TYPE_INT32, float: kinds.TYPE_FLOAT}
    file = descriptor_pb2.FileDescriptorProto(name="aipp.proto")
    block = file.message_type.add(name="aipp_op")
    for number, (name, kind) in enumerate(_FIELDS.items(), 1):
        field = block.field.add(name=name, number=number)
        if isinstance(kind, list):
            choices = file.enum_type.add(name=name)
            for index, choice in enumerate(kind):
                choices.value.add(name=choice, number=index + 1)
            field.type, field.type_name = kinds.TYPE_ENUM, f".{name}"
        else:
            python_type = type(kind[0]) if isinstance(kind, tuple) else kind
            field.type = types.get(python_type, kinds.TYPE_STRING)
    blocks = file.message_type.add(name="file").field.add(name="aipp_op", number=1)
    blocks.label, blocks.type_name = kinds.LABEL_REPEATED, ".aipp_op"
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("file"))


@dataclass(frozen=True)
class AippConfig:
    """One aipp_op block."""

    path: str
    values: dict[str, Any]
    lines: dict[str, int]  # of its fields, and of its start

    def error(self, field: str, cause: str) -> GeError:
        line = self.lines.get(field, self.lines["aipp_op"])
        return GeError(f"{self.path}, line {line}: {cause} (E10052)")

    def all(self, names: list[str], defaults: Any = None) -> list[Any]:
        return [self.values.get(n, d) for n, d in zip(names, defaults or [0] * len(names))]


def read_aipp(path: PathLike) -> list[AippConfig]:
    text = read_text(path)
    code = [line.partition("#")[0] for line in text.split("\n")]
    try:
        blocks = text_format.Parse(text, _message_class()()).aipp_op
    except text_format.ParseError as error:
        raise GeError(f"{path}, {_fault(error, code)} (E10052)") from None
    if not blocks:
        raise GeError(f"{path} has no aipp_op block (E10052)")
    lines: list[dict[str, int]] = []
    for number, line in enumerate(code, 1):
        for word in re.findall(r"\w+", line):
            lines += [{}] * (word == "aipp_op")
            lines[-1][word] = number
    configs = []
    for block, places in zip(blocks, lines + lines[-1:] * len(blocks)):
        values = {
            field.name: field.enum_type.values_by_number[value].name if field.enum_type else value
            for field, value in block.ListFields()
        }
        configs.append(AippConfig(str(path), values, places))
        _check_values(configs[-1])
    return configs


def _fault(error: text_format.ParseError, code: list[str]) -> str:
    number = min(error.GetLine() or len(code), len(code))
    line, message = code[number - 1].strip(), re.sub(r"^\d+:\d+ : ('.*': )?", "", str(error))
    if hint := punctuation_hint(line):
        message = f"cannot read {line!r}{hint}"
    elif found := re.search(r'"(\w+)" has no field named "(.*)"', message):
        known = _FIELDS if found[1] == "aipp_op" else ["aipp_op"]
        message = str(unknown_name("field", found[2], known))
    elif found := re.search(r'Enum type "(\w+)" has no value named (.*)\.', message):
        message = str(unknown_name(found[1], found[2], _FIELDS[found[1]]))
    elif line:
        message = f"cannot read {line!r}: {message.rstrip('.')}"
    return f"line {number}: {message}"


def _check_values(config: AippConfig) -> None:
    values = config.values
    if values.get("aipp_mode") == "dynamic":
        raise config.error("aipp_mode", "dynamic AIPP is not emulated: use aipp_mode: static")
    for name in ("aipp_mode", "input_format"):
        if name not in values:
            raise config.error(name, f"{name} is missing")
    for name, value in values.items():
        if isinstance(span := _FIELDS[name], tuple) and not span[0] <= value <= span[1]:
            raise config.error(name, f"{name} must be from {span[0]} to {span[1]}, not {value}")
        if name in _RESERVED and value:
            raise config.error(name, f"{name} is reserved, and ATC does not support it")
    even = [*_SOURCE, *(_CROP[:2] if values.get("crop") else [])]
    for name in even if values["input_format"] == NV12 else []:
        if values.get(name, 0) % 2:
            raise config.error(name, f"{name} must be even for {NV12}")


def related_input(config: AippConfig, graph: ir.Graph) -> ir.Value:
    inputs = {v.name or "": v for v in graph.inputs}
    rank = config.values.get("related_input_rank", 0)
    if (name := config.values.get("related_input_name")) is None:
        if rank >= len(inputs):
            raise config.error("related_input_rank", f"the model has no input number {rank}")
        return graph.inputs[rank]
    if name not in inputs:
        raise config.error("related_input_name", str(unknown_name("input", name, inputs)))
    if "related_input_rank" in config.values and list(inputs).index(name) != rank:
        raise config.error("related_input_rank", f"input number {rank} is not {name!r}")
    return inputs[name]


def insert_aipp(config: AippConfig, graph: ir.Graph, chip: Chip, data_format: str) -> None:
    """The input becomes the uint8 image, under the same name."""
    value, kind = related_input(config, graph), config.values["input_format"]
    name, dtype = value.name, dtype_of(value)
    if value.shape is None or len(value.shape) != 4 or not is_among(dtype, (*CARRIED, UINT8)):
        raise config.error("", f"input {name!r} is {dtype} {value.shape}, which is no image")
    batch, *rest = Tensor(value).shape
    channels, *plane = rest if data_format == "NCHW" else [rest[-1], *rest[:-1]]
    if not dims.is_static(channels):
        raise config.error("", f"fix the channels of {name!r} with input_shape")
    (height, width), crop, padding = _geometry(config, plane, chip)
    rows = height * 3 // 2 if kind == NV12 else height
    if kind == NV12 and dims.conflict([height % 2, width % 2], [0, 0]):
        raise config.error("input_format", f"{NV12} needs an even height and width")
    sizes = [n if dims.is_static(n) else None for n in (rows, width, BYTES_IN_A_ROW[kind])]
    image = ir.val(name, ir.DataType.UINT8, dims.to_ir([batch, *sizes], name))

    converts, from_yuv = config.values.get("csc_switch"), kind == NV12
    bias = "input_bias" if from_yuv else "output_bias"
    attrs = {
        "matrix": config.all(_MATRIX, _FROM_YUV if from_yuv else _TO_YUV) if converts else None,
        bias: config.all(_each(bias, 3), _BIASES),
        "mean_chn": config.all(_each("mean_chn", 4)),
        "min_chn": config.all(_each("min_chn", 4)),
        "var_reci_chn": config.all(_each("var_reci_chn", 4), [1] * 4),
        **{key: config.values.get(key) for key in ("rbuv_swap_switch", "ax_swap_switch")},
        "padding_value": config.values.get("padding_value"),
        "input_format": kind,
        "data_format": data_format,
    }
    writer = Writer(graph, f"{name}_aipp", [f"{name}_aipp"], before=next(iter(graph), None))
    try:
        result = writer.add(
            "Aipp", image, dtype=dtype, channels=channels, crop=crop, padding=padding, **attrs
        )
    except GeError as error:
        raise config.error("input_format", str(error).partition("): ")[2]) from None
    result.source.metadata_props[graphs.SOURCE_TENSOR] = result.source.name or ""
    value.replace_all_uses_with(result.source, replace_graph_outputs=True)
    graph.inputs[:] = [image if given is value else given for given in graph.inputs]


def _geometry(config: AippConfig, plane: list[Any], chip: Chip) -> tuple[list[Any], Any, Any]:
    """The size of the source image, the crop and the padding, which must give `plane`."""
    crops, pads = (config.values.get(name, False) for name in ("crop", "padding"))
    source, padding = config.all(_SOURCE), config.all(_SIDES) if pads else [0] * 4
    if (crops or pads) and not all(source):
        raise config.error("crop" if crops else "padding", "this needs src_image_size_w and _h")
    inner = source = [size or own for size, own in zip(source, plane)]
    crop = config.all(_CROP) if crops else None
    if crop:
        if not all(crop[2:]) and (pads or not dims.is_static(*plane)):
            raise config.error("crop", "this needs crop_size_w and _h")
        inner = crop[2:] = [size or own for size, own in zip(crop[2:], plane)]
        for field, start, size, whole in zip(_CROP, crop, inner, source):
            if start + size > whole:
                raise config.error(field, f"the crop ends at {start + size}, in a side of {whole}")
    result = [inner[0] + sum(padding[:2]), inner[1] + sum(padding[2:])]
    if dims.conflict(result, plane):
        raise config.error(
            _CROP[2] if crop else _SOURCE[0],
            "it gives an image of {} x {}, but the model takes {} x {}".format(*result, *plane),
        )
    limit = 1080 if chip.family in ("310P", "910A") else 4096
    if pads and result[1] > limit:
        raise config.error("padding", f"{chip.name} can pad to a width of {limit} at most")
    return source, crop, padding
