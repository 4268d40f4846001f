"""Video streams made by PyAV alone, and the video parts of a pyACL application."""

import functools
import threading
from typing import NamedTuple

import av
import numpy as np
from applications import Pic, acl, get, ok, put

H265, H264_BASELINE, H264_MAIN, H264_HIGH = range(4)
WIDTH, HEIGHT = 136, 128  # the width stride is 144


def scene(number, width=WIDTH, height=HEIGHT):
    """The planes Y, U and V of a picture that moves with its number."""
    y, x = np.mgrid[:height, :width]
    luma = 128 + 90 * np.sin((x + 3 * number) / 11) * np.cos(y / 9)
    planes = luma, (60 + x // 2 % 128)[::2, ::2], (200 - y // 2 % 128)[::2, ::2]
    return [plane.astype(np.uint8) for plane in planes]


@functools.cache
def packets_of(kind, count=12, size=(WIDTH, HEIGHT), pix_fmt="yuv420p", settings="bframes=2"):
    """Each packet in the order of decoding, as the number of its picture and its bytes."""
    library = "x265" if kind == H265 else "x264"
    codec = av.CodecContext.create(f"lib{library}", "w")
    codec.width, codec.height, codec.pix_fmt = *size, pix_fmt
    codec.thread_count = 1  # so that a picture is one slice
    quiet = ":log-level=none:pools=none" if kind == H265 else ""
    codec.options = {"preset": "veryfast", f"{library}-params": f"{settings}:b-adapt=0{quiet}"}
    packets = []
    for number in range(count):
        samples = np.concatenate([plane.ravel() for plane in scene(number, *size)])
        frame = av.VideoFrame.from_ndarray(samples.reshape(-1, size[0]), "yuv420p")
        frame.pts = number
        packets += codec.encode(frame.reformat(format=pix_fmt))
    return [(packet.pts, bytes(packet)) for packet in packets + codec.encode(None)]


def played(kind, packets):
    """PyAV's own frames of a stream."""
    codec = av.CodecContext.create("hevc" if kind == H265 else "h264", "r")
    parsed = codec.parse(b"".join(packets)) + codec.parse(None)
    return [frame for packet in [*parsed, None] for frame in codec.decode(packet)]


class Listener:
    """A thread that loops on process_report."""

    def __init__(self):
        self._context, self._is_stopped = ok(acl.rt.get_context()), False
        self._thread = threading.Thread(target=self._loop, daemon=True)
        self._thread.start()
        self.id = self._thread.ident

    def _loop(self):
        ok(acl.rt.set_context(self._context))
        while not self._is_stopped:
            acl.rt.process_report(5)

    def stop(self):
        self._is_stopped = True
        self._thread.join()


def set_all(prefix, desc, **settings):
    for name, value in settings.items():
        ok(getattr(acl.media, f"{prefix}_{name}")(desc, value))


def stream_desc(**settings):
    set_all("dvpp_set_stream_desc", desc := acl.media.dvpp_create_stream_desc(), **settings)
    return desc


class Result(NamedTuple):
    user_data: object
    ret_code: int | None = None  # None for a skipped frame
    stated: tuple = ()
    rows: np.ndarray | None = None


class Decoder:
    """A VDEC channel whose callback keeps each result, and frees what its send allocated."""

    def __init__(self, thread, kind=H264_HIGH, **settings):
        self.results, self.desc = [], acl.media.vdec_create_channel_desc()
        self.in_callback = lambda: None
        settings |= {"thread_id": thread, "callback": self._callback, "entype": kind}
        set_all("vdec_set_channel_desc", self.desc, **settings)
        ok(acl.media.vdec_create_channel(self.desc))

    def _callback(self, source, target, user_data):
        media, result = acl.media, Result(user_data)
        self.in_callback()
        if target:
            names = ("width", "height", "width_stride", "height_stride", "format", "size", "data")
            *stated, size, data = (getattr(media, f"dvpp_get_pic_desc_{n}")(target) for n in names)
            code = media.dvpp_get_pic_desc_ret_code(target)
            rows = None if code else get(data, size).reshape(-1, stated[2])
            result = Result(user_data, code, tuple(stated), rows)
            media.dvpp_free(data), media.dvpp_destroy_pic_desc(target)
        media.dvpp_free(media.dvpp_get_stream_desc_data(source))
        media.dvpp_destroy_stream_desc(source)
        self.results.append(result)

    def packet(self, data):
        put(address := ok(acl.media.dvpp_malloc(len(data))), np.frombuffer(data, np.uint8))
        return stream_desc(data=address, size=len(data))

    def output(self, size=2**16, **stated):
        desc, address = acl.media.dvpp_create_pic_desc(), ok(acl.media.dvpp_malloc(size))
        set_all("dvpp_set_pic_desc", desc, **{"data": address, "size": size} | stated)
        return desc

    def send(self, data, user_data=None, **stated):
        descs = self.packet(data), self.output(**stated)
        return acl.media.vdec_send_frame(self.desc, *descs, 0, user_data)

    def end(self):
        code = acl.media.vdec_send_frame(self.desc, eos := stream_desc(eos=1), 0, 0, None)
        ok(acl.media.dvpp_destroy_stream_desc(eos))
        return code

    def close(self):
        ok(acl.media.vdec_destroy_channel(self.desc))
        ok(acl.media.vdec_destroy_channel_desc(self.desc))


class Encoder:
    """A VENC channel for NV12, whose callback keeps each packet with its user data."""

    def __init__(self, thread, kind=H264_HIGH, **settings):
        self.packets, self.desc = [], acl.media.venc_create_channel_desc()
        self.config = acl.media.venc_create_frame_config()
        self.picture = Pic(WIDTH, HEIGHT, (144, HEIGHT))
        settings = {"pic_format": 1, "pic_width": WIDTH, "pic_height": HEIGHT} | settings
        settings |= {"thread_id": thread, "callback": self._callback, "entype": kind}
        set_all("venc_set_channel_desc", self.desc, **settings)
        self.code = acl.media.venc_create_channel(self.desc)

    def _callback(self, source, packet, user_data):
        assert source == self.picture.desc and not acl.media.dvpp_get_stream_desc_ret_code(packet)
        address = acl.media.dvpp_get_stream_desc_data(packet)
        data = get(address, acl.media.dvpp_get_stream_desc_size(packet)).tobytes()
        self.packets.append((user_data, data))

    def send(self, number, force_i_frame=0):
        rows, (y, u, v) = np.zeros((HEIGHT * 3 // 2, 144), np.uint8), scene(number)
        rows[:HEIGHT, :WIDTH], rows[HEIGHT:, :WIDTH:2], rows[HEIGHT:, 1:WIDTH:2] = y, u, v
        put(self.picture.address, rows)
        set_all("venc_set_frame_config", self.config, eos=0, force_i_frame=force_i_frame)
        return acl.media.venc_send_frame(self.desc, self.picture.desc, 0, self.config, number)

    def end(self):
        set_all("venc_set_frame_config", self.config, eos=1)
        return acl.media.venc_send_frame(self.desc, 0, 0, self.config, None)
