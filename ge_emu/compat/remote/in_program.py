"""What `acl.util` must do in the program's own process, wherever the card is."""

from __future__ import annotations

import sys
import threading
from ctypes import c_char_p, c_void_p
from sys import getrefcount, is_finalizing
from typing import Any, Callable

from .arrays import is_array, numpy


class KeptObject:
    """Keeps alive a `bytes`, or an array that owns its memory, whose address the program took."""

    def __init__(self, owner: object, start: int) -> None:
        self._owner = owner
        self.start = start

    @property
    def references(self) -> int:
        return getrefcount(self._owner)

    @property
    def is_dead(self) -> bool:
        """Whether nothing else holds it, so that on a card its address would dangle."""
        return self.references <= _OUR_REFERENCES


_OUR_REFERENCES = KeptObject(bytearray(), 0).references


def _extent(data: Any) -> tuple[int, int]:
    """The address and the size of a `bytes` or an array."""
    if isinstance(data, bytes):
        return c_void_p.from_buffer(c_char_p(data)).value or 0, len(data)
    return data.ctypes.data, data.nbytes


def locate_bytes(data: object) -> tuple[int, int, KeptObject]:
    """The address and the size of the argument of `bytes_to_ptr`, and its keeper."""
    if not isinstance(data, bytes):
        raise ValueError(f"acl.util.bytes_to_ptr takes bytes, not {type(data).__name__}")
    address, size = _extent(data)
    return address, size, KeptObject(data, address)


def locate_array(call_name: str, array: Any, makes_contiguous: bool) -> dict[str, Any]:
    """Say where an array lies, or its contiguous copy, and what owns that memory if we can tell."""
    if not is_array(array):
        raise ValueError(f"{call_name} takes an array, not {type(array).__name__}")
    if makes_contiguous:
        array = numpy().asarray(array, order="C")
    extent = _extent(array)
    place = {
        "array": array,
        "content": (*extent, array.dtype, array.shape),
        "is_contiguous": array.flags.c_contiguous,
    }
    ndarray = numpy().ndarray
    owner = array
    while isinstance(owner, ndarray) and owner.base is not None:
        owner = owner.base
    # Of other owners, such as torch's, we cannot tell when the memory goes.
    if isinstance(owner, (bytes, ndarray)):
        start, size = extent if owner is array else _extent(owner)
        place["owner"] = start, size, KeptObject(owner, start)
    return place


class _ViewedBytes:
    def __init__(self, address: int, size: int, keeps: object) -> None:
        self.keeps = keeps
        data = address, False
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": data}


def view(address: int, size: int, type_letter: str, shape: tuple[int, ...], keeps: object) -> Any:
    """An array over these bytes, which holds on to `keeps`."""
    return numpy().asarray(_ViewedBytes(address, size, keeps)).view(type_letter).reshape(shape)


class WorkerThread(threading.Thread):
    """A thread of `acl.util.start_thread`. It is a daemon, since pyACL's keep no process alive."""

    failure: Exception | None = None

    def run(self) -> None:
        try:
            super().run()
        except Exception as error:  # of the user's function: stop_thread raises it again
            self.failure = error
            raise


def start_worker(function: Callable[..., object], argument: object) -> tuple[Any, WorkerThread]:
    """Start a thread, and return its id with it."""
    worker = WorkerThread(target=function, args=[] if argument is None else [argument], daemon=True)
    worker.start()
    return worker.ident, worker


def is_current(worker: WorkerThread) -> bool:
    return not is_finalizing() and worker is threading.current_thread()


def join_worker(worker: WorkerThread) -> None:
    """Wait for a thread to end, and raise if its function did."""
    if not is_finalizing():  # by then Python has stopped it, and it would never end
        worker.join()
    if worker.failure:
        raise RuntimeError(f"the thread's function raised {worker.failure!r}") from worker.failure


def running_threads() -> list[int]:
    return list(sys._current_frames())  # noqa: SLF001
