"""A model's inputs: checked, read from files, or made up."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ge_emu.array_files import read_arrays
from ge_emu.compiler.model import CompiledModel, TensorSpec
from ge_emu.compiler.shapes import check_ranges
from ge_emu.errors import GeError, listing, unknown_name
from ge_emu.files import reading
from ge_emu.schema.dtypes import BFLOAT16, BOOL, FLOATS, is_among

Feeds = Mapping[str, Any]
_SUFFIXES = (".npy", ".npz", ".bin")


def shape_text(shape: Sequence[Any] | None) -> str:
    return (
        "[...]" if shape is None else f"[{', '.join('?' if s is None else str(s) for s in shape)}]"
    )


def checked(feeds: Feeds, specs: Sequence[TensorSpec]) -> dict[str, Any]:
    if not isinstance(feeds, Mapping):
        raise GeError(f"the inputs must be a dict of arrays by name, not {type(feeds).__name__}")
    names = [spec.name for spec in specs]
    for name in feeds:
        if name not in names:
            raise unknown_name("input", name, names)
    if missing := [name for name in names if name not in feeds]:
        raise GeError(f"no value is given for the input {listing(list(map(repr, missing)))}")
    return {spec.name: _checked(feeds[spec.name], spec) for spec in specs}


def _checked(given: Any, spec: TensorSpec) -> Any:
    if spec.dtype is None:
        return given
    try:
        array = np.asarray(given, None if hasattr(given, "dtype") else spec.dtype)
    except (TypeError, ValueError) as error:
        raise GeError(f"input {spec.name!r} is not an array of {spec.dtype}: {error}") from error
    is_text = spec.dtype.kind == "O" and array.dtype.kind in "US"
    if array.dtype.newbyteorder("=") != spec.dtype and not is_text:
        raise GeError(f"input {spec.name!r} must be {spec.dtype}, but is {array.dtype}")
    if not spec.admits(array.shape):
        raise GeError(
            f"input {spec.name!r} must have shape {shape_text(spec.shape)}, "
            f"but has {shape_text(array.shape)}"
        )
    return array.astype(spec.dtype, copy=False)


class Admission:
    """The inputs that a compiled model takes, with its gears and ranges."""

    def __init__(self, model: CompiledModel) -> None:
        self._ranges = model._build.ranges
        self._gears = {gear._build.gear: gear.inputs for gear in model.gears or [model]}
        # With gears, a wrong size gets their list for an answer.
        self._specs = [replace(spec, shape=None) if model.gears else spec for spec in model.inputs]

    def checked(self, feeds: Feeds) -> tuple[int, dict[str, Any]]:
        """Which gear takes them, and the arrays."""
        arrays = checked(feeds, self._specs)
        shapes = {name: getattr(array, "shape", ()) for name, array in arrays.items()}
        check_ranges(self._ranges, shapes)
        for index, specs in enumerate(self._gears.values()):
            if all(spec.dtype is None or spec.admits(shapes[spec.name]) for spec in specs):
                return index, arrays

        def shown(shapes: Mapping[str, Any]) -> str:
            return ", ".join(f"{name} {shape_text(shape)}" for name, shape in shapes.items())

        choices = "".join(
            f"\n  {gear} takes {shown({spec.name: spec.shape for spec in specs})}"
            for gear, specs in self._gears.items()
        )
        raise GeError(f"no gear was compiled for {shown(shapes)}; the gears are:{choices}")


def random_feeds(specs: Sequence[TensorSpec], seed: int) -> dict[str, np.ndarray]:
    """Floats are standard normal. Integers are 0 or 1, which any index or mask allows."""
    rng, feeds = np.random.default_rng(seed), {}
    for spec in specs:
        # Only the batch has a size that is safe to guess.
        if (
            spec.dtype is None
            or spec.shape is None
            or not all(isinstance(s, int) for s in spec.shape[1:])
        ):
            raise GeError(
                f"input {spec.name!r} has shape {shape_text(spec.shape)}: "
                "give a file for it, or fix its sizes with --input-shape"
            )
        shape = [size if isinstance(size, int) else 1 for size in spec.shape]
        values = (
            rng.standard_normal(shape)
            if is_among(spec.dtype, FLOATS)
            else rng.integers(0, 2, shape)
        )
        feeds[spec.name] = np.asarray(values).astype(spec.dtype)
    return feeds


def _read_raw(path: Path, spec: TensorSpec) -> np.ndarray:
    """A headerless tensor. One size that the model leaves open follows from the file's length."""
    with reading(path):
        data = path.read_bytes()
    shape = [size if isinstance(size, int) else -1 for size in spec.shape or ()]
    if spec.dtype is None or spec.shape is None or shape.count(-1) > 1:
        raise GeError(
            f"{path} does not say its shape, and input {spec.name!r} is {shape_text(spec.shape)}: "
            "fix its sizes with --input-shape"
        )
    unit = abs(math.prod(shape)) * spec.dtype.itemsize
    if (not data or len(data) % unit) if -1 in shape else len(data) != unit:
        raise GeError(
            f"{path} has {len(data)} bytes, but input {spec.name!r}, {spec.dtype} "
            f"{shape_text(spec.shape)}, takes {'a multiple of ' if -1 in shape else ''}{unit}"
        )
    array = np.frombuffer(data, np.uint8 if spec.dtype == BOOL else spec.dtype)
    return array.astype(spec.dtype).reshape(shape)


def read_feeds(files: Sequence[tuple[str | None, Path]], specs: Sequence[TensorSpec]) -> Feeds:
    """A file with no name feeds the next input that has none. A .npz names its own."""
    by_name, feeds = {spec.name: spec for spec in specs}, {}
    for name, path in sorted(files, key=lambda file: (file[0] is None, file[1].suffix != ".npz")):
        loaded = None if path.suffix.lower() == ".bin" else read_arrays(path)
        if not isinstance(loaded, dict):
            name = name or next((n for n in by_name if n not in feeds), None)
            if name is None:
                raise GeError(
                    f"{path} is one file too many: the inputs are {listing(list(by_name))}"
                )
            loaded = {name: _read_raw(path, by_name[name]) if loaded is None else loaded}
        for name, array in loaded.items():
            if name in feeds:
                raise GeError(f"{path} gives the input {name!r} a second time")
            # numpy saves bfloat16 as plain pairs of bytes.
            is_bfloat = name in by_name and by_name[name].dtype == BFLOAT16 and array.dtype == "V2"
            feeds[name] = array.view(BFLOAT16) if is_bfloat else array
    try:
        return checked(feeds, specs)
    except GeError as error:
        raise GeError(f"{listing([str(path) for _, path in files])}: {error}") from None


class FeedFiles:
    """The samples that `[NAME=]PATH` arguments give, read one at a time.

    A folder holds one file for each sample; several folders are paired in natural order.
    """

    def __init__(self, arguments: Sequence[str], specs: Sequence[TensorSpec]) -> None:
        self._specs, columns = specs, []
        for argument in arguments:
            name = next((s.name for s in specs if argument.startswith(f"{s.name}=")), None)
            path = Path(argument.removeprefix(f"{name}=") if name else argument)
            if name is None and "=" in argument and not path.exists():
                raise unknown_name("input", argument.partition("=")[0], (s.name for s in specs))
            columns.append([(name, file) for file in files_in(path)])
        count = max(map(len, columns))
        if any(len(column) not in (1, count) for column in columns):
            raise GeError(f"the folders hold different numbers of files: {list(map(len, columns))}")
        self._samples = list(zip(*(column * (count // len(column)) for column in columns)))

    @property
    def names(self) -> list[str]:
        """A distinct name for each sample, from its files."""
        columns = ([path.stem for _, path in column] for column in zip(*self._samples))
        distinct = next((names for names in columns if len(set(names)) == len(self)), None)
        return distinct or [str(index) for index in range(len(self))]

    def __len__(self) -> int:
        return len(self._samples)

    def __iter__(self) -> Iterator[Feeds]:
        return (read_feeds(files, self._specs) for files in self._samples)


def files_in(path: Path, suffixes: Sequence[str] = _SUFFIXES) -> list[Path]:
    if not path.is_dir():
        return [path]
    with reading(path):
        files = [f for f in path.iterdir() if f.suffix.lower() in suffixes and f.name[0] != "."]
    if not files:
        raise GeError(f"{path} holds no {' or '.join(suffixes)} file")
    return sorted(
        files,
        key=lambda f: [int(p) if i % 2 else p for i, p in enumerate(re.split(r"(\d+)", f.name))],
    )
