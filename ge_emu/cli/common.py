"""What the commands share: arguments, input files, and how they print."""

import contextlib
import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer
from typer import Argument, Option
from typer.core import TyperCommand

from ge_emu.base.errors import GeError, each_once
from ge_emu.base.files import for_json
from ge_emu.base.findings import Finding, report_lines
from ge_emu.base.outputs import Destination

if TYPE_CHECKING:
    from ge_emu.compiler.model import CompiledModel

T = TypeVar("T")
FAILED, BAD_INPUT, ATC_FAILED = 1, 2, 255

Model = Annotated[Path, Argument(metavar="MODEL", help="An ONNX file.", show_default=False)]
Inputs = Annotated[
    list[str] | None,
    Option(
        "--input",
        "-i",
        metavar="[NAME=]PATH",
        help="A .npy, .npz or raw .bin file, or a folder of them. Repeat for several inputs. "
        "With none, the input is random.",
    ),
]
Seed = Annotated[int, Option(min=0, help="The seed of random data.")]
Threads = Annotated[int | None, Option(help="How many threads to use.  [default: every core]")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Plugins = Annotated[
    list[Path] | None,
    Option("--plugin", metavar="FILE", help="A Python file that defines ops or passes."),
]
Limits = Annotated[
    list[str] | None,
    Option(
        "--threshold",
        metavar="NAME=VALUE",
        help="Change a threshold: cosine, relative_distance, kl_divergence, "
        "rmse, mean_relative_error.",
    ),
]


class Command(TyperCommand):
    """Its parser would keep only the last value of a flag that is given twice."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        order = self.make_parser(ctx).parse_args(list(args))[2]
        for flag in dict.fromkeys(order):
            if order.count(flag) > 1 and not flag.multiple:
                values = []
                for end in range(1, len(args) + 1):
                    with contextlib.suppress(Exception):  # it ends between a flag and its value
                        values.append(self.make_parser(ctx).parse_args(args[:end])[0][flag.name])
                if len(distinct := list(dict.fromkeys(values))) > 1:
                    self.repeated(flag.opts[0], distinct)
        return super().parse_args(ctx, args)

    def repeated(self, flag: str, values: list[Any]) -> None:
        raise GeError(f"{flag} is given twice, as {values[0]!r} and as {values[1]!r}")


def beside(model: Path, suffix: str) -> Path:
    return model.parent / f"{model.stem}{suffix}"


def optional_file(given: str | None, default: str) -> Destination | None:
    """For a file that is written only on request. It has the `default` name in a folder."""
    return None if given is None else Destination(given, default)


def load_plugins(files: Iterable[Path] | None) -> None:
    from ge_emu.base import plugins

    plugins.load_entry_points()
    for file in files or ():
        plugins.load_file(file)


def samples(inputs: Sequence[str] | None, model: "CompiledModel", seed: int) -> Any:
    """The inputs to run, as a collection that can be read again."""
    from ge_emu.runtime.feeds import FeedFiles, random_feeds

    if inputs:
        return FeedFiles(inputs, model)
    feeds = random_feeds(model.example_inputs(), seed)
    tell(
        f"note: no --input, so the input is random (seed {seed}); real data can have another range"
    )
    return [feeds]


def thresholds(limits: Iterable[str] | None) -> Any:
    from ge_emu.analysis.metrics import Thresholds

    changes = []
    for limit in limits or ():
        name, _, value = limit.partition("=")
        try:
            changes.append((name.strip().replace("-", "_"), float(value)))
        except ValueError:
            raise GeError(
                f"--threshold takes NAME=VALUE, such as cosine=0.999, not {limit!r}"
            ) from None
    return Thresholds.of(each_once("--threshold", changes))


def progress(items: Any, what: str) -> Iterator[Any]:
    """Yields the items of a collection, with a bar on stderr if there are several."""
    if len(items) < 2:
        return iter(items)
    from rich.console import Console
    from rich.progress import track

    return iter(track(items, what, console=Console(stderr=True)))


def _printable(text: object) -> str:
    """A name in a model must not be able to send the terminal commands."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], str(text))


def say(text: object = "") -> None:
    print(_printable(text))


def tell(text: object) -> None:
    print(_printable(text), file=sys.stderr)


def say_findings(findings: Iterable[Finding], verbose: bool = False) -> None:
    for line in report_lines(findings, verbose):
        say(line)


def say_json(result: Any) -> None:
    print(json.dumps(for_json(result), indent=2, allow_nan=False))


def say_table(rows: Sequence[Sequence[object]]) -> None:
    cells = [[_printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for row in cells:
        say(("  " + "  ".join(map(str.ljust, row, widths))).rstrip())


def finish(passed: bool) -> None:
    if not passed:
        raise typer.Exit(FAILED)
