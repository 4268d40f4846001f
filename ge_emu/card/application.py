"""What the card needs to know about the application that calls it."""

from typing import Protocol

import numpy as np

from ge_emu.card.content import HostBuffer
from ge_emu.card.pages import Slots
from ge_emu.card.reports import CallNames, CallSite


class Application(Protocol):
    """One process of the user's program, as its binding sees it.

    A thread is known by the number that the application itself uses, as when it subscribes one to
    a stream's callbacks.
    """

    process: int  # its id
    slots: Slots  # the address space of its blocks

    def names_for(self, call: CallSite) -> CallNames:
        """The calls' names in the language that made this one."""

    def current_thread(self) -> int:
        """The thread whose call the card is serving."""

    def is_alive(self, thread: int) -> bool:
        """Whether that thread is running."""

    def has_left_call(self) -> bool:
        """Whether the current thread no longer waits for its call, as when it was cancelled."""

    def expect_thread(self, thread: int) -> None:
        """Note that the application has just named a thread, which may not have called yet."""

    def has_other_threads(self) -> bool:
        """Whether any thread but the current one is running."""

    def is_ending(self) -> bool:
        """Whether the process is shutting down, so that no other thread will run again."""

    def host_buffer_at(self, address: int) -> HostBuffer | None:
        """The application's object that holds `address`, or None if the binding knows of none."""

    def is_mapped(self, address: int, size: int) -> bool:
        """Whether these bytes are the application's memory."""

    def read(self, address: int, size: int) -> np.ndarray:
        """Bytes that `is_mapped`, outside any block. They may be a copy, so do not write them."""

    def write(self, address: int, data: np.ndarray) -> None:
        """Write bytes that `is_mapped`, outside any block."""
