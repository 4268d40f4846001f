"""The command `demo`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import ge_emu
from ge_emu.cli import analyse, build, common
from ge_emu.cli.common import say
from ge_emu.errors import GeError

_FILES = ("net.onnx", "input.npz", "keep_dtype.cfg", "report.html")


def demo(
    folder: Annotated[Path, Option("--output", "-o", help="Where to put the files.")] = Path(
        "ge-emu-demo"
    ),
) -> None:
    """Watch a small model overflow, and get fixed. Needs no download."""
    from ge_emu.analysis.report import render
    from ge_emu.array_files import write_arrays
    from ge_emu.files import write_text, writing
    from ge_emu.models.demo import demo_feeds, demo_model

    path, feeds = folder / "net.onnx", demo_feeds()
    source = demo_model().SerializeToString()
    taken = [name for name in _FILES if (folder / name).exists()]
    if taken and not (path.is_file() and path.read_bytes() == source):
        raise GeError(
            f"the demo would overwrite {folder / taken[0]}: choose another folder with -o"
        )
    with writing(path) as file:
        file.write(source)
    write_arrays(folder / "input.npz", feeds)

    say("1. Compile a small conv net that ends in an RMS norm.\n")
    model = ge_emu.compile(path)
    build.describe(model)

    say("\n2. Run it as the chip would, and compare it with fp32.\n")
    comparison = ge_emu.compare(path, feeds)
    analyse.describe(comparison)

    say("\n3. Search for the fix.\n")
    tuning = ge_emu.tune(path, feeds)
    tuning.save(folder / "keep_dtype.cfg")
    say(f"{tuning.verdict}\nKeep: {', '.join(tuning.keep_dtype)}")

    write_text(
        folder / "report.html", render(path.name, model, comparison, ge_emu.check(path), tuning)
    )
    say(f"\n4. Open {folder / 'report.html'}. The model, its input and the fix are beside it.")
    common.finish(tuning.passed)
