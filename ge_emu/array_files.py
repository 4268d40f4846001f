"""Arrays in .npy and .npz files."""

import zipfile
import zlib
from collections.abc import Mapping

import numpy as np

from ge_emu.errors import GeError
from ge_emu.files import PathLike, reading, writing


def read_arrays(path: PathLike) -> np.ndarray | dict[str, np.ndarray]:
    """The array in a .npy file, or the arrays in a .npz file."""
    try:
        with reading(path) as name, name.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise GeError(f"{path} is cut off, or is not a .npy or .npz file of numbers") from error


def write_arrays(path: PathLike, arrays: Mapping[str, np.ndarray]) -> None:
    """Like np.savez, which cannot take an array named `file`."""
    with writing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.astype(str) if array.dtype == object else array)
