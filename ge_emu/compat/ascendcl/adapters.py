"""The C calls whose arguments are not those of their pyACL twins.

Each function takes the card, the twin, and C's arguments without those that take results. A
function of the program comes as its address.
"""

import os
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from ge_emu.card.errors import AclError, Code
from ge_emu.card.mistakes import Mistake
from ge_emu.card.models.faults import OpDesc
from ge_emu.card.video.channels import VideoChannelDesc
from ge_emu.card.video.decoding import DecoderDesc
from ge_emu.card.video.encoding import EncoderDesc
from ge_emu.compat.ascendcl import pointers
from ge_emu.compat.ascendcl.pointers import ProgramFunction, read_array, subject_of
from ge_emu.compat.pyacl.calls import PyaclCall
from ge_emu.compat.server.served_card import ServedCard

F = TypeVar("F", bound=Callable[..., object])

ADAPTERS: dict[str, Callable[..., object]] = {}  # by the C function's name
_MESSAGE_BYTES = 2**12
_DIMS = "aclmdlIODims"


def adapts(*names: str) -> Callable[[F], F]:
    """Register a function for the C calls of these names."""

    def register(function: F) -> F:
        ADAPTERS.update(dict.fromkeys(names, function))
        return function

    return register


@adapts("aclGetRecentErrMsg")
def _recent_message(card: ServedCard, twin: PyaclCall) -> int | None:
    """The address of the thread's own buffer, which each message overwrites."""
    text = twin.run(card, [])
    if not isinstance(text, str):
        return None
    buffer = card.recent_message
    if not buffer.address:
        buffer.address = card.strings.reserve(_MESSAGE_BYTES)
    data = os.fsencode(text)[: _MESSAGE_BYTES - 1] + b"\0"
    card.program.write(buffer.address, np.frombuffer(data, np.uint8))
    return buffer.address


@adapts("aclAppLog")
def _log(
    card: ServedCard, twin: PyaclCall, level: int, function: str, file: str, line: int, text: str
) -> None:
    twin.run(card, [level, f"{file}:{line}: {function}: {text.rstrip()}"])


@adapts("aclCreateTensorDesc")
def _create_tensor_desc(
    card: ServedCard, twin: PyaclCall, dtype: int, count: int, dims: int, format: int
) -> object:
    sizes = read_array(card, dims, "int64_t", count, subject_of("dims"))
    return twin.run(card, [dtype, sizes, format])


@adapts("aclmdlGetInputDynamicDims")
def _gear_dims(
    card: ServedCard, twin: PyaclCall, desc: int, index: int, target: int, count: int
) -> None:
    gears = twin.run(card, [desc, index, count])
    assert isinstance(gears, list)
    pointers.write(card, target, f"{_DIMS} [{len(gears)}]", gears, "dims")


@adapts("aclrtSetExceptionInfoCallback")
def _set_exception_callback(card: ServedCard, twin: PyaclCall, address: int) -> None:
    """The one call that takes null for a function, to clear it."""
    function = ProgramFunction.at(card, address, subject_of("callback")) if address else None
    twin.run(card, [function])


@adapts("aclSetTensorShapeRange")
def _set_ranges(card: ServedCard, twin: PyaclCall, desc: int, count: int, address: int) -> None:
    twin.run(card, [desc, read_array(card, address, "int64_t [2]", count, subject_of("ranges"))])


@adapts("aclGetTensorDescDimRange")
def _dim_range(
    card: ServedCard, twin: PyaclCall, desc: int, axis: int, room: int, target: int
) -> None:
    pointers.write(card, target, "int64_t [2]", twin.run(card, [desc, axis, room]), "range")


@adapts("aclmdlCreateAndGetOpDesc")
def _describe_op(
    card: ServedCard, twin: PyaclCall, device: int, stream: int, task: int, target: int, room: int
) -> tuple[int, ...]:
    op = twin.run(card, [device, stream, task, room])
    assert isinstance(op, OpDesc)
    pointers.write(card, target, f"char [{len(os.fsencode(op.name)) + 1}]", op.name, "name")
    return op.inputs, op.input_count, op.outputs, op.output_count


def _setting_type(desc: VideoChannelDesc, setting: int, size: int, *, is_exact: bool) -> str:
    """The C type of a channel's setting, for which the program has given so many bytes."""
    needed = desc.parameter_bytes(setting)
    if size < needed or (is_exact and size != needed):
        raise AclError(Code.INVALID_PARAM, Mistake.WRONG_SETTING_SIZE, needed=needed, size=size)
    return f"uint{8 * needed}_t"


def _setting_adapters(prefix: str, kind: type[VideoChannelDesc]) -> None:
    """Register the two calls that take a setting of a video channel by its number."""

    @adapts(f"{prefix}SetChannelDescParam")
    def set_setting(
        card: ServedCard, twin: PyaclCall, handle: int, setting: int, size: int, address: int
    ) -> None:
        desc = card.find(kind, handle)
        subject = subject_of("value")
        c_type = _setting_type(desc, setting, size, is_exact=True)
        value = pointers.read(card, address, c_type, subject)
        if desc.is_callback(setting):
            value = ProgramFunction.at(card, value, subject)
        twin.run(card, [handle, setting, value])

    @adapts(f"{prefix}GetChannelDescParam")
    def get_setting(
        card: ServedCard, twin: PyaclCall, handle: int, setting: int, room: int, target: int
    ) -> int:
        desc = card.find(kind, handle)
        c_type = _setting_type(desc, setting, room, is_exact=False)
        value = desc.parameter(setting)
        number = value.address if isinstance(value, ProgramFunction) else value or 0
        pointers.write(card, target, c_type, number, "value")
        return desc.parameter_bytes(setting)


_setting_adapters("aclvdec", DecoderDesc)
_setting_adapters("aclvenc", EncoderDesc)


def _batch_arrays(
    card: ServedCard, counts_address: int, count: int, *region_addresses: int
) -> list[list[int]]:
    """The count of regions in each source, and then each array of so many regions in all."""
    counts = read_array(card, counts_address, "uint32_t", count, subject_of("counts"))
    regions = [
        read_array(card, address, "void *", sum(counts), "the array of regions")
        for address in region_addresses
    ]
    return [counts, *regions]


@adapts("acldvppVpcBatchCropAsync", "acldvppVpcBatchCropResizeAsync")
def _batch_crop(
    card: ServedCard,
    twin: PyaclCall,
    channel: int,
    sources: int,
    counts_address: int,
    count: int,
    targets: int,
    crops_address: int,
    *others: int,
) -> None:
    counts, crops = _batch_arrays(card, counts_address, count, crops_address)
    twin.run(card, [channel, sources, counts, targets, crops, *others])


@adapts("acldvppVpcBatchCropAndPasteAsync", "acldvppVpcBatchCropResizePasteAsync")
def _batch_crop_and_paste(
    card: ServedCard,
    twin: PyaclCall,
    channel: int,
    sources: int,
    counts_address: int,
    count: int,
    targets: int,
    crops_address: int,
    pastes_address: int,
    *others: int,
) -> None:
    counts, crops, pastes = _batch_arrays(
        card, counts_address, count, crops_address, pastes_address
    )
    twin.run(card, [channel, sources, counts, targets, crops, pastes, *others])
