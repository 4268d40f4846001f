"""`acl.media`: resize, crop, paste and colour conversion."""

import operator

from ge_emu.card.card import Card
from ge_emu.card.dvpp import vpc
from ge_emu.card.dvpp.channels import DvppChannel
from ge_emu.card.dvpp.images import PicDesc
from ge_emu.card.dvpp.vpc import BatchPicDesc, PixelRegion, ResizeConfig, RoiConfig
from ge_emu.compat.pyacl.calls import MEDIA, Unsigned


@MEDIA.getter(on_error=0)
def dvpp_create_roi_config(card: Card, left: int, right: int, top: int, bottom: int) -> int:
    return card.register(RoiConfig(PixelRegion(left, right, top, bottom)))


@MEDIA.call()
def dvpp_set_roi_config(
    card: Card, roi: RoiConfig, left: int, right: int, top: int, bottom: int
) -> None:
    roi.region = PixelRegion(left, right, top, bottom)


@MEDIA.call()
def dvpp_set_roi_config_left(card: Card, roi: RoiConfig, left: int) -> None:
    roi.region = roi.region._replace(left=left)


@MEDIA.call()
def dvpp_set_roi_config_right(card: Card, roi: RoiConfig, right: int) -> None:
    roi.region = roi.region._replace(right=right)


@MEDIA.call()
def dvpp_set_roi_config_top(card: Card, roi: RoiConfig, top: int) -> None:
    roi.region = roi.region._replace(top=top)


@MEDIA.call()
def dvpp_set_roi_config_bottom(card: Card, roi: RoiConfig, bottom: int) -> None:
    roi.region = roi.region._replace(bottom=bottom)


@MEDIA.call(cleans_up=True)
def dvpp_destroy_roi_config(card: Card, roi: RoiConfig) -> None:
    card.unregister(roi)


@MEDIA.getter(on_error=0)
def dvpp_create_resize_config(card: Card) -> int:
    return card.register(ResizeConfig())


@MEDIA.call()
def dvpp_set_resize_config_interpolation(
    card: Card, config: ResizeConfig, interpolation: int
) -> None:
    config.set_interpolation(card, interpolation)


@MEDIA.getter(on_error=0)
def dvpp_get_resize_config_interpolation(card: Card, config: ResizeConfig) -> int:
    return config.interpolation


@MEDIA.call(cleans_up=True)
def dvpp_destroy_resize_config(card: Card, config: ResizeConfig) -> None:
    card.unregister(config)


@MEDIA.call()
def dvpp_vpc_resize_async(
    card: Card,
    channel: DvppChannel,
    source: PicDesc,
    target: PicDesc,
    config: ResizeConfig,
    stream: Unsigned,
) -> None:
    vpc.transfer_async(card, channel, source, target, stream, resize=config)


@MEDIA.call()
def dvpp_vpc_convert_color_async(
    card: Card, channel: DvppChannel, source: PicDesc, target: PicDesc, stream: Unsigned
) -> None:
    vpc.convert_colour_async(card, channel, source, target, stream)


@MEDIA.call()
def dvpp_vpc_crop_async(
    card: Card,
    channel: DvppChannel,
    source: PicDesc,
    target: PicDesc,
    crop: RoiConfig,
    stream: Unsigned,
) -> None:
    vpc.transfer_async(card, channel, source, target, stream, crop=crop)


@MEDIA.call()
def dvpp_vpc_crop_resize_async(
    card: Card,
    channel: DvppChannel,
    source: PicDesc,
    target: PicDesc,
    crop: RoiConfig,
    config: ResizeConfig,
    stream: Unsigned,
) -> None:
    vpc.transfer_async(card, channel, source, target, stream, crop=crop, resize=config)


@MEDIA.call()
def dvpp_vpc_crop_and_paste_async(
    card: Card,
    channel: DvppChannel,
    source: PicDesc,
    target: PicDesc,
    crop: RoiConfig,
    paste: RoiConfig,
    stream: Unsigned,
) -> None:
    vpc.transfer_async(card, channel, source, target, stream, crop=crop, paste=paste)


@MEDIA.call()
def dvpp_vpc_crop_resize_paste_async(
    card: Card,
    channel: DvppChannel,
    source: PicDesc,
    target: PicDesc,
    crop: RoiConfig,
    paste: RoiConfig,
    config: ResizeConfig,
    stream: Unsigned,
) -> None:
    vpc.transfer_async(card, channel, source, target, stream, crop=crop, paste=paste, resize=config)


@MEDIA.call(on_error=0)
def dvpp_vpc_batch_crop_async(
    card: Card,
    channel: DvppChannel,
    sources: BatchPicDesc,
    counts: list,
    targets: BatchPicDesc,
    crops: list,
    stream: Unsigned,
) -> int:
    counts = [operator.index(count) for count in counts]
    pastes = [None] * len(crops)
    vpc.transfer_batch_async(card, channel, sources, counts, targets, crops, pastes, stream)
    return targets.handle


@MEDIA.call(on_error=0)
def dvpp_vpc_batch_crop_and_paste_async(
    card: Card,
    channel: DvppChannel,
    sources: BatchPicDesc,
    counts: list,
    targets: BatchPicDesc,
    crops: list,
    pastes: list,
    stream: Unsigned,
) -> int:
    counts = [operator.index(count) for count in counts]
    vpc.transfer_batch_async(card, channel, sources, counts, targets, crops, pastes, stream)
    return targets.handle


@MEDIA.call()
def dvpp_vpc_batch_crop_resize_async(
    card: Card,
    channel: DvppChannel,
    sources: BatchPicDesc,
    counts: list,
    targets: BatchPicDesc,
    crops: list,
    config: ResizeConfig,
    stream: Unsigned,
) -> None:
    counts = [operator.index(count) for count in counts]
    pastes = [None] * len(crops)
    vpc.transfer_batch_async(card, channel, sources, counts, targets, crops, pastes, stream, config)


@MEDIA.call()
def dvpp_vpc_batch_crop_resize_paste_async(
    card: Card,
    channel: DvppChannel,
    sources: BatchPicDesc,
    counts: list,
    targets: BatchPicDesc,
    crops: list,
    pastes: list,
    config: ResizeConfig,
    stream: Unsigned,
) -> None:
    counts = [operator.index(count) for count in counts]
    vpc.transfer_batch_async(card, channel, sources, counts, targets, crops, pastes, stream, config)
