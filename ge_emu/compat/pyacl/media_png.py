"""`acl.media`: decoding PNG."""

from ge_emu.card.card import Card
from ge_emu.card.dvpp import png
from ge_emu.card.dvpp.channels import DvppChannel
from ge_emu.card.dvpp.images import PicDesc
from ge_emu.compat.pyacl.calls import MEDIA, Unsigned


@MEDIA.call(on_error=(0, 0, 0))
def dvpp_png_get_image_info(card: Card, address: Unsigned, size: Unsigned) -> tuple[int, ...]:
    header = png.read_header(card, address, size)
    return header.width, header.height, header.components


@MEDIA.call(on_error=0)
def dvpp_png_predict_dec_size(card: Card, address: Unsigned, size: Unsigned, format: int) -> int:
    return png.decoded_size(card, address, size, format)


@MEDIA.call()
def dvpp_png_decode_async(
    card: Card,
    channel: DvppChannel,
    address: Unsigned,
    size: Unsigned,
    target: PicDesc,
    stream: Unsigned,
) -> None:
    png.decode_async(card, channel, address, size, target, stream)
