"""Writing files: whole or not at all, and over nothing but what the user named or we wrote."""

import contextlib
import fcntl
import itertools
import mmap
import os
import re
import secrets
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ge_emu.base.errors import GeError, GeWarning, system_advice
from ge_emu.base.files import PathLike, command_files, refuse_input

_DRAFT = re.compile(r"\.ge-emu-[0-9a-f]{12}\.tmp")
# An extended attribute, since ATC's formats have no room for a mark. An edit outdates it.
_STAMP = "user.ge_emu.written"


@contextlib.contextmanager
def write_errors(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise GeError(
            f"cannot write {path}: {error.strerror or error}", advice=system_advice(error)
        ) from error


def names_a_folder(path: PathLike) -> bool:
    return os.fspath(path).endswith(("/", "/.")) or os.path.isdir(path)  # noqa: PTH112


def _is_stream(path: Path) -> bool:
    """A pipe or a device, which must not be replaced. /dev/stdout may lead to a plain file."""
    is_device = os.path.realpath(path.parent) in ("/dev", f"/proc/{os.getpid()}/fd")
    return path.exists() and (is_device or not path.is_file())


def _target(path: PathLike) -> Path:
    refuse_input(path)
    if names_a_folder(path):
        raise GeError(f"cannot write {path}: it is a folder, so add a file's name")
    return Path(os.path.realpath(path))


@contextlib.contextmanager
def _draft(folder: Path) -> Iterator[tuple[Path, BinaryIO]]:
    """Locked while its writer lives, which is how a later save tells that it was abandoned."""
    while True:
        path = folder / f".ge-emu-{secrets.token_hex(6)}.tmp"
        with path.open("xb") as file:
            try:
                with contextlib.suppress(OSError):  # a file system with no locks
                    fcntl.flock(file, fcntl.LOCK_EX)
                if path.exists():  # or another save swept it up before it was locked
                    yield path, file
                    return
            finally:
                path.unlink(missing_ok=True)


def _remove_abandoned_drafts(folder: Path) -> None:
    swept = command_files().swept  # a command may write 100,000 results to one folder
    if folder not in swept:
        swept.add(folder)
        for path in folder.glob(".ge-emu-*.tmp"):
            if _DRAFT.fullmatch(path.name) and path.is_file():
                with contextlib.suppress(OSError), path.open("r+b") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    path.unlink()


def _state(path: Path) -> bytes:
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns}".encode()


@contextlib.contextmanager
def writing(path: PathLike) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` only once it is complete."""
    target = _target(path)
    with write_errors(path):
        if _is_stream(Path(path)):
            with Path(path).open("ab") as stream:
                yield stream
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned_drafts(target.parent)
        with _draft(target.parent) as (draft, file):
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            with contextlib.suppress(OSError):  # with no stamp, the file counts as the user's
                os.setxattr(draft, _STAMP, _state(draft))
            os.fsync(file.fileno())
            draft.replace(target)


def write_text(path: PathLike, text: str) -> None:
    with writing(path) as file:
        file.write(text.encode())


def write_result(path: PathLike, data: bytes) -> None:
    """For the fruit of long work. If the disk has filled up since, it goes to another place."""
    try:
        with writing(path) as file:
            file.write(data)
    except GeError as error:
        with contextlib.suppress(OSError):
            handle, spare = tempfile.mkstemp(f"-{Path(path).name[-100:]}", "ge-emu-")
            os.close(handle)
            try:
                Path(spare).write_bytes(data)
            except OSError:
                Path(spare).unlink()
                raise
            raise GeError(f"{error}; it is saved as {spare} instead") from error
        raise


def check_folder(folder: PathLike) -> None:
    """Fail now if no file can be made there. It leaves nothing behind."""
    with write_errors(folder):
        _try_a_draft(Path(os.path.realpath(folder)))


def _try_a_draft(folder: Path) -> None:
    with _draft(next(place for place in (folder, *folder.parents) if place.exists())) as (_, file):
        file.write(b"\0")  # a full disk still has room for an empty file
        file.flush()


def reserve(path: PathLike) -> Path:
    """Fail now, ahead of the work, if the file cannot be written."""
    target, reserved = _target(path), command_files().reserved
    with write_errors(path):
        if not _is_stream(Path(path)):
            if str(target) in reserved:
                raise GeError(f"{path} is named for two outputs, which must be different files")
            _try_a_draft(target.parent)
            reserved.add(str(target))
    return Path(path)


def is_ours(path: Path, mark: bytes = b"") -> bool:
    """Whether it is as we wrote it, or holds a `mark` that only our files of its kind have."""
    with contextlib.suppress(OSError):
        if os.getxattr(path, _STAMP) == _state(path):
            return True
    if mark and path.is_file():
        with (
            contextlib.suppress(OSError, ValueError),
            path.open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
        ):
            return content.find(mark) >= 0
    return False


def disown(path: Path) -> None:
    """For a file of ours that holds the user's words too."""
    with contextlib.suppress(OSError):
        os.removexattr(path, _STAMP)


def unclaimed(path: Path, mark: bytes = b"", content: bytes | None = None) -> Path:
    """For a name that the user did not choose: it, or a numbered one if their file has it.

    A file that has the very `content` that is to be written can lose nothing.
    """

    def is_free(place: Path) -> bool:
        if not os.path.lexists(place) or is_ours(place, mark):
            return True
        return content is not None and place.is_file() and place.read_bytes() == content

    numbered = (path.with_suffix(f".{number}{path.suffix}") for number in itertools.count(1))
    with write_errors(path):
        free = next(filter(is_free, itertools.chain([path], numbered)))
    if free != path:
        message = f"{path} is not known to be ge-emu's, so it stays, and the new file is {free}"
        warnings.warn(message, GeWarning, stacklevel=2)
    return free


class Destination:
    """Where a command's file goes: as the user named it, or else under its `default` name.

    `given` may be a folder. It is tried at once, and the name is settled when the file is written.
    """

    def __init__(self, given: PathLike | None, default: PathLike, mark: bytes = b"") -> None:
        self._is_named, self._mark = given is not None and not names_a_folder(given), mark
        if given is None:
            self.path = Path(default)
        else:
            self.path = Path(given) if self._is_named else Path(given, Path(default).name)
        if self._is_named:
            reserve(self.path)
        else:
            check_folder(self.path.parent)

    def settled(self, content: bytes | None = None) -> Path:
        if not self._is_named:
            self.path, self._is_named = unclaimed(self.path, self._mark, content), True
        return self.path

    def write(self, content: str | bytes) -> Path:
        data = content.encode() if isinstance(content, str) else content
        write_result(self.settled(data), data)
        return self.path
