"""Inputs that come only once, made fit to be read again."""

import pickle
import tempfile
from collections.abc import Iterable, Iterator

from ge_emu.analysis.under_test import ModelUnderTest
from ge_emu.runtime.feeds import Feeds, Sample


class _Spool:
    """They wait in a temporary file that has no name."""

    def __init__(self, samples: Iterable[Sample]) -> None:
        self._file, self._offsets = tempfile.TemporaryFile(), []  # noqa: SIM115
        for sample in samples:
            self._offsets.append(self._file.tell())
            pickle.dump(sample, self._file)

    def __del__(self) -> None:
        self._file.close()

    def __len__(self) -> int:
        return len(self._offsets)

    def __iter__(self) -> Iterator[Sample]:
        for offset in self._offsets:
            self._file.seek(offset)
            yield pickle.load(self._file)


def rereadable(tested: ModelUnderTest, inputs: Iterable[Feeds]) -> Iterable[Feeds]:
    return _Spool(tested.samples(inputs)) if isinstance(inputs, Iterator) else inputs
