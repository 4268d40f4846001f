"""The native custom-op library."""

import ctypes
import functools

from ge_emu.base.built_files import built_file


@functools.cache
def library_path() -> str:
    """The file to pass to onnxruntime's `register_custom_ops_library`."""
    return str(built_file("libge_emu.so"))


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL(library_path())


def instruction_sets() -> list[str]:
    """The values of GE_EMU_ISA that this CPU can run, the default first."""
    query = library().ge_emu_instruction_sets
    query.restype = ctypes.c_char_p
    return query().decode().split()
