"""One kernel's tensors, as a card dumps them: a length, a protobuf header, and then the bytes."""

import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ge_emu.base.outputs import writing
from ge_emu.base.protobuf import message_classes
from ge_emu.graph.dtypes import PROTO_CODES
from ge_emu.graph.layouts import FORMAT_CODES, plain_format

_MESSAGES = message_classes(
    {
        "Dump": "1 string version, 2 uint64 time, 3 Output* output, 4 Input* input, 6 string name",
        "Output": "1 int32 dtype, 2 int32 format, 3 Shape shape, 4 Source source, 5 bytes data, "
        "6 uint64 size, 7 Shape original_shape, 8 int32 groups",
        "Input": "1 int32 dtype, 2 int32 format, 3 Shape shape, 4 bytes data, 5 uint64 size, "
        "6 Shape original_shape, 7 int32 groups",
        "Source": "1 string name, 2 uint32 index, 3 int32 dtype, 4 int32 format",
        "Shape": "1 uint64* dim",
    }
)
_LENGTH = struct.Struct("<Q")
LONGEST_NAME = 255
MAPPING = "mapping.csv"  # of the numbers that stand for longer names


@dataclass(frozen=True)
class DumpedTensor:
    stored: np.ndarray
    format: str
    original_shape: tuple[int, ...]
    groups: int = 0
    source: tuple[str, int] | None = None  # of an output: the source model's node, and the port


def spelt(name: str) -> str:
    """As in a file's name."""
    return re.sub(r"[ ./\\\0]", "_", name)


def write_dump(
    path: Path,
    name: str,
    microseconds: int,
    inputs: Sequence[DumpedTensor],
    outputs: Sequence[DumpedTensor],
) -> None:
    header = _MESSAGES["Dump"](version="2.0", time=microseconds, name=name)
    for entries, tensors in ((header.input, inputs), (header.output, outputs)):
        for tensor in tensors:
            dtype = PROTO_CODES[str(tensor.stored.dtype)]
            entry = entries.add(dtype=dtype, format=FORMAT_CODES[tensor.format])
            entry.size, entry.groups = tensor.stored.nbytes, tensor.groups
            entry.shape.dim.extend(tensor.stored.shape)
            entry.original_shape.dim.extend(tensor.original_shape)
            if tensor.source and entries is header.output:
                entry.source.name, entry.source.index = tensor.source
                plain = FORMAT_CODES[plain_format(len(tensor.original_shape))]
                entry.source.dtype, entry.source.format = dtype, plain
    with writing(path) as file:
        file.write(_LENGTH.pack(header.ByteSize()) + header.SerializeToString())
        for tensor in (*inputs, *outputs):
            file.write(tensor.stored.tobytes())
