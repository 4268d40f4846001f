"""`acl.media`: DVPP's memory, channels and picture descs."""

from dataclasses import replace

from ge_emu.card import transfers
from ge_emu.card.card import Card
from ge_emu.card.dvpp.channels import DvppChannel
from ge_emu.card.dvpp.images import PicDesc
from ge_emu.card.dvpp.vpc import BatchPicDesc
from ge_emu.card.memory import MemoryKind
from ge_emu.compat.pyacl.calls import MEDIA, Unsigned


def _as_uint32(value: int) -> int:
    return value % 2**32


@MEDIA.call(on_error=0)
def dvpp_malloc(card: Card, size: Unsigned) -> int:
    return transfers.allocate(card, MemoryKind.DVPP, size)


@MEDIA.call(cleans_up=True)
def dvpp_free(card: Card, address: Unsigned) -> None:
    transfers.free(card, MemoryKind.DVPP, address)


@MEDIA.getter(on_error=0)
def dvpp_create_channel_desc(card: Card) -> int:
    return card.register(DvppChannel())


@MEDIA.call(cleans_up=True)
def dvpp_destroy_channel_desc(card: Card, channel: DvppChannel) -> None:
    card.unregister(channel)


@MEDIA.call()
def dvpp_set_channel_desc_mode(card: Card, channel: DvppChannel, mode: int) -> None:
    channel.set_mode(card, mode)


@MEDIA.getter(on_error=0)
def dvpp_get_channel_desc_channel_id(card: Card, channel: DvppChannel) -> int:
    return channel.id


@MEDIA.call()
def dvpp_create_channel(card: Card, channel: DvppChannel) -> None:
    channel.create(card)


@MEDIA.call(cleans_up=True)
def dvpp_destroy_channel(card: Card, channel: DvppChannel) -> None:
    channel.destroy()


@MEDIA.getter(on_error=0)
def dvpp_create_pic_desc(card: Card) -> int:
    return card.register(PicDesc())


@MEDIA.call(cleans_up=True)
def dvpp_destroy_pic_desc(card: Card, desc: PicDesc) -> None:
    card.unregister(desc)


@MEDIA.call()
def dvpp_set_pic_desc_data(card: Card, desc: PicDesc, address: Unsigned) -> None:
    desc.image = replace(desc.image, address=address)


@MEDIA.getter(on_error=0)
def dvpp_get_pic_desc_data(card: Card, desc: PicDesc) -> int:
    return desc.image.address


@MEDIA.call()
def dvpp_set_pic_desc_size(card: Card, desc: PicDesc, size: int) -> None:
    desc.image = replace(desc.image, size=_as_uint32(size))


@MEDIA.getter(on_error=0)
def dvpp_get_pic_desc_size(card: Card, desc: PicDesc) -> int:
    return desc.image.size


@MEDIA.call()
def dvpp_set_pic_desc_format(card: Card, desc: PicDesc, format: int) -> None:
    desc.image = replace(desc.image, format=_as_uint32(format))


@MEDIA.getter(on_error=0)
def dvpp_get_pic_desc_format(card: Card, desc: PicDesc) -> int:
    return int(desc.image.format)


@MEDIA.call()
def dvpp_set_pic_desc_width(card: Card, desc: PicDesc, width: int) -> None:
    desc.image = replace(desc.image, width=_as_uint32(width))


@MEDIA.getter(on_error=0)
def dvpp_get_pic_desc_width(card: Card, desc: PicDesc) -> int:
    return desc.image.width


@MEDIA.call()
def dvpp_set_pic_desc_height(card: Card, desc: PicDesc, height: int) -> None:
    desc.image = replace(desc.image, height=_as_uint32(height))


@MEDIA.getter(on_error=0)
def dvpp_get_pic_desc_height(card: Card, desc: PicDesc) -> int:
    return desc.image.height


@MEDIA.call()
def dvpp_set_pic_desc_width_stride(card: Card, desc: PicDesc, width_stride: int) -> None:
    desc.image = replace(desc.image, width_stride=_as_uint32(width_stride))


@MEDIA.getter(on_error=0)
def dvpp_get_pic_desc_width_stride(card: Card, desc: PicDesc) -> int:
    width_stride, _ = desc.read_strides()
    return width_stride


@MEDIA.call()
def dvpp_set_pic_desc_height_stride(card: Card, desc: PicDesc, height_stride: int) -> None:
    desc.image = replace(desc.image, height_stride=_as_uint32(height_stride))


@MEDIA.getter(on_error=0)
def dvpp_get_pic_desc_height_stride(card: Card, desc: PicDesc) -> int:
    _, height_stride = desc.read_strides()
    return height_stride


@MEDIA.call()
def dvpp_set_pic_desc_ret_code(card: Card, desc: PicDesc, ret_code: int) -> None:
    desc.ret_code = ret_code


@MEDIA.getter(on_error=0)
def dvpp_get_pic_desc_ret_code(card: Card, desc: PicDesc) -> int:
    return desc.ret_code


@MEDIA.getter(on_error=0)
def dvpp_create_batch_pic_desc(card: Card, count: int) -> int:
    return BatchPicDesc.create(card, count)


@MEDIA.getter(on_error=0)
def dvpp_get_pic_desc(card: Card, batch: BatchPicDesc, index: int) -> int:
    return batch.desc_handle(index)


@MEDIA.call(cleans_up=True)
def dvpp_destroy_batch_pic_desc(card: Card, batch: BatchPicDesc) -> None:
    batch.destroy(card)
