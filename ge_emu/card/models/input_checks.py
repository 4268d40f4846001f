"""Finds the inputs that a card runs without an error, and gets wrong."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ge_emu.base.errors import GeError
from ge_emu.card.card import Card
from ge_emu.card.content import HostData
from ge_emu.card.dvpp.images import DvppImage
from ge_emu.card.errors import AclError, Code
from ge_emu.card.memory import Span
from ge_emu.card.mistakes import Mistake
from ge_emu.card.models import misreads
from ge_emu.card.models.loaded_model import LoadedModel
from ge_emu.card.models.offline_model import Gear, ModelPort, aipp_op
from ge_emu.card.pages import PATTERN
from ge_emu.compiler.model import TensorSpec
from ge_emu.op_defs.aipp import NV12, Aipp
from ge_emu.op_defs.dynamic_aipp import PARAMETERS, DynamicAipp
from ge_emu.runtime.raw_files import other_dtype

# An input's numbers are examined in the first runs, and then whenever the count of runs doubles.
_EXAMINED_RUNS = 8
_EXAMINED_BYTES = 2**16


class FedInput(NamedTuple):
    """One input of a run, and the memory that it was read from."""

    port: ModelPort
    array: np.ndarray
    span: Span | None  # None if it has no elements
    buffer_size: int


class _AippImages(NamedTuple):
    """How AIPP reads one input."""

    stored_shape: tuple[int, ...]  # of one image: rows, width, and bytes for each pixel of a row
    steps: list[Aipp]  # one for each image

    @property
    def is_nv12(self) -> bool:
        return self.steps[0].input_format == NV12

    @property
    def height(self) -> int:
        rows = self.stored_shape[0]
        return rows * 2 // 3 if self.is_nv12 else rows


def check_inputs(card: Card, model: LoadedModel, gear: Gear, inputs: Sequence[FedInput]) -> None:
    """Report inputs that are unwritten, or that hold data of another type or layout."""
    for index, fed in enumerate(inputs):
        if fed.span is None or fed.port.name.startswith(PARAMETERS):
            continue
        if fed.port.has_aipp:
            images = _aipp_images(model, gear, inputs, index)
            _check_images(card, fed.port, fed.span, images)
            if fed.port.aipp_settings or images.is_nv12:
                continue  # its array is mere bytes, whose shape says nothing
        else:
            mask = fed.span.unwritten()
            if mask is not None:
                _check_unwritten(card, model, fed, mask)
                continue
        _check_type(card, model, fed, fed.span)


def _check_type(card: Card, model: LoadedModel, fed: FedInput, span: Span) -> None:
    """Compare an input with the array that it was copied from, or else judge by its numbers."""
    content = span.content
    source = content if isinstance(content, HostData) else None
    if source and source.dtype is not None:
        spec = TensorSpec(fed.port.name, fed.port.dtype, fed.array.shape)
        if misreads.is_misread(source.dtype, source.shape, spec):
            fields = misreads.report_fields(source.dtype, source.shape, spec)
            card.report(Mistake.INPUT_OF_OTHER_TYPE, spec.name, **fields)
    elif model.run_count < _EXAMINED_RUNS or model.run_count.bit_count() == 1:
        given_sizes = fed.buffer_size, source.size if source else 0
        _check_numbers(card, fed, is_twice_as_long=2 * fed.array.nbytes in given_sizes)


def _check_numbers(card: Card, fed: FedInput, is_twice_as_long: bool) -> None:
    """Report bytes that look like another dtype, which is likelier if there were twice too many."""
    array = fed.array
    start = array.reshape(-1).view(np.uint8)[:_EXAMINED_BYTES].tobytes()
    found = other_dtype(start, array.dtype, is_twice_as_long)
    if found is None:
        found = misreads.other_layout(array)
    if found is not None:
        mistake = Mistake.INPUT_LOOKS_DIFFERENT
        shape = list(array.shape)
        card.report(mistake, fed.port.name, dtype=fed.port.dtype, shape=shape, found=found)


def _check_unwritten(card: Card, model: LoadedModel, fed: FedInput, mask: np.ndarray) -> None:
    """Report an input's unwritten bytes, unless they are the last samples of a short batch."""
    array = fed.array
    batch = len(array) if array.ndim and mask.size == array.nbytes else 1
    samples = mask.reshape(batch, -1)
    # The mask goes by words, and one may lie across two samples.
    is_empty = samples.sum(1) > max(samples.shape[1] - len(PATTERN), 0)
    if samples[~is_empty].any() or not _is_short_batch(model, is_empty):
        card.report(Mistake.UNWRITTEN_INPUT, fed.port.name, count=int(mask.sum()))


def _is_short_batch(model: LoadedModel, is_empty: np.ndarray) -> bool:
    """Whether only the last samples are empty, and every output has a row for each sample."""
    has_rows = all(port.dims[:1] == (len(is_empty),) for port in model.offline.outputs)
    are_last = not is_empty[0] and bool((np.diff(is_empty.astype(int)) >= 0).all())
    return has_rows and are_last


def _aipp_images(
    model: LoadedModel, gear: Gear, inputs: Sequence[FedInput], index: int
) -> _AippImages:
    port, array, _, _ = inputs[index]
    op = aipp_op(model.offline.gears.get(gear, model.offline.compiled), index)
    if isinstance(op, Aipp):
        return _AippImages(array.shape[1:], [op] * len(array))
    assert isinstance(op, DynamicAipp)
    settings = next(fed.array for fed in inputs if fed.port.name == port.aipp_settings)
    try:
        return _AippImages(*op.static_aipps(settings, array.size))
    except GeError as error:
        raise AclError(Code.MODEL_EXECUTE, Mistake.AIPP_NOT_SET, port.name, error=error) from None


def _check_images(card: Card, port: ModelPort, span: Span, images: _AippImages) -> None:
    """Report images that DVPP wrote with other strides, or that AIPP reads unwritten pixels of."""
    name = port.name
    rows, width, pixel_bytes = images.stored_shape
    image = span.content
    if isinstance(image, DvppImage):
        has_other_rows = images.is_nv12 and image.height_stride != images.height
        if image.width_stride != width * pixel_bytes or has_other_rows:
            mistake = Mistake.AIPP_IGNORES_STRIDES
            if (image.width, image.height) != (width, images.height):
                mistake = Mistake.PICTURE_OF_OTHER_SIZE_FOR_AIPP
            card.report(mistake, name, width=width, height=images.height, image=image)
            return
    size = len(images.steps) * rows * width * pixel_bytes
    if size > span.size:
        if port.aipp_settings:  # the size of any other buffer has been checked
            card.report(Mistake.IMAGES_PAST_THE_END, name, needed=size, size=span.size)
        return
    mask = Span(span.address, size, span.block).unwritten()
    if mask is None:
        return
    count = 0
    for index, sample in enumerate(mask.reshape(-1, *images.stored_shape)):
        unwritten = _read_by_aipp(sample, images.steps[index], images.height)
        # A later sample that is wholly empty is a batch that was not filled.
        if index == 0 or not unwritten.all():
            count += int(unwritten.sum())
    if count:
        card.report(Mistake.UNWRITTEN_INPUT, name, count=count)


def _read_by_aipp(stored: np.ndarray, step: Aipp, height: int) -> np.ndarray:
    """The part of one stored image that lies within AIPP's crop, with NV12's chroma."""
    top, left, crop_height, crop_width = step.crop or (0, 0, height, stored.shape[1])
    columns = slice(left, left + crop_width)
    pixels = stored[top : top + crop_height, columns]
    if step.input_format != NV12:
        return pixels
    chroma = stored[height + top // 2 : height + (top + crop_height) // 2, columns]
    return np.concatenate([pixels, chroma])
