"""H.264 and H.265 through PyAV. Importing this fails without the `video` extra."""

import contextlib
import weakref
from fractions import Fraction
from typing import NamedTuple, cast

import av
import numpy as np
from av.video.frame import PictureType

from ge_emu.card.dvpp.filters import Planes
from ge_emu.card.video.annex_b import StreamFormat

_MOST_PIXELS = 2**27  # above every chip's limit, so that a broken header cannot ask for more
_MOST_HELD_PACKETS = 32  # twice what either standard lets a decoder hold
# By FFmpeg's name of each 4:2:0 format: the type of a sample, and its bits beyond eight.
_SAMPLES = {"yuv420p": ("u1", 0), "yuvj420p": ("u1", 0), "yuv420p10le": ("<u2", 2)}
_PROFILES = {
    StreamFormat.H265_MAIN: "main",
    StreamFormat.H264_BASELINE: "baseline",
    StreamFormat.H264_MAIN: "main",
    StreamFormat.H264_HIGH: "high",
}


class DecodedFrame:
    """A picture as the decoder gave it."""

    def __init__(self, frame: av.VideoFrame) -> None:
        self._frame = frame
        self.width = frame.width
        self.height = frame.height
        self.format_name = frame.format.name
        self.is_420 = self.format_name in _SAMPLES

    def planes(self) -> Planes:
        """The planes Y, U and V of a 4:2:0 picture, cut to eight bits."""
        dtype, extra_bits = _SAMPLES[self.format_name]
        planes = {}
        for name, plane in zip("YUV", self._frame.planes):
            rows = np.frombuffer(memoryview(plane), dtype).reshape(plane.height, -1)
            samples = rows[:, : plane.width]
            planes[name] = (samples >> extra_bits).astype(np.uint8) if extra_bits else samples
        return planes


# A packet's number, and its picture, or None if it gives none.
Decoded = tuple[int, DecodedFrame | None]


class _Token:
    """Goes with a packet into FFmpeg, which keeps it for as long as it has the packet's picture."""


class StreamDecoder:
    """Gives one result for each packet. Pictures come in the order of display."""

    def __init__(self, stream_format: StreamFormat) -> None:
        name = "hevc" if stream_format.is_h265 else "h264"
        self._codec = cast(av.VideoCodecContext, av.CodecContext.create(name, "r"))
        # A picture that lacks the frames before it then comes out in its turn, marked as corrupt.
        self._codec.options = {"max_pixels": str(_MOST_PIXELS), "flags": "+output_corrupt"}
        self._codec.thread_count = 1  # threads would hold frames back
        self._codec.copy_opaque = True
        self._held: dict[int, weakref.ref[_Token]] = {}  # by the number of a packet with no result

    def read_headers(self, data: bytes) -> None:
        """Take a packet that has no picture."""
        with contextlib.suppress(av.FFmpegError):  # it keeps them, and complains of the picture
            self._codec.decode(av.Packet(data))

    def decode(self, number: int, data: bytes) -> list[Decoded]:
        """Take a packet, and return the results that are now known, which may be earlier ones'."""
        try:
            results = self._results(self._codec.decode(self._packet(number, data)))
        except av.FFmpegError:
            del self._held[number]
            return [(number, None)]
        return results + self._give_up(self._lost_packets())

    def finish(self) -> list[Decoded]:
        """End the stream, and return the remaining results. Another stream may follow."""
        results = []
        with contextlib.suppress(av.FFmpegError):
            results = self._results(self._codec.decode(None))
        self._codec.flush_buffers()
        return results + self._give_up(list(self._held))

    def _packet(self, number: int, data: bytes) -> av.Packet:
        # A packet of its own memory has the padding that FFmpeg reads past the end.
        packet: av.Packet = av.Packet(len(data))
        packet.update(data)
        packet.pts = number
        token = _Token()
        packet.opaque = token
        self._held[number] = weakref.ref(token)
        return packet

    def _results(self, frames: list[av.VideoFrame]) -> list[Decoded]:
        results: list[Decoded] = []
        for frame in frames:
            if frame.pts in self._held:
                del self._held[frame.pts]
                results.append((frame.pts, None if frame.is_corrupt else DecodedFrame(frame)))
        return results

    def _lost_packets(self) -> list[int]:
        """The packets that FFmpeg has dropped with no error, such as those that lack an SPS.

        A sender may be waiting for their callbacks, so they cannot be left until the stream ends.
        """
        if not self._codec.has_b_frames:  # each picture then comes out at once
            return list(self._held)
        overdue = list(self._held)[:-_MOST_HELD_PACKETS]
        return [n for n, token in self._held.items() if token() is None or n in overdue]

    def _give_up(self, numbers: list[int]) -> list[Decoded]:
        for number in numbers:
            del self._held[number]
        return [(number, None) for number in numbers]


class EncodingPlan(NamedTuple):
    """What an encoder is asked to make."""

    stream_format: StreamFormat
    width: int
    height: int
    key_frame_interval: int
    frames_per_second: int
    kilobits_per_second: int
    is_rate_constant: bool


class StreamEncoder:
    """Gives each picture's packet at once, so it makes no B frames."""

    def __init__(self, plan: EncodingPlan) -> None:
        self._plan = plan
        self._codec: av.VideoCodecContext | None = None
        self._count = 0

    def encode(self, planes: Planes, is_key_frame: bool) -> bytes:
        codec = self._codec or _open_encoder(self._plan)
        self._codec = codec
        samples = np.concatenate([planes[name].reshape(-1) for name in "YUV"])
        frame = av.VideoFrame.from_ndarray(samples.reshape(-1, self._plan.width), "yuv420p")
        frame.pts = self._count
        self._count += 1
        if is_key_frame:
            frame.pict_type = PictureType.I
        packets = codec.encode(frame)
        _release_mmx_registers()
        return b"".join(bytes(packet) for packet in packets)

    def finish(self) -> None:
        """End the stream. Another may follow, and starts with a key frame."""
        self._codec = None


def _release_mmx_registers() -> None:
    """Decode one raw pixel, since FFmpeg clears the processor's MMX state after any decode.

    x265 leaves that state set on x86, and the thread's next `%` of floats would give NaN.
    """
    codec = av.CodecContext.create("rawvideo", "r")
    codec.width = 1
    codec.height = 1
    codec.pix_fmt = "gray"
    codec.decode(av.Packet(1))


def _open_encoder(plan: EncodingPlan) -> av.VideoCodecContext:
    library = "x265" if plan.stream_format.is_h265 else "x264"
    codec = cast(av.VideoCodecContext, av.CodecContext.create(f"lib{library}", "w"))
    codec.width = plan.width
    codec.height = plan.height
    codec.pix_fmt = "yuv420p"
    codec.framerate = Fraction(plan.frames_per_second)
    codec.time_base = Fraction(1, plan.frames_per_second)
    codec.thread_count = 1  # so that every host gives the same bytes
    rate = plan.kilobits_per_second
    settings = f"keyint={plan.key_frame_interval}:scenecut=0:vbv-maxrate={rate}:vbv-bufsize={rate}"
    if plan.stream_format.is_h265:
        settings += ":open-gop=0:info=0:pools=none:log-level=none"
    codec.options = {
        "preset": "veryfast",
        "tune": "zerolatency",
        "profile": _PROFILES[plan.stream_format],
        "forced-idr": "1",
        f"{library}-params": settings,
        **({"b": f"{rate}k"} if plan.is_rate_constant else {"crf": "23"}),
    }
    return codec
