"""The card of a Python application that runs in this very process.

It has all that the card must be told about Python: call sites, threads, objects' lifetimes, and
the interpreter's shutdown.
"""

import atexit
import contextlib
import gc
import multiprocessing.util
import os
import sys
import threading
import weakref

import numpy as np

import ge_emu
from ge_emu.card import pages
from ge_emu.card.card import Card
from ge_emu.card.content import HostBuffer
from ge_emu.card.errors import AclError
from ge_emu.card.memory import MemoryBlock, Span
from ge_emu.card.reports import CallNames, CallSite, CardReport
from ge_emu.card.settings import CardSettings
from ge_emu.compat.host_buffers import HostBuffers

_PACKAGE_FOLDER = ge_emu.__file__.removesuffix("__init__.py")

PYACL_NAMES: CallNames = {
    "finalize": "acl.finalize",
    "set_device": "acl.rt.set_device",
    "set_context": "acl.rt.set_context",
    "memcpy": "acl.rt.memcpy",
    "malloc": "acl.rt.malloc",
    "free": "acl.rt.free",
    "malloc_host": "acl.rt.malloc_host",
    "free_host": "acl.rt.free_host",
    "process_report": "process_report",
    "get_desc": "get_desc",
    "get_output_dims": "get_output_dims",
    "get_cur_output_dims": "get_cur_output_dims",
    "set_dynamic": "set_dynamic_",
    "get_dataset_tensor_desc": "get_dataset_tensor_desc",
    "set_dataset_tensor_desc": "set_dataset_tensor_desc",
    "set_input_aipp": "acl.mdl.set_input_aipp",
    "dvpp_malloc": "acl.media.dvpp_malloc",
    "dvpp_free": "acl.media.dvpp_free",
    "dvpp_create_channel": "dvpp_create_channel",
}


def call_site(name: str) -> CallSite:
    """The call `name`, at the nearest frame of the stack that is not ge-emu's."""
    frame = sys._getframe(1)  # noqa: SLF001
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE_FOLDER):
        frame = frame.f_back
    return CallSite(name, frame.f_code.co_filename, frame.f_lineno)


def reason_of(error: AclError) -> str:
    """The clause that says why a call failed, for the message of a Python exception."""
    return CardReport.of_error(call_site(""), error).reason(PYACL_NAMES)


class PythonApplication:
    """The running interpreter, as the card's `Application`."""

    call_names = PYACL_NAMES
    slots = pages.OWN_SLOTS

    def __init__(self) -> None:
        self.process = os.getpid()
        self.host_buffers = HostBuffers()

    def current_thread(self) -> int:
        return threading.get_ident()

    def is_alive(self, thread: int) -> bool:
        return thread in sys._current_frames()  # noqa: SLF001

    def expect_thread(self, thread: int) -> None:
        """Do nothing, since Python knows all its threads."""

    def has_other_threads(self) -> bool:
        return len(sys._current_frames()) > 1  # noqa: SLF001

    def is_ending(self) -> bool:
        return sys.is_finalizing()

    def host_buffer_at(self, address: int) -> HostBuffer | None:
        return self.host_buffers.use(address)

    def is_mapped(self, address: int, size: int) -> bool:
        return pages.is_mapped(address, size)

    def read(self, address: int, size: int) -> np.ndarray:
        return pages.view(address, size)

    def write(self, address: int, data: np.ndarray) -> None:
        pages.view(address, data.size)[:] = data


class WorkerThread(threading.Thread):
    """A thread of `acl.util.start_thread`. It is a daemon, since pyACL's keep no process alive."""

    failure: Exception | None = None

    def run(self) -> None:
        try:
            super().run()
        except Exception as error:  # of the user's function: stop_thread raises it again
            self.failure = error
            raise


class PythonCard(Card):
    """A `Card`, with the addresses, views and threads that a Python application has taken."""

    def __init__(self, settings: CardSettings) -> None:
        self._application = PythonApplication()
        super().__init__(settings, self._application)
        # By id. The id of a thread that has ended is given out again, even before stop_thread.
        self.workers: dict[int, list[WorkerThread]] = {}
        self._has_new_lock = False

    def entered(self, call: CallSite) -> contextlib.AbstractContextManager[None]:
        if sys.is_finalizing() and not self._has_new_lock:
            # Python has stopped the other threads wherever they were, perhaps with the lock held.
            self._has_new_lock = True
            threading.Condition.__init__(self.lock)
        return super().entered(call)

    def take_address(self, data: bytes | np.ndarray) -> int:
        """The address of an object's data. A use of it after the object has gone is reported."""
        return self._application.host_buffers.take_address(data, self.call)

    def view(self, span: Span) -> np.ndarray:
        """An array over `span`, for the application to keep. A use after a free is reported."""
        mapped = pages.MappedPages(span.address, span.size, keeps=span.host_buffer)
        if span.block:
            self.memory.open_view(span.block, self.call)
            weakref.finalize(mapped, self._close_view, span.block).atexit = False
        return np.asarray(mapped)

    def _close_view(self, block: MemoryBlock) -> None:
        with self.lock:
            self.memory.close_view(block)


_cards: dict[str, PythonCard] = {}  # by their settings' folder
_creation_lock = threading.Lock()


def current_card() -> PythonCard | None:
    """The card that the environment names, made on first use; None outside a virtual card."""
    settings = CardSettings.inherited()
    if settings is None:
        return None
    if settings.folder not in _cards:
        with _creation_lock:
            if settings.folder not in _cards:
                _cards[settings.folder] = PythonCard(settings)
                if multiprocessing.parent_process():  # a forked worker ends without atexit
                    multiprocessing.util.Finalize(None, _end_worker, exitpriority=0)
    return _cards[settings.folder]


def existing_card(settings: CardSettings) -> PythonCard | None:
    """The card with these settings, or None if this process has not used it."""
    return _cards.get(settings.folder)


def close_card(settings: CardSettings) -> None:
    card = _cards.pop(settings.folder, None)
    if card:
        card.close(call_site("the end of the card"))


@atexit.register
def _end_cards() -> None:
    for card in list(_cards.values()):
        card.end()


def _end_worker() -> None:
    gc.collect()  # applications clean up in __del__
    _end_cards()


# As on a card, a forked process has none of its parent's contexts.
os.register_at_fork(after_in_child=_cards.clear)
