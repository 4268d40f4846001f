"""`acl.media`: decoding video."""

from ge_emu.card.card import Card
from ge_emu.card.video import decoding
from ge_emu.card.video.decoding import DecoderDesc, DecoderSetting
from ge_emu.card.video.stream_descs import StreamDesc
from ge_emu.compat.pyacl.callbacks import as_callback, set_video_parameter
from ge_emu.compat.pyacl.calls import MEDIA, Unsigned
from ge_emu.compat.python_card import PythonCard


@MEDIA.getter(on_error=0)
def vdec_create_channel_desc(card: Card) -> int:
    return card.register(DecoderDesc())


@MEDIA.call(cleans_up=True)
def vdec_destroy_channel_desc(card: Card, desc: DecoderDesc) -> None:
    desc.destroy(card)


@MEDIA.call()
def vdec_create_channel(card: Card, desc: DecoderDesc) -> None:
    desc.create_channel(card)


@MEDIA.call(cleans_up=True)
def vdec_destroy_channel(card: Card, desc: DecoderDesc) -> None:
    desc.destroy_channel()
    if isinstance(card, PythonCard):
        # pyACL lets the callback go here, and a program's __del__ may be waiting for that.
        desc.callback = None


@MEDIA.call()
def vdec_send_frame(
    card: Card,
    desc: DecoderDesc,
    source: StreamDesc,
    target: Unsigned,
    config: Unsigned,
    user_data: object,
) -> None:
    decoding.send_frame(card, desc, source, target, config, user_data)


@MEDIA.call()
def vdec_send_skipped_frame(
    card: Card, desc: DecoderDesc, source: StreamDesc, config: Unsigned, user_data: object
) -> None:
    decoding.send_skipped_frame(card, desc, source, config, user_data)


@MEDIA.call()
def vdec_set_channel_desc_callback(card: Card, desc: DecoderDesc, callback: object) -> None:
    desc.callback = as_callback(card, callback)


@MEDIA.getter(on_error=None)
def vdec_get_channel_desc_callback(card: Card, desc: DecoderDesc) -> object:
    return desc.callback


@MEDIA.call()
def vdec_set_channel_desc_channel_id(card: Card, desc: DecoderDesc, channel_id: int) -> None:
    desc.set(card, DecoderSetting.CHANNEL_ID, channel_id)


@MEDIA.getter(on_error=0)
def vdec_get_channel_desc_channel_id(card: Card, desc: DecoderDesc) -> int:
    return desc.settings[DecoderSetting.CHANNEL_ID]


@MEDIA.call()
def vdec_set_channel_desc_thread_id(card: Card, desc: DecoderDesc, thread: Unsigned) -> None:
    desc.set(card, DecoderSetting.THREAD_ID, thread)


@MEDIA.getter(on_error=0)
def vdec_get_channel_desc_thread_id(card: Card, desc: DecoderDesc) -> int:
    return desc.settings[DecoderSetting.THREAD_ID]


@MEDIA.call()
def vdec_set_channel_desc_entype(card: Card, desc: DecoderDesc, stream_format: int) -> None:
    desc.set(card, DecoderSetting.ENCODE_TYPE, stream_format)


@MEDIA.getter(on_error=0)
def vdec_get_channel_desc_entype(card: Card, desc: DecoderDesc) -> int:
    return desc.settings[DecoderSetting.ENCODE_TYPE]


@MEDIA.call()
def vdec_set_channel_desc_out_pic_format(card: Card, desc: DecoderDesc, format: int) -> None:
    desc.set(card, DecoderSetting.OUT_PIC_FORMAT, format)


@MEDIA.getter(on_error=0)
def vdec_get_channel_desc_out_pic_format(card: Card, desc: DecoderDesc) -> int:
    return desc.settings[DecoderSetting.OUT_PIC_FORMAT]


@MEDIA.call()
def vdec_set_channel_desc_out_pic_width(card: Card, desc: DecoderDesc, width: int) -> None:
    desc.set(card, DecoderSetting.OUT_PIC_WIDTH, width)


@MEDIA.getter(on_error=0)
def vdec_get_channel_desc_out_pic_width(card: Card, desc: DecoderDesc) -> int:
    return desc.settings[DecoderSetting.OUT_PIC_WIDTH]


@MEDIA.call()
def vdec_set_channel_desc_out_pic_height(card: Card, desc: DecoderDesc, height: int) -> None:
    desc.set(card, DecoderSetting.OUT_PIC_HEIGHT, height)


@MEDIA.getter(on_error=0)
def vdec_get_channel_desc_out_pic_height(card: Card, desc: DecoderDesc) -> int:
    return desc.settings[DecoderSetting.OUT_PIC_HEIGHT]


@MEDIA.call()
def vdec_set_channel_desc_ref_frame_num(card: Card, desc: DecoderDesc, count: int) -> None:
    desc.set(card, DecoderSetting.REF_FRAME_NUM, count)


@MEDIA.getter(on_error=0)
def vdec_get_channel_desc_ref_frame_num(card: Card, desc: DecoderDesc) -> int:
    return desc.settings[DecoderSetting.REF_FRAME_NUM]


@MEDIA.call()
def vdec_set_channel_desc_out_mode(card: Card, desc: DecoderDesc, mode: int) -> None:
    desc.set(card, DecoderSetting.OUT_MODE, mode)


@MEDIA.getter(on_error=0)
def vdec_get_channel_desc_out_mode(card: Card, desc: DecoderDesc) -> int:
    return desc.settings[DecoderSetting.OUT_MODE]


@MEDIA.call()
def vdec_set_channel_desc_bit_depth(card: Card, desc: DecoderDesc, depth: int) -> None:
    desc.set(card, DecoderSetting.BIT_DEPTH, depth)


@MEDIA.getter(on_error=0)
def vdec_get_channel_desc_bit_depth(card: Card, desc: DecoderDesc) -> int:
    return desc.settings[DecoderSetting.BIT_DEPTH]


@MEDIA.call(on_error=0)
def vdec_set_channel_desc_param(card: Card, desc: DecoderDesc, setting: int, value: object) -> int:
    set_video_parameter(card, desc, setting, value)
    return desc.handle


@MEDIA.call(on_error=(0, 0))
def vdec_get_channel_desc_param(card: Card, desc: DecoderDesc, setting: int) -> tuple[int, object]:
    return desc.parameter_bytes(setting), desc.parameter(setting)
