"""The inputs of one evaluation: checked, named, numbered, and readable more than once."""

import pickle
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Protocol, runtime_checkable

from ge_emu.analysis.variant import shapes_of
from ge_emu.base.errors import GeError
from ge_emu.compiler.model import CompiledModel
from ge_emu.runtime.feeds import FeedFiles, Feeds, InputChecker, Sample, random_feeds
from ge_emu.runtime.pictures import Pictures

Shapes = tuple[tuple[int, ...], ...]  # of one sample, in the order of the model's inputs


@runtime_checkable
class InputSource(Protocol):
    """Inputs that can be read only once the model is known, such as a command's files."""

    def samples(self, model: CompiledModel) -> Iterable[Feeds]:
        """The inputs, as a collection that can be read again."""

    def flags(self) -> list[str]:
        """The words that give a command the same inputs."""


AnyFeeds = Feeds | Iterable[Feeds] | Pictures | InputSource | None


class _TemporaryCopy:
    """Samples that an iterator gave once, kept in a temporary file that has no name."""

    def __init__(self, samples: Iterable[Sample]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets = []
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


def as_collection(feeds: AnyFeeds, model: CompiledModel) -> Iterable[Feeds]:
    """The samples that `feeds` stands for, as the model takes them, not yet checked."""
    if feeds is None:
        return [random_feeds(model.example_inputs(), 0)]
    if isinstance(feeds, Pictures):
        return FeedFiles([str(feeds.path)], model, feeds)
    if isinstance(feeds, InputSource):
        return feeds.samples(model)
    if isinstance(feeds, Mapping):
        return [feeds]
    if not isinstance(feeds, Iterable) or isinstance(feeds, str):
        raise GeError("feeds must be a dict of arrays by name, or an iterable of such dicts")
    return feeds


class Inputs:
    """What the user gave as `feeds`, as samples that the model is known to take.

    Samples are read one at a time. If `is_read_once`, an iterator is not copied to the disk first,
    and may then be iterated only once. With None for `feeds`, one sample is made up.
    """

    def __init__(self, feeds: AnyFeeds, model: CompiledModel, is_read_once: bool = False) -> None:
        self._checker = InputChecker(model)
        self._given = as_collection(feeds, model)
        self._peeked: list[Sample] = []  # taken from an iterator, which cannot give it again
        self._shapes: set[Shapes] | None = None  # known after one whole pass
        if isinstance(self._given, Iterator) and not is_read_once:
            self._given = _TemporaryCopy(self)
        first = self.first()
        self.first_shapes = shapes_of(first)
        self.is_made_up = first.is_made_up

    @property
    def count(self) -> int | None:
        """The number of samples, or None if only reading them all would tell."""
        return len(self._given) if isinstance(self._given, Sized) else None

    def __iter__(self) -> Iterator[Sample]:
        shapes = set()
        for sample in self._samples():
            shapes.add(tuple(shapes_of(sample).values()))
            yield sample
        if not shapes:
            raise GeError(
                "there are no inputs to run",
                advice="Give at least one, or none at all for a made-up input.",
            )
        self._shapes = shapes

    def _samples(self) -> Iterator[Sample]:
        yield from self._peeked
        for number, feeds in enumerate(self._given, len(self._peeked)):
            _, arrays = self._checker.checked(feeds)
            sample = feeds.having(arrays) if isinstance(feeds, Sample) else Sample(arrays)
            sample.name = sample.name or f"input {number}"
            if sample.number is None:
                sample.number = number
            yield sample

    def first(self) -> Sample:
        """The first sample. An iterator does not lose it."""
        sample = next(iter(self))
        if isinstance(self._given, Iterator) and not self._peeked:
            self._peeked.append(sample)
        return sample

    def distinct_shapes(self) -> set[Shapes]:
        """The shapes that occur. It reads the samples, unless a whole pass has been made."""
        if self._shapes is None:
            return {tuple(shapes_of(sample).values()) for sample in self}
        return self._shapes
