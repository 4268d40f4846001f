"""`acl.media`: encoding video."""

from ge_emu.card.card import Card
from ge_emu.card.video import encoding
from ge_emu.card.video.encoding import EncoderDesc, EncoderSetting
from ge_emu.card.video.stream_descs import EncoderFrameConfig
from ge_emu.compat.pyacl.callbacks import as_callback, set_video_parameter
from ge_emu.compat.pyacl.calls import MEDIA, Unsigned


@MEDIA.getter(on_error=0)
def venc_create_channel_desc(card: Card) -> int:
    return card.register(EncoderDesc())


@MEDIA.call(cleans_up=True)
def venc_destroy_channel_desc(card: Card, desc: EncoderDesc) -> None:
    desc.destroy(card)


@MEDIA.call()
def venc_create_channel(card: Card, desc: EncoderDesc) -> None:
    desc.create_channel(card)


@MEDIA.call(cleans_up=True)
def venc_destroy_channel(card: Card, desc: EncoderDesc) -> None:
    desc.destroy_channel()


@MEDIA.call()
def venc_send_frame(
    card: Card,
    desc: EncoderDesc,
    source: Unsigned,
    reserved: Unsigned,
    config: EncoderFrameConfig,
    user_data: object,
) -> None:
    encoding.send_frame(card, desc, source, config, user_data)


@MEDIA.call()
def venc_set_channel_desc_callback(card: Card, desc: EncoderDesc, callback: object) -> None:
    desc.callback = as_callback(card, callback)


@MEDIA.getter(on_error=None)
def venc_get_channel_desc_callback(card: Card, desc: EncoderDesc) -> object:
    return desc.callback


@MEDIA.call()
def venc_set_channel_desc_thread_id(card: Card, desc: EncoderDesc, thread: Unsigned) -> None:
    desc.set(card, EncoderSetting.THREAD_ID, thread)


@MEDIA.getter(on_error=0)
def venc_get_channel_desc_thread_id(card: Card, desc: EncoderDesc) -> int:
    return desc.settings[EncoderSetting.THREAD_ID]


@MEDIA.call()
def venc_set_channel_desc_entype(card: Card, desc: EncoderDesc, stream_format: int) -> None:
    desc.set(card, EncoderSetting.ENCODE_TYPE, stream_format)


@MEDIA.getter(on_error=0)
def venc_get_channel_desc_entype(card: Card, desc: EncoderDesc) -> int:
    return desc.settings[EncoderSetting.ENCODE_TYPE]


@MEDIA.call()
def venc_set_channel_desc_pic_format(card: Card, desc: EncoderDesc, format: int) -> None:
    desc.set(card, EncoderSetting.PIXEL_FORMAT, format)


@MEDIA.getter(on_error=0)
def venc_get_channel_desc_pic_format(card: Card, desc: EncoderDesc) -> int:
    return desc.settings[EncoderSetting.PIXEL_FORMAT]


@MEDIA.call()
def venc_set_channel_desc_pic_width(card: Card, desc: EncoderDesc, width: int) -> None:
    desc.set(card, EncoderSetting.PIC_WIDTH, width)


@MEDIA.getter(on_error=0)
def venc_get_channel_desc_pic_width(card: Card, desc: EncoderDesc) -> int:
    return desc.settings[EncoderSetting.PIC_WIDTH]


@MEDIA.call()
def venc_set_channel_desc_pic_height(card: Card, desc: EncoderDesc, height: int) -> None:
    desc.set(card, EncoderSetting.PIC_HEIGHT, height)


@MEDIA.getter(on_error=0)
def venc_get_channel_desc_pic_height(card: Card, desc: EncoderDesc) -> int:
    return desc.settings[EncoderSetting.PIC_HEIGHT]


@MEDIA.call()
def venc_set_channel_desc_key_frame_interval(card: Card, desc: EncoderDesc, frames: int) -> None:
    desc.set(card, EncoderSetting.KEY_FRAME_INTERVAL, frames)


@MEDIA.getter(on_error=0)
def venc_get_channel_desc_key_frame_interval(card: Card, desc: EncoderDesc) -> int:
    return desc.settings[EncoderSetting.KEY_FRAME_INTERVAL]


@MEDIA.call()
def venc_set_channel_desc_buf_addr(card: Card, desc: EncoderDesc, address: Unsigned) -> None:
    desc.set(card, EncoderSetting.BUF_ADDR, address)


@MEDIA.getter(on_error=0)
def venc_get_channel_desc_buf_addr(card: Card, desc: EncoderDesc) -> int:
    return desc.settings[EncoderSetting.BUF_ADDR]


@MEDIA.call()
def venc_set_channel_desc_buf_size(card: Card, desc: EncoderDesc, size: int) -> None:
    desc.set(card, EncoderSetting.BUF_SIZE, size)


@MEDIA.getter(on_error=0)
def venc_get_channel_desc_buf_size(card: Card, desc: EncoderDesc) -> int:
    return desc.settings[EncoderSetting.BUF_SIZE]


@MEDIA.call()
def venc_set_channel_desc_rc_mode(card: Card, desc: EncoderDesc, mode: int) -> None:
    desc.set(card, EncoderSetting.RC_MODE, mode)


@MEDIA.getter(on_error=0)
def venc_get_channel_desc_rc_mode(card: Card, desc: EncoderDesc) -> int:
    return desc.settings[EncoderSetting.RC_MODE]


@MEDIA.call()
def venc_set_channel_desc_src_rate(card: Card, desc: EncoderDesc, rate: int) -> None:
    desc.set(card, EncoderSetting.SRC_RATE, rate)


@MEDIA.getter(on_error=0)
def venc_get_channel_desc_src_rate(card: Card, desc: EncoderDesc) -> int:
    return desc.settings[EncoderSetting.SRC_RATE]


@MEDIA.call()
def venc_set_channel_desc_max_bit_rate(card: Card, desc: EncoderDesc, kilobits: int) -> None:
    desc.set(card, EncoderSetting.MAX_BITRATE, kilobits)


@MEDIA.getter(on_error=0)
def venc_get_channel_desc_max_bit_rate(card: Card, desc: EncoderDesc) -> int:
    return desc.settings[EncoderSetting.MAX_BITRATE]


@MEDIA.getter(on_error=0)
def venc_get_channel_desc_channel_id(card: Card, desc: EncoderDesc) -> int:
    return desc.channel_id


@MEDIA.call()
def venc_set_channel_desc_param(card: Card, desc: EncoderDesc, setting: int, value: object) -> None:
    set_video_parameter(card, desc, setting, value)


@MEDIA.call(on_error=0)
def venc_get_channel_desc_param(card: Card, desc: EncoderDesc, setting: int) -> object:
    return desc.parameter(setting)
