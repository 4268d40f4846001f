"""The inputs of one evaluation: checked, named, numbered, and readable more than once."""

import pickle
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Protocol, runtime_checkable

from ge_emu.analysis.companions import Requests
from ge_emu.analysis.encoder_decoder import EncoderDecoder
from ge_emu.analysis.streams import Frames
from ge_emu.analysis.tasks.base import Task
from ge_emu.analysis.tasks.generate import Generate
from ge_emu.analysis.tasks.stream import Streaming
from ge_emu.analysis.variant import Variant, shapes_of
from ge_emu.base.errors import GeError
from ge_emu.compiler.model import CompiledModel, TensorSpec
from ge_emu.runtime.feeds import FeedFiles, Feeds, InputChecker, Sample, random_feeds
from ge_emu.runtime.pictures import Pictures

Shapes = tuple[tuple[int, ...], ...]  # of one sample, in the order of the model's inputs


@runtime_checkable
class InputSource(Protocol):
    """Inputs that can be read only once the model is known, such as a command's files."""

    def samples(self, model: CompiledModel, loose: Sequence[TensorSpec] = ()) -> Iterable[Feeds]:
        """The inputs, as a collection that can be read again. `loose` is as for FeedFiles."""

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


def as_collection(
    feeds: AnyFeeds, model: CompiledModel, loose: Sequence[TensorSpec] = ()
) -> Iterable[Feeds]:
    """The samples that `feeds` stands for, as the model takes them, not yet checked."""
    if feeds is None:
        return [random_feeds(model.example_inputs(), 0)]
    if isinstance(feeds, Pictures):
        return FeedFiles([str(feeds.path)], model, feeds, loose)
    if isinstance(feeds, InputSource):
        return feeds.samples(model, loose)
    if isinstance(feeds, Mapping):
        return [feeds]
    if not isinstance(feeds, Iterable) or isinstance(feeds, str):
        raise GeError("feeds must be a dict of arrays by name, or an iterable of such dicts")
    return feeds


class _Unchecked:
    """What the user gave, as named samples that need not fit a model, and can be read again."""

    def __init__(self, feeds: AnyFeeds, model: CompiledModel, names: Sequence[TensorSpec]) -> None:
        self._given = as_collection(feeds, model, names)
        if isinstance(self._given, Iterator):
            self._given = _TemporaryCopy(self)

    def __iter__(self) -> Iterator[Sample]:
        for number, feeds in enumerate(self._given):
            if not isinstance(feeds, Mapping):
                raise GeError(f"an input is a dict of arrays by name, not {type(feeds).__name__}")
            sample = feeds.having(feeds) if isinstance(feeds, Sample) else Sample(feeds)
            sample.name = sample.name or f"input {number}"
            yield sample


class Inputs:
    """What the user gave as `feeds`, as samples that the model is known to take.

    Samples are read one at a time. If `is_read_once`, an iterator is not copied to the disk first,
    and may then be iterated only once. With None for `feeds`, one sample is made up.
    """

    def __init__(self, feeds: AnyFeeds, model: CompiledModel, is_read_once: bool = False) -> None:
        self.team: EncoderDecoder | None = None  # if the model is one of several
        self._checker = InputChecker(model)
        self._given = as_collection(feeds, model)
        self._peeked: list[Sample] = []  # taken from an iterator, which cannot give it again
        self._shapes: set[Shapes] | None = None  # known after one whole pass
        if isinstance(self._given, Iterator) and not is_read_once:
            self._given = _TemporaryCopy(self)
        first = self.first()
        self.first_shapes = shapes_of(first)
        self.is_made_up = first.is_made_up

    @classmethod
    def of(
        cls,
        feeds: AnyFeeds,
        variant: Variant,
        task: Task | None,
        threads: int | None,
        is_read_once: bool = False,
    ) -> "Inputs":
        """The inputs for a task, which may fill in a model's state, or its encoder's results."""
        model = variant.compiled
        if isinstance(task, Streaming):
            given = _Unchecked(feeds, model, model.inputs)
            return cls(Frames(given, variant, task.states, threads), model)
        if isinstance(task, Generate) and task.companions:
            team = EncoderDecoder(variant, task)
            given = _Unchecked(feeds, team.first_model.compiled, team.user_inputs)
            inputs = cls(Requests(given, team, threads), model)
            inputs.team = team
            return inputs
        return cls(feeds, model, is_read_once)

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
