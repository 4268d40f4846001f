"""Reading and writing users' files, with errors that name the file."""

import contextlib
import csv
import io
import json
import math
import os
import secrets
import shutil
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, BinaryIO

from ge_emu.errors import GeError, punctuation_hint

PathLike = str | os.PathLike[str]


_inputs: ContextVar[set[str]] = ContextVar("inputs")


@contextlib.contextmanager
def protecting_inputs() -> Iterator[None]:
    """Within the block, a file that has been read cannot be written over."""
    token = _inputs.set(set())
    try:
        yield
    finally:
        _inputs.reset(token)


def is_same_file(first: PathLike | None, second: PathLike | None) -> bool:
    return bool(first and second and os.path.realpath(first) == os.path.realpath(second))


def allow_update(path: PathLike) -> None:
    _inputs.get(set()).discard(os.path.realpath(path))


@contextlib.contextmanager
def reading(path: PathLike) -> Iterator[Path]:
    _inputs.get(set()).add(os.path.realpath(path))
    try:
        yield Path(path)
    except OSError as error:
        raise GeError(f"cannot read {path}: {error.strerror or error}") from error


@contextlib.contextmanager
def writing(path: PathLike) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` only once it is complete."""
    if os.path.realpath(path) in _inputs.get(set()):
        raise GeError(f"{path} is an input of this command, and would be overwritten")
    given, target = Path(path), Path(os.path.realpath(path))
    draft = target.parent / f".ge-emu-{secrets.token_hex(6)}.tmp"
    try:
        if given.exists() and not given.is_file():  # a pipe or a device must not be replaced
            with given.open("wb") as file:
                yield file
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise GeError(f"cannot write {path}: {error.strerror or error}") from error


def write_text(path: PathLike, text: str) -> None:
    with writing(path) as file:
        file.write(text.encode())


def csv_text(rows: Iterable[Sequence[object]], text_columns: Collection[int]) -> str:
    """A spreadsheet would run a name that starts like a formula, so it gets a quote in front."""

    def as_text(cell: str) -> str:
        is_formula = cell.lstrip()[:1] in tuple("=+-@") or cell[:1] in ("\t", "\r")
        return f"'{cell}" if is_formula else cell

    text = io.StringIO()
    csv.writer(text).writerows(
        [as_text(str(cell)) if place in text_columns else cell for place, cell in enumerate(row)]
        for row in rows
    )
    return text.getvalue()


def for_json(item: Any) -> Any:
    """JSON has no Inf or NaN: those become None."""
    if isinstance(item, dict):
        return {key: for_json(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return list(map(for_json, item))
    return None if isinstance(item, float) and not math.isfinite(item) else item


def read_text(path: PathLike) -> str:
    """Bytes that are not UTF-8, as in comments saved in GBK, become U+FFFD."""
    with reading(path) as file:
        text = file.read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text:
        raise GeError(f"{path} is not UTF-8 text; if it is UTF-16, save it again as UTF-8")
    return text


def numbered_lines(path: PathLike) -> Iterator[tuple[str, str]]:
    """Each line that says something, after its place for an error message."""
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if text := line.strip():
            yield f"{path}, line {number}", text


def read_json(path: PathLike) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        found = error.doc[error.pos : error.pos + 1] or "the end of the file"
        raise GeError(
            f"{path}, line {error.lineno}: not valid JSON at {found!r} ({error.msg})"
            + punctuation_hint(found)
        ) from error
    except (RecursionError, ValueError) as error:
        raise GeError(f"{path} nests too deep, or has a number that is too long") from error
