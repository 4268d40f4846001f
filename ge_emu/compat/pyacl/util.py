"""`acl.util`: between Python's objects and addresses, and threads. C has none of these calls."""

import contextlib
import math
import operator
import warnings
from collections.abc import Iterator

import numpy as np

from ge_emu.card.content import HostData
from ge_emu.card.errors import AclError, Code
from ge_emu.card.mistakes import Mistake
from ge_emu.card.pages import pattern_bytes
from ge_emu.compat.errors import CardError
from ge_emu.compat.pyacl.calls import UTIL, Unsigned
from ge_emu.compat.python_card import PythonCard, reason_of
from ge_emu.compat.remote import in_program

_DTYPES = {np.dtype(letter).num: np.dtype(letter) for letter in "?bBhHiIlLqQfdFDe"}  # by number
_MEMORY = "this memory"  # what a report calls it
_MOST_AXIS_SIZE = 2**40
_warning_registry: dict = {}  # in which `warnings` notes the lines that it has warned of


def _warn_deprecated(card: PythonCard, successor: str) -> None:
    call = card.call
    message = f"{call.name} will be deprecated: use acl.util.{successor}"
    warnings.warn_explicit(
        message, DeprecationWarning, call.file, call.line, "acl", _warning_registry
    )


def _take_address(
    card: PythonCard, array: object, makes_contiguous: bool
) -> tuple[int, np.ndarray]:
    """The address and the array, for one of the deprecated calls that take an array."""
    place = card.in_program(in_program.locate_array, card.call.name, array, makes_contiguous)
    _warn_deprecated(card, "bytes_to_ptr")
    if not place["is_contiguous"]:
        card.report(Mistake.ADDRESS_OF_STRIDED_ARRAY)
    content = HostData(*place["content"])
    if "owner" in place:
        card.note_address(content, *place["owner"])
    return content.address, place["array"]


@contextlib.contextmanager
def _raising(card: PythonCard) -> Iterator[None]:
    """Raise for a call that has no code to return. On a card a bad address ends the process."""
    try:
        yield
    except AclError as error:
        card.report(error.mistake, error.subject, **error.fields)
        raise CardError(f"{card.call.name}: {reason_of(error)}") from None


@UTIL.getter(on_error=0)
def bytes_to_ptr(card: PythonCard, data: object) -> int:
    address, size, kept = card.in_program(in_program.locate_bytes, data)
    card.note_address(HostData(address, size), address, size, kept)
    return address


@UTIL.getter(on_error=0)
def numpy_to_ptr(card: PythonCard, data: object) -> int:
    address, _ = _take_address(card, data, makes_contiguous=False)
    return address


@UTIL.getter(on_error=None)
def numpy_contiguous_to_ptr(card: PythonCard, data: object) -> tuple[int, np.ndarray]:
    return _take_address(card, data, makes_contiguous=True)


@UTIL.getter(on_error=b"")
def ptr_to_bytes(card: PythonCard, address: Unsigned, size: Unsigned) -> bytes:
    if not size:
        return b""
    with _raising(card):
        held = card.clipped_span(address, size, _MEMORY).size
        span = card.host_span(address, held, _MEMORY)
    card.check_reading(span)
    return span.array.tobytes() + pattern_bytes(size - held)


@UTIL.getter(on_error=None)
def ptr_to_numpy(card: PythonCard, address: Unsigned, shape: tuple, type_number: int) -> np.ndarray:
    """A view of the memory, and not a copy."""
    sizes = tuple(map(operator.index, shape))
    if type_number not in _DTYPES or not all(0 <= size < _MOST_AXIS_SIZE for size in sizes):
        raise ValueError(f"{card.call.name}: no array has type {type_number} and shape {sizes}")
    _warn_deprecated(card, "ptr_to_bytes")
    dtype = _DTYPES[type_number]
    with _raising(card):
        span = card.host_span(address, math.prod(sizes) * dtype.itemsize, _MEMORY, is_read=False)
    return card.view(span, dtype, sizes)


@UTIL.call(on_error=0)
def start_thread(card: PythonCard, function: object, argument: object) -> int:
    if not callable(function):
        raise TypeError("acl.util.start_thread: argument 1 must be callable")
    thread, worker = card.in_program(in_program.start_worker, function, argument)
    card.workers.setdefault(thread, []).append(worker)
    return thread


@UTIL.call(cleans_up=True)
def stop_thread(card: PythonCard, thread: Unsigned) -> None:
    """Wait for a thread to end, and raise if its function did."""
    workers = card.workers.get(thread)
    if not workers or card.in_program(in_program.is_current, workers[0]):
        raise AclError(Code.INVALID_PARAM, Mistake.NO_SUCH_THREAD, is_quiet=not thread)
    card.in_program(in_program.join_worker, workers.pop(0))
