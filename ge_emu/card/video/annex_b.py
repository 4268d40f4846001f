"""What a packet of a raw H.264 or H.265 stream holds, judged by the headers of its units."""

import enum
import re
from typing import NamedTuple

_UNIT = re.compile(b"\0\0\1(?=(...?))", re.DOTALL)  # a start code, and the bytes after it


class StreamFormat(enum.IntEnum):
    """The members of acldvppStreamFormat."""

    H265_MAIN = 0
    H264_BASELINE = 1
    H264_MAIN = 2
    H264_HIGH = 3

    @property
    def is_h265(self) -> bool:
        return self is StreamFormat.H265_MAIN

    @property
    def standard(self) -> str:
        return "H.265" if self.is_h265 else "H.264"


class PacketContents(NamedTuple):
    """A summary of a packet's units."""

    has_start_code: bool
    has_only_headers: bool  # such as the parameter sets, SPS and PPS
    has_several_frames: bool


def inspect_packet(data: bytes, stream_format: StreamFormat) -> PacketContents:
    units = _UNIT.findall(data)
    if stream_format.is_h265:
        types = [unit[0] >> 1 & 63 for unit in units]
        header_types = range(32, 41)
        first_bytes = [unit[-1] for unit, kind in zip(units, types) if kind < 32]
        most_pictures = 1
    else:
        types = [unit[0] & 31 for unit in units]
        header_types = range(6, 13)
        first_bytes = [unit[1] for unit, kind in zip(units, types) if kind in (1, 5)]
        most_pictures = 2  # the two fields of an interlaced frame
    # In both standards, a slice's first bit is set if it starts a picture.
    pictures = sum(byte >> 7 for byte in first_bytes)
    return PacketContents(
        has_start_code=data[:64].lstrip(b"\0").startswith(b"\1") and data.startswith(b"\0\0"),
        has_only_headers=bool(units) and all(kind in header_types for kind in types),
        has_several_frames=pictures > most_pictures,
    )
