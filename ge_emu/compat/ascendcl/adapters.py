"""The C calls whose arguments are not those of their pyACL twins.

Each function takes the card, the twin, and C's arguments without those that take results.
"""

import ctypes
import os
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from ge_emu.card.errors import AclError, Code
from ge_emu.card.mistakes import Mistake
from ge_emu.compat.ascendcl import pointers, values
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
    array = f"{_DIMS} [{len(gears)}]"
    card.host_span(target, ctypes.sizeof(values.c_type(array)), subject_of("dims"), is_read=False)
    pointers.write(card, target, array, gears)


@adapts("aclrtLaunchCallback")
def _launch_callback(
    card: ServedCard, twin: PyaclCall, function: ProgramFunction | None, *others: int
) -> None:
    if function is None:
        raise AclError(Code.INVALID_PARAM, Mistake.NULL_ADDRESS, subject_of("function"))
    twin.run(card, [function, *others])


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
