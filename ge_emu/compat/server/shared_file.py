"""The memory that the program and the server both have: one file with no name, mostly holes."""

import errno
import mmap
import os
import threading

import numpy as np

from ge_emu.card import pages

# A page that holds the pattern costs memory here. Past this many bytes of live blocks, a new block
# gets it only at its start.
_MOST_PATTERN_BYTES = 2**30
_LEAST_PATTERN_BYTES = 2**12
_PATTERN_CHUNK = memoryview(pages.pattern_bytes(2**18))


class SharedFile:
    """Hands out parts of the file, and maps them into the server."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.pattern_bytes_left = _MOST_PATTERN_BYTES
        self._size = 0
        self._lock = threading.Lock()
        self.shows_touches = self._takes_single_pages()

    def _takes_single_pages(self) -> bool:
        """Whether a touch fills one page alone. With huge pages, a neighbour's would fill more."""
        _, memory = self.new_part(2**22)
        os.pwrite(self.descriptor, b"\0", 0)
        has_one_page = os.fstat(self.descriptor).st_blocks * 512 == mmap.PAGESIZE
        memory.madvise(mmap.MADV_REMOVE)
        return has_one_page

    def new_part(self, length: int) -> tuple[int, mmap.mmap]:
        """The offset of so many new bytes, and the server's mapping of them."""
        with self._lock:
            offset = self._size
            try:
                os.ftruncate(self.descriptor, offset + length)
                memory = mmap.mmap(self.descriptor, length, offset=offset)
            except (OSError, OverflowError):
                raise MemoryError(f"this host cannot map {length} more bytes") from None
            self._size += length
        memory.madvise(mmap.MADV_DONTDUMP)
        return offset, memory


class SharedSlab(pages.Slab):
    """A slab that the program has mapped too, at `start`."""

    is_shared = True

    def __init__(self, file: SharedFile, offset: int, memory: mmap.mmap, start: int) -> None:
        self._file = file
        self._memory = memory
        self._offset = offset
        self._pattern_sizes: dict[int, int] = {}  # of each live block, by address
        super().__init__(len(memory), start)

    def _map(self) -> int:
        return np.frombuffer(self._memory, np.uint8).ctypes.data

    def show_pattern(self, address: int, size: int) -> None:
        size = min(size, max(self._file.pattern_bytes_left, _LEAST_PATTERN_BYTES))
        self._file.pattern_bytes_left -= size
        self._pattern_sizes[address] = size
        start = self._offset + address - self.start
        # The kernel fills new pages faster than faults through the mapping would.
        for done in range(0, size, len(_PATTERN_CHUNK)):
            os.pwrite(self._file.descriptor, _PATTERN_CHUNK[: size - done], start + done)

    def drop(self, address: int, size: int) -> None:
        self._file.pattern_bytes_left += self._pattern_sizes.pop(address, 0)
        self._memory.madvise(mmap.MADV_REMOVE, address - self.start, pages.slot_size(size))

    def discard(self) -> None:
        """Give the host all its pages back."""
        self._memory.madvise(mmap.MADV_REMOVE)

    def watch(self, address: int, size: int) -> bool:
        self.drop(address, size)
        return self._file.shows_touches and not self.was_touched(address, size)

    def was_touched(self, address: int, size: int) -> bool:
        start = self._offset + address - self.start
        try:
            first_page = os.lseek(self._file.descriptor, start, os.SEEK_DATA)
        except OSError as error:
            return error.errno != errno.ENXIO  # which says that only holes follow
        return first_page < start + pages.slot_size(size)

    def unwatch(self, address: int, size: int) -> None:
        """Do nothing, since the slot's next block writes the pattern."""
