"""Reading and writing users' files, with errors that name the file."""

import contextlib
import json
import os
import secrets
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ge_emu.errors import GeError

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def reading(path: PathLike) -> Iterator[Path]:
    try:
        yield Path(path)
    except OSError as error:
        raise GeError(f"cannot read {path}: {error.strerror or error}") from error


@contextlib.contextmanager
def writing(path: PathLike) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` only once it is complete."""
    target = Path(path)
    draft = target.parent / f".ge-emu-{secrets.token_hex(6)}.tmp"
    try:
        if target.exists() and not target.is_file():  # a pipe or a device must not be replaced
            with target.open("wb") as file:
                yield file
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise GeError(f"cannot write {path}: {error.strerror or error}") from error


def write_text(path: PathLike, text: str) -> None:
    with writing(path) as file:
        file.write(text.encode())


def read_text(path: PathLike) -> str:
    """Bytes that are not UTF-8, as in comments saved in GBK, become U+FFFD."""
    with reading(path) as file:
        text = file.read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text:
        raise GeError(f"{path} is not UTF-8 text; if it is UTF-16, save it again as UTF-8")
    return text


def read_json(path: PathLike) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        found = error.doc[error.pos : error.pos + 1] or "the end of the file"
        raise GeError(
            f"{path}, line {error.lineno}: not valid JSON at {found!r} ({error.msg})"
        ) from error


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
