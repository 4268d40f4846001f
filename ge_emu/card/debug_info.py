"""Finds the source of compiled code, from a binary's debug information or its symbols.

binutils' addr2line is not used, since some releases name the wrong file for code in a header.
"""

import bisect
import contextlib
import ctypes
import functools
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from elftools.elf.elffile import ELFFile

from ge_emu.card.source_places import SourcePlace

_INNERMOST_BRACKETS = re.compile(r"<[^<>]*>|\([^()]*\)( const)?")


def look_up(binary: str, address: int) -> SourcePlace:
    """The source of the instruction at `address`, as far as the binary tells."""
    place = None
    with contextlib.suppress(Exception):  # pyelftools raises all kinds, and the report must be made
        place = _place(binary, Path(binary).stat().st_mtime_ns, address)
    return place or SourcePlace(f"{binary}+{address:#x}", 0)


@functools.lru_cache(4096)
def _place(binary: str, version: int, address: int) -> SourcePlace | None:
    debug_info = _debug_info(binary, version)
    function = debug_info.function_at(address)
    place = debug_info.line_at(address)
    # A line of the standard library that was inlined says less than the function around it.
    if place and not (function and place.is_in_standard_library):
        return place
    return SourcePlace(binary, 0, function) if function else None


@functools.lru_cache(4)
def _debug_info(binary: str, version: int) -> "_DebugInfo":
    """Read a binary. `version` keeps one that has been built again apart from the last."""
    with Path(binary).open("rb") as file:
        return _DebugInfo(ELFFile(file))


class _DebugInfo:
    """The functions and the line tables of one binary."""

    def __init__(self, elf: Any) -> None:
        table = elf.get_section_by_name(".symtab") or elf.get_section_by_name(".dynsym")
        symbols = table.iter_symbols() if table else ()
        self._functions = sorted(
            (symbol["st_value"], symbol["st_size"], symbol.name)
            for symbol in symbols
            if symbol["st_info"]["type"] == "STT_FUNC" and symbol["st_size"]
        )
        self._dwarf = None
        with contextlib.suppress(Exception):  # such as sections in zstd; the symbols still serve
            if elf.has_dwarf_info(strict=True):
                self._dwarf = elf.get_dwarf_info()

    def function_at(self, address: int) -> str:
        """The name of the function, without its parameters, or ""."""
        index = bisect.bisect(self._functions, (address + 1,))
        if not index:
            return ""
        start, size, name = self._functions[index - 1]
        return _without_arguments(_demangled(name)) if address < start + size else ""

    def line_at(self, address: int) -> SourcePlace | None:
        with contextlib.suppress(Exception):  # a form that pyelftools cannot read, as DWARF64
            for unit in self._units_that_may_hold(address):
                assert self._dwarf is not None
                program = self._dwarf.line_program_for_CU(unit)
                row = _row_at(program, address) if program else None
                if row and row.line:
                    return SourcePlace(_file_name(unit, program, row.file), row.line)
        return None

    def _units_that_may_hold(self, address: int) -> list[Any]:
        """The unit that the index of addresses gives, or else those that it lacks, as Clang's."""
        if self._dwarf is None:
            return []
        index = self._dwarf.get_aranges()
        entries = index.entries if index else []
        for entry in entries:
            if entry.begin_addr and 0 <= address - entry.begin_addr < entry.length:
                return [self._dwarf.get_CU_at(entry.info_offset)]
        indexed = {entry.info_offset for entry in entries}
        return [unit for unit in self._dwarf.iter_CUs() if unit.cu_offset not in indexed]


def _row_at(program: Any, address: int) -> Any:
    for sequence in _sequences(program):
        # The linker leaves the rows of code that it has dropped at address 0.
        if sequence[0].address:
            for row, following in itertools.pairwise(sequence):
                if row.address <= address < following.address:
                    return row
    return None


def _sequences(program: Any) -> Iterator[list[Any]]:
    """The rows of a line table, for each stretch of code."""
    rows = []
    for entry in program.get_entries():
        if entry.state:
            rows.append(entry.state)
            if entry.state.end_sequence:
                yield rows
                rows = []


def _file_name(unit: Any, program: Any, number: int) -> str:
    build_folder = unit.get_top_DIE().attributes.get("DW_AT_comp_dir")
    folders = list(program["include_directory"])
    if program["version"] < 5:  # these tables then count from 1
        folders.insert(0, b"")
        number -= 1
    file = program["file_entry"][number]
    parts = build_folder.value if build_folder else b"", folders[file.dir_index], file.name
    return os.path.normpath(Path(*map(os.fsdecode, parts)))


def _without_arguments(name: str) -> str:
    """A function's name without its parameters and the arguments of its templates."""
    name = name.replace("(anonymous namespace)::", "")
    while _INNERMOST_BRACKETS.search(name):
        name = _INNERMOST_BRACKETS.sub("", name)
    return name


def _demangled(name: str) -> str:
    if not name.startswith("_Z"):
        return name
    demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    demangle.restype = ctypes.POINTER(ctypes.c_char)
    text = demangle(name.encode(), None, None, ctypes.byref(ctypes.c_int()))
    if not text:
        return name
    demangled = ctypes.string_at(text).decode()
    ctypes.CDLL(None).free(text)
    return demangled
