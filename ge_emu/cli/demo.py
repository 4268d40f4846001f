"""The command `demo`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ge_emu.base.errors import GeError
from ge_emu.base.outputs import Destination
from ge_emu.cli import analyse, build, common
from ge_emu.cli.common import say

_FILES = ("net.onnx", "input.npz", "keep_dtype.cfg", "report.html")


def demo(
    folder: Annotated[Path, Option("--output", "-o", help="Where to put the files.")] = Path(
        "ge-emu-demo"
    ),
) -> None:
    """Watch a small model overflow, and get fixed. Needs no download."""
    from ge_emu.analysis.compare import Survey
    from ge_emu.analysis.report import MARK, render
    from ge_emu.analysis.tuning.tune import Tuner
    from ge_emu.analysis.under_test import ModelUnderTest
    from ge_emu.analysis.verdict.criteria import Criteria
    from ge_emu.base.array_files import archive
    from ge_emu.models.demo import demo_feeds, demo_model

    path, feeds = folder / "net.onnx", demo_feeds()
    source = demo_model().SerializeToString()
    if any((folder / name).exists() for name in _FILES) and not (
        path.is_file() and path.read_bytes() == source
    ):
        taken = next(name for name in _FILES if (folder / name).exists())
        raise GeError(f"the demo would overwrite {folder / taken}: choose another folder with -o")

    def write(name: str, content: str | bytes, mark: bytes = b"") -> Path:
        return Destination(None, folder / name, mark).write(content)

    write("net.onnx", source)
    write("input.npz", archive(feeds))

    say("1. Compile a small conv net that ends in an RMS norm.\n")
    tested = ModelUnderTest(path, {})
    build.describe(tested.compiled)

    say("\n2. Run it as the chip would, and compare it with fp32.\n")
    survey = Survey(tested, [feeds], Criteria())
    comparison = survey.studied()
    analyse.describe(comparison)

    say("\n3. Search for the fix.\n")
    tuning = Tuner(tested, [feeds], Criteria()).run(survey)
    write("keep_dtype.cfg", tuning.file_content())
    say(f"{tuning.verdict}\nKeep: {', '.join(tuning.keep_dtype)}")

    page = render(path.name, tested.compiled, comparison, tuning)
    written = write("report.html", page, MARK)
    say(f"\n4. Open {written}. The model, its input and the fix are beside it.")
    common.finish(tuning.passed)
