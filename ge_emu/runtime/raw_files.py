"""A .bin file does not say its dtype, and numpy's `tofile` writes whichever the array has."""

from pathlib import Path

import numpy as np

from ge_emu.base.errors import GeError
from ge_emu.graph.dtypes import FLOAT16, FLOAT32, FLOAT64, INT32, INT64, DType

_SAMPLED_BYTES = 2**20


def _strange(values: np.ndarray) -> np.ndarray:
    """Numbers that few inputs hold, and that most bytes of another dtype look like."""
    if values.dtype.kind == "i":
        return np.abs(values.astype(FLOAT64)) >= 2**24
    size = np.abs(values.astype(FLOAT64))
    is_mask = size >= np.finfo(values.dtype).max
    return ~((size == 0) | is_mask | ((size > 1e-10) & (size < 1e10)))


def _likelier_dtype(data: bytes, dtype: DType, has_room: bool) -> object:
    def read(other: DType) -> np.ndarray:
        count = min(len(data), _SAMPLED_BYTES) // other.itemsize
        return np.frombuffer(data, other, 0 if len(data) % other.itemsize else count)

    def is_ordinary(other: DType) -> bool:
        return bool(read(other).any()) and _strange(read(other)).mean() < 0.01

    if dtype not in (FLOAT16, FLOAT32, FLOAT64, INT32, INT64) or not data:
        return None
    values = read(dtype)
    others = [
        o for o in (FLOAT64, INT64, FLOAT32, INT32) if has_room or o.itemsize == dtype.itemsize
    ]
    share = _strange(values).mean()
    # Large integers may be hashes, so only nearly all of them tell.
    if share * len(values) > 1 and share >= (
        0.4 if dtype.kind == "i" else 1 / 64 if dtype == FLOAT16 else 1 / 8
    ):
        if (found := next(filter(is_ordinary, others), None)) is not None:
            return found
        size = np.abs(values[_strange(values)])
        if has_room and dtype == FLOAT32 and len(set(size[size > 1].tolist())) > 4:
            return "uint8" if (size < 1).any() else None
    # Whole numbers of twice the width fill only every other word.
    if has_room and dtype == FLOAT32 and is_ordinary(FLOAT64) and not values[::2].any():
        wide = read(FLOAT64)
        return FLOAT64 if len(set(wide.tolist())) > 2 or not (wide % 1).any() else None
    if has_room and dtype == INT32 and is_ordinary(INT64) and np.count_nonzero(read(INT64)) > 2:
        return INT64
    return None


def check_raw(path: Path, data: bytes, dtype: DType, has_room: bool) -> None:
    """`has_room` if the file's length alone would not give away a dtype of another width."""
    with np.errstate(all="ignore"):
        likelier = _likelier_dtype(data, dtype, has_room)
    if likelier is not None:
        raise GeError(
            f"{path} must hold {dtype}, but its bytes look like {likelier}: write it again as "
            f"{dtype}, or as a .npy file, which says its dtype and is taken as it is"
        )
