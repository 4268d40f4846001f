"""Weights by name, in .npz and .safetensors files."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

from ge_emu.array_files import read_arrays, write_arrays
from ge_emu.errors import GeValueError
from ge_emu.files import PathLike, reading, writing
from ge_emu.schema.dtypes import BFLOAT16


def _is_npz(path: PathLike) -> bool:
    suffix = Path(path).suffix.lower()
    if suffix not in (".npz", ".safetensors"):
        raise GeValueError(f"{path}: weights go in a .npz or a .safetensors file")
    return suffix == ".npz"


def read(path: PathLike) -> dict[str, np.ndarray]:
    if _is_npz(path):
        if not isinstance(arrays := read_arrays(path), dict):
            raise GeValueError(f"{path} holds one array with no name")
        return arrays
    try:
        with reading(path):
            return safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise GeValueError(f"{path} is cut off, or is not a safetensors file") from error


def write(path: PathLike, arrays: Mapping[str, np.ndarray]) -> None:
    if _is_npz(path):  # which has no bfloat16; float32 holds it exactly
        write_arrays(
            path, {n: a.astype(np.float32) if a.dtype == BFLOAT16 else a for n, a in arrays.items()}
        )
    else:
        with writing(path) as file:
            file.write(safetensors.numpy.save(dict(arrays)))
