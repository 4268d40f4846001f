"""The sample of one model's inputs that `--record` keeps, which all processes share.

An input's rank is a hash of its content, and the sample is the inputs of the lowest ranks that fit
the caps. So every distinct input has the same chance, whenever and wherever it ran, and one that
is repeated counts once.
"""

import contextlib
import fcntl
import hashlib
import itertools
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np

from ge_emu.base.array_files import archive
from ge_emu.base.errors import GeError
from ge_emu.card.run_files import ModelOrigin
from ge_emu.card.settings import MEGABYTE, CardSettings

MOST_SAMPLES = 64
MOST_MEGABYTES = 256
_SAMPLE_NAME = re.compile(r"\d{6,}-([0-9a-f]{16})\.npz")  # the run's number, and its rank
_ABOVE_ALL_RANKS = "g"
_PARTIAL = ".partial"


def _rank(arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(repr((name, array.shape)).encode())
        is_text = array.dtype.hasobject
        digest.update(repr(array.tolist()).encode() if is_text else array.tobytes())
    return digest.hexdigest()[:16]


class SampleFolder:
    """One model's folder under that of `--record`. It is always new, so it has no user's file.

    In the card's folder a link leads to it, and another names the lowest rank that was dropped.
    """

    def __init__(self, settings: CardSettings, origin: ModelOrigin) -> None:
        self._root = Path(settings.record)
        self._origin = origin
        self._link = Path(settings.record_owner, f"{origin.key}.samples")
        self._limit_file = self._link.with_suffix(".limit")
        self._limit = _ABOVE_ALL_RANKS

    @property
    def path(self) -> Path | None:
        """The folder, or None before the first sample."""
        return self._link.readlink() if self._link.is_symlink() else None

    def files(self) -> dict[str, Path]:
        """The samples by their ranks, lowest first."""
        folder = self.path
        if folder is None:
            return {}
        matches = (_SAMPLE_NAME.fullmatch(path.name) for path in folder.glob("*.npz"))
        return dict(sorted((match[1], folder / match[0]) for match in matches if match))

    def offer(
        self, arrays: Mapping[str, np.ndarray], run: int, save_model: Callable[[Path], None]
    ) -> None:
        """Save a run's inputs if they belong in the sample, and drop those that they displace."""
        if sum(array.nbytes for array in arrays.values()) > MOST_MEGABYTES * MEGABYTE:
            raise GeError(f"they take more than {MOST_MEGABYTES} MB")
        rank = _rank(arrays)
        if rank >= self._limit:
            return
        with self._locked():
            if self._limit_file.is_symlink():
                self._limit = str(self._limit_file.readlink())
            files = self.files()
            if rank >= self._limit or rank in files:
                return
            folder = self.path or self._claim(save_model)
            data = archive(arrays)
            sizes = {known: path.stat().st_size for known, path in files.items()}
            self._make_room(files, sizes | {rank: len(data)})
            if rank < self._limit:
                try:
                    (folder / _PARTIAL).write_bytes(data)
                    (folder / _PARTIAL).rename(folder / f"{run:06d}-{rank}.npz")
                finally:
                    (folder / _PARTIAL).unlink(missing_ok=True)

    def remove_partial_file(self) -> None:
        """Remove what a process that was killed as it wrote has left."""
        if self.path:
            with contextlib.suppress(OSError), self._locked():
                (self.path / _PARTIAL).unlink()

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with self._link.with_suffix(".lock").open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                yield
            finally:  # closing would not unlock it, if another thread has forked meanwhile
                fcntl.flock(file, fcntl.LOCK_UN)

    def _claim(self, save_model: Callable[[Path], None]) -> Path:
        """Make a folder of the model's name, with a number after it if that name is taken."""
        stem = self._origin.name
        for number in itertools.count(1):
            folder = self._root / (stem if number == 1 else f"{stem}-{number}")
            if self._origin.needs_copy and os.path.lexists(model_copy(folder)):
                continue
            with contextlib.suppress(FileExistsError):
                folder.mkdir(parents=True)
                break
        self._link.symlink_to(folder)
        if self._origin.needs_copy:
            save_model(model_copy(folder))
        return folder

    def _make_room(self, files: Mapping[str, Path], sizes: dict[str, int]) -> None:
        """Drop the highest ranks until the rest fit the caps. None so high is taken again."""
        while len(sizes) > MOST_SAMPLES or sum(sizes.values()) > MOST_MEGABYTES * MEGABYTE:
            self._limit = max(sizes)
            del sizes[self._limit]
            # The text of a link is replaced whole, even if this process is killed.
            new_link = self._limit_file.with_suffix(".new")
            new_link.unlink(missing_ok=True)
            new_link.symlink_to(self._limit)
            new_link.replace(self._limit_file)
            if self._limit in files:
                files[self._limit].unlink(missing_ok=True)


def model_copy(folder: Path) -> Path:
    """Where a model that has no file of its own is saved: beside its samples."""
    return folder.with_name(f"{folder.name}.onnx")
