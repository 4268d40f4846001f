"""The closing account of a card: which models ran on it and how often, and what was recorded."""

import json
import math
import shlex
from collections.abc import Iterator
from pathlib import Path

from ge_emu.base.errors import counted, listing
from ge_emu.base.files import printable
from ge_emu.card import samples
from ge_emu.card.run_files import ModelUse, read_uses
from ge_emu.card.settings import MEGABYTE, CardSettings
from ge_emu.compat.remote.ort_provider import CPU_MODELS_FILE


def short_path(path: str | Path) -> Path:
    """The path from the working folder if it lies under that, and else the whole of it."""
    try:
        relative = Path(path).relative_to(Path.cwd())
    except (ValueError, OSError):
        return Path(path)
    return Path(path) if str(relative).startswith("-") else relative  # not to be taken for a flag


def closing_account(settings: CardSettings) -> list[str]:
    """The account's lines. A program that ran no model gets one."""
    folder = Path(settings.folder)
    uses = read_uses(folder)
    is_recording = settings.record_owner == settings.folder
    lines = []
    if any(use.runs for use in uses):
        lines.append("ge-emu: these models ran on the card:")
        lines += [f"  {_label(use)}: {counted(use.runs, 'run')}" for use in uses]
    else:
        ending = ", so nothing was recorded" if is_recording else ""
        lines.append(f"ge-emu: no model ran on the card{ending}")
    if on_cpu := _models_on_cpu(folder):
        lines.append(
            f"ge-emu: onnxruntime ran {listing(on_cpu)} on the CPU, and not on the card: "
            "give `exec` --onnxruntime, or ask for CANNExecutionProvider"
        )
    if is_recording:
        for use in uses:
            if use.runs:
                lines += _recording_lines(settings, use)
    return list(map(printable, lines))


def _label(use: ModelUse) -> str:
    origin = use.origin
    label = str(short_path(origin.path)) if origin.path else f"{origin.name} (from memory)"
    details = [
        f"{name} {short_path(value)}" for name, value in origin.options.items() if name != "soc"
    ]
    if origin.path and origin.needs_copy:
        details.append("weights from the program")
    if use.facts.has_blocker:
        details.append("a blocker")
    return f"{label}, with {' and '.join(details)}" if details else label


def _models_on_cpu(folder: Path) -> list[str]:
    file = folder / CPU_MODELS_FILE
    lines = file.read_text(encoding="utf-8").split("\n")[:-1] if file.exists() else []
    paths = dict.fromkeys(map(json.loads, lines))
    return [Path(path).name or "a model given as bytes" for path in paths]


def _recording_lines(settings: CardSettings, use: ModelUse) -> Iterator[str]:
    from ge_emu.compat.next_commands import next_commands  # it loads the compiler

    sample = samples.SampleFolder(settings, use.origin)
    sample.remove_partial_file()
    for gap in dict.fromkeys(use.gaps):
        yield f"ge-emu: some inputs of {use.origin.name} were not recorded: {gap}"
    files = sample.files().values()
    if sample.path is None or not files:
        return
    megabytes = math.ceil(sum(file.stat().st_size for file in files) / MEGABYTE)
    folder = short_path(sample.path)
    yield (
        f"ge-emu: {shlex.quote(str(folder))} has {counted(len(files), 'distinct input')} from "
        f"{counted(use.runs, 'run')}, in {megabytes} MB "
        f"(the caps are {samples.MOST_SAMPLES} inputs and {samples.MOST_MEGABYTES} MB):"
    )
    yield from (f"  {line}" for line in next_commands(use, folder, settings.chip))
