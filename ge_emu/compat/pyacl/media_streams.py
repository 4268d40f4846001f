"""`acl.media`: the descs of video packets, and the configs of frames."""

from ge_emu.card.card import Card
from ge_emu.card.video.stream_descs import DecoderFrameConfig, EncoderFrameConfig, StreamDesc
from ge_emu.compat.pyacl.calls import MEDIA, Unsigned


@MEDIA.getter(on_error=0)
def dvpp_create_stream_desc(card: Card) -> int:
    return card.register(StreamDesc())


@MEDIA.call(cleans_up=True)
def dvpp_destroy_stream_desc(card: Card, desc: StreamDesc) -> None:
    desc.destroy(card)


@MEDIA.call()
def dvpp_set_stream_desc_data(card: Card, desc: StreamDesc, address: Unsigned) -> None:
    desc.address = address


@MEDIA.getter(on_error=0)
def dvpp_get_stream_desc_data(card: Card, desc: StreamDesc) -> int:
    return desc.address


@MEDIA.call()
def dvpp_set_stream_desc_size(card: Card, desc: StreamDesc, size: int) -> None:
    desc.size = size % 2**32


@MEDIA.getter(on_error=0)
def dvpp_get_stream_desc_size(card: Card, desc: StreamDesc) -> int:
    return desc.size


@MEDIA.call()
def dvpp_set_stream_desc_format(card: Card, desc: StreamDesc, format: int) -> None:
    desc.format = format


@MEDIA.getter(on_error=0)
def dvpp_get_stream_desc_format(card: Card, desc: StreamDesc) -> int:
    return desc.format


@MEDIA.call()
def dvpp_set_stream_desc_timestamp(card: Card, desc: StreamDesc, timestamp: int) -> None:
    desc.timestamp = timestamp % 2**64


@MEDIA.getter(on_error=0)
def dvpp_get_stream_desc_timestamp(card: Card, desc: StreamDesc) -> int:
    return desc.timestamp


@MEDIA.call()
def dvpp_set_stream_desc_ret_code(card: Card, desc: StreamDesc, ret_code: int) -> None:
    desc.ret_code = ret_code % 2**32


@MEDIA.getter(on_error=0)
def dvpp_get_stream_desc_ret_code(card: Card, desc: StreamDesc) -> int:
    return desc.ret_code


@MEDIA.call()
def dvpp_set_stream_desc_eos(card: Card, desc: StreamDesc, eos: int) -> None:
    desc.eos = eos % 2**8


@MEDIA.getter(on_error=0)
def dvpp_get_stream_desc_eos(card: Card, desc: StreamDesc) -> int:
    return desc.eos


@MEDIA.getter(on_error=0)
def vdec_create_frame_config(card: Card) -> int:
    return card.register(DecoderFrameConfig())


@MEDIA.call(cleans_up=True)
def vdec_destroy_frame_config(card: Card, config: DecoderFrameConfig) -> None:
    card.unregister(config)


@MEDIA.getter(on_error=0)
def venc_create_frame_config(card: Card) -> int:
    return card.register(EncoderFrameConfig())


@MEDIA.call(cleans_up=True)
def venc_destroy_frame_config(card: Card, config: EncoderFrameConfig) -> None:
    card.unregister(config)


@MEDIA.call()
def venc_set_frame_config_eos(card: Card, config: EncoderFrameConfig, eos: int) -> None:
    config.eos = eos % 2**8


@MEDIA.getter(on_error=0)
def venc_get_frame_config_eos(card: Card, config: EncoderFrameConfig) -> int:
    return config.eos


@MEDIA.call()
def venc_set_frame_config_force_i_frame(
    card: Card, config: EncoderFrameConfig, force_i_frame: int
) -> None:
    config.force_i_frame = force_i_frame % 2**8


@MEDIA.getter(on_error=0)
def venc_get_frame_config_force_i_frame(card: Card, config: EncoderFrameConfig) -> int:
    return config.force_i_frame
