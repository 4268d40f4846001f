"""VPC's calls: resize, crop, paste and colour conversion on a stream."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ge_emu.card.card import Card
from ge_emu.card.dvpp import filters
from ge_emu.card.dvpp.channels import ChannelMode, DvppChannel, DvppLimits
from ge_emu.card.dvpp.formats import LAYOUTS, PACKED_422, SEMIPLANAR_444, YUV_420, YUV_440
from ge_emu.card.dvpp.images import FAILED, SUCCEEDED, DvppImage, PicDesc, Window, task_error
from ge_emu.card.errors import AclError, Code
from ge_emu.card.handles import Handle
from ge_emu.card.mistakes import Mistake
from ge_emu.card.transfers import DESTINATION, SOURCE

_SOURCE_FORMATS = LAYOUTS.keys() - YUV_440
_TARGET_FORMATS = _SOURCE_FORMATS - SEMIPLANAR_444 - PACKED_422
_LEAST_WIDTH = 10
_LEAST_HEIGHT = 6
_LEAST_SIZE = (_LEAST_WIDTH, _LEAST_HEIGHT)
_MOST_TARGET_WIDTH = 4096
_MOST_SOURCE_SIDE = 8192
_MOST_FIRST_GENERATION_SIDE = 4096  # of a source that is not YUV 4:2:0
_MOST_IMAGES = 256  # in a batch


class PixelRegion(NamedTuple):
    """A rectangle of pixels. It includes both ends."""

    left: int
    right: int
    top: int
    bottom: int

    def __str__(self) -> str:
        return f"columns {self.left} to {self.right} and rows {self.top} to {self.bottom}"


@dataclass(eq=False)
class RoiConfig(Handle):
    """A region to crop or to paste."""

    noun = "region config"
    region: PixelRegion


@dataclass(eq=False)
class ResizeConfig(Handle):
    """The interpolation of a resize, as an index in the chip's list."""

    noun = "resize config"
    interpolation: int = 0

    def set_interpolation(self, card: Card, interpolation: int) -> None:
        if not 0 <= interpolation < len(DvppLimits.of(card).interpolations):
            raise AclError(
                Code.INVALID_PARAM,
                Mistake.NO_SUCH_INTERPOLATION,
                chip=card.chip.name,
                interpolation=interpolation,
            )
        self.interpolation = interpolation


@dataclass(eq=False)
class BatchPicDesc(Handle):
    """The descs of a batch of images, which it owns."""

    noun = "batch of picture descs"
    descs: list[PicDesc]

    @classmethod
    def create(cls, card: Card, count: int) -> int:
        """Make a batch of empty descs, and return its handle."""
        if not 0 < count <= _MOST_IMAGES:
            mistake = Mistake.BAD_IMAGE_COUNT
            raise AclError(Code.INVALID_PARAM, mistake, most=_MOST_IMAGES, count=count)
        descs = [PicDesc() for _ in range(count)]
        for desc in descs:
            card.register(desc, must_be_freed=False)
        return card.register(cls(descs))

    def desc_handle(self, index: int) -> int:
        """The handle of a desc, or 0 if there is none."""
        return self.descs[index].handle if 0 <= index < len(self.descs) else 0

    def destroy(self, card: Card) -> None:
        card.unregister(self, *self.descs)


def transfer_async(
    card: Card,
    channel: DvppChannel,
    source_desc: PicDesc,
    target_desc: PicDesc,
    stream_handle: int,
    *,
    crop: RoiConfig | None = None,
    paste: RoiConfig | None = None,
    resize: ResizeConfig | None = None,
) -> None:
    """Queue the scaling of the source's `crop` into the target's `paste`, in the target's format.

    A region that is not given is the whole image. A bad format fails at once, and a bad size,
    stride or region only when the work is done.
    """
    stream = card.stream(stream_handle)
    channel.require(ChannelMode.VPC)
    source = source_desc.image
    target = target_desc.image
    crop_region = crop.region if crop else None
    paste_region = paste.region if paste else None
    method = DvppLimits.of(card).interpolations[resize.interpolation if resize else 0]
    _check_formats(card, source, target)

    def work() -> None:
        target_desc.ret_code = FAILED
        _check_sizes(card, source, target)
        read = _checked_window(card, crop_region, source, "crop")
        written = _checked_paste(card, paste_region, target)
        span = target.span(card, DESTINATION)
        source_planes = source.crop(source.read(card, read), read)
        target_planes = target.crop(target.planes(span.array), written)
        card.unlocked(lambda: filters.transfer(source_planes, target_planes, method))
        span.set_content(target)
        target_desc.ret_code = SUCCEEDED

    uses = source.uses(card, SOURCE, writes=False) + target.uses(card, DESTINATION, writes=True)
    card.submit(stream, work, uses, Code.AI_CPU_EXCEPTION)


def convert_colour_async(
    card: Card, channel: DvppChannel, source: PicDesc, target: PicDesc, stream_handle: int
) -> None:
    if (source.image.width, source.image.height) != (target.image.width, target.image.height):
        raise AclError(Code.INVALID_PARAM, Mistake.CONVERSION_CHANGES_SIZE)
    transfer_async(card, channel, source, target, stream_handle)


def transfer_batch_async(
    card: Card,
    channel: DvppChannel,
    sources: BatchPicDesc,
    counts: Sequence[int],
    targets: BatchPicDesc,
    crop_handles: Sequence[int | None],
    paste_handles: Sequence[int | None],
    stream_handle: int,
    resize: ResizeConfig | None = None,
) -> None:
    """Queue a transfer for each region. `counts` has the number of regions in each source.

    The handles are those of regions, or None for a whole image.
    """
    room = min(len(targets.descs), len(crop_handles), len(paste_handles))
    fit_sources = len(counts) <= len(sources.descs) and min(counts, default=0) >= 0
    if not (fit_sources and 0 < sum(counts) <= room):
        raise AclError(Code.INVALID_PARAM, Mistake.BAD_REGION_COUNTS)

    def region(handle: int | None) -> RoiConfig | None:
        return None if handle is None else card.find(RoiConfig, handle)

    regions = [(region(crop), region(paste)) for crop, paste in zip(crop_handles, paste_handles)]
    repeated = [desc for desc, count in zip(sources.descs, counts) for _ in range(count)]
    for source, target, (crop, paste) in zip(repeated, targets.descs, regions):
        transfer_async(
            card, channel, source, target, stream_handle, crop=crop, paste=paste, resize=resize
        )


def _check_formats(card: Card, source: DvppImage, target: DvppImage) -> None:
    code = Code.FORMAT_NOT_MATCH
    chip = card.chip.name
    if source.format not in _SOURCE_FORMATS:
        raise AclError(code, Mistake.VPC_CANNOT_READ, format=source.format)
    if DvppLimits.of(card).is_first_generation and target.format not in YUV_420:
        raise AclError(code, Mistake.VPC_WRITES_ONLY_YUV420, chip=chip, format=target.format)
    if target.format not in _TARGET_FORMATS:
        raise AclError(code, Mistake.VPC_CANNOT_WRITE, chip=chip, format=target.format)


def _check_sizes(card: Card, source: DvppImage, target: DvppImage) -> None:
    limits = DvppLimits.of(card)
    side = _MOST_SOURCE_SIDE
    if limits.is_first_generation and source.format not in YUV_420:
        side = _MOST_FIRST_GENERATION_SIDE
    _check_image(card, source, SOURCE, (side, side))
    _check_image(card, target, DESTINATION, (_MOST_TARGET_WIDTH, limits.most_rows))


def _check_image(card: Card, image: DvppImage, subject: str, most: tuple[int, int]) -> None:
    most_width, most_height = most
    width_fits = _LEAST_WIDTH <= image.width <= most_width
    if not (width_fits and _LEAST_HEIGHT <= image.height <= most_height):
        mistake = Mistake.VPC_SIZE_OUT_OF_RANGE
        raise task_error(mistake, subject, image=image, least=_LEAST_SIZE, most=most)
    limits = DvppLimits.of(card)
    step = limits.stride_step
    # On the chips that have a step, it is the width that is aligned, and not the count of bytes.
    is_unaligned = step > 1 and image.width_stride % (step * image.layout.pixel_bytes)
    if is_unaligned or image.width_stride < limits.least_stride:
        raise task_error(
            Mistake.UNALIGNED_VPC_STRIDE,
            subject,
            image=image,
            chip=card.chip.name,
            step=step,
            least=limits.least_stride,
        )


def _checked_window(
    card: Card, region: PixelRegion | None, image: DvppImage, subject: str
) -> Window:
    """The rows and columns of a region that the chip can use, or else of the whole image."""
    if region is None:
        return image.whole
    left, right, top, bottom = region
    if min(left, top) < 0 or right >= image.width or bottom >= image.height:
        raise task_error(Mistake.REGION_OUTSIDE_IMAGE, subject, region=region, image=image)
    if right - left + 1 < _LEAST_WIDTH or bottom - top + 1 < _LEAST_HEIGHT:
        raise task_error(Mistake.REGION_TOO_SMALL, subject, region=region, least=_LEAST_SIZE)
    is_even = left % 2 == 0 and top % 2 == 0 and right % 2 == 1 and bottom % 2 == 1
    if DvppLimits.of(card).is_first_generation and not is_even:
        raise task_error(Mistake.ODD_REGION, subject, region=region, chip=card.chip.name)
    return slice(top, bottom + 1), slice(left, right + 1)


def _checked_paste(card: Card, region: PixelRegion | None, image: DvppImage) -> Window:
    window = _checked_window(card, region, image, "paste")
    step = DvppLimits.of(card).paste_step
    if region is not None and region.left % step:
        raise task_error(Mistake.UNALIGNED_PASTE, region=region, step=step)
    return window
