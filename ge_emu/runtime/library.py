"""The native custom-op library."""

import ctypes
import functools
import sys
from pathlib import Path


@functools.cache
def library_path() -> str:
    """The file to pass to onnxruntime's `register_custom_ops_library`."""
    # An editable install has the built files in another folder than the source.
    for folder in sys.modules["ge_emu"].__path__:
        if (path := Path(folder, "lib", "libge_emu.so")).exists():
            return str(path)
    raise ImportError("ge-emu's native library is not built: install the package with pip")


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL(library_path())


def instruction_sets() -> list[str]:
    """The values of GE_EMU_ISA that this CPU can run, the default first."""
    query = library().ge_emu_instruction_sets
    query.restype = ctypes.c_char_p
    return query().decode().split()
