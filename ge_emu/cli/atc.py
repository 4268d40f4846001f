"""The command `atc`. It reads its own flags, since ATC's may be cut short."""

import textwrap

import typer

from ge_emu.cli.common import finish, say, tell
from ge_emu.compat.atc import flags as atc_flags

SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}


def _help() -> str:
    groups = {
        "Emulated": atc_flags.MODELLED,
        "Accepted with a note, since they do not affect the emulation": atc_flags.NO_EFFECT,
        "Accepted with a warning, since they can change a card's results": atc_flags.NOT_MODELLED,
    }
    parts = ["Usage: ge-emu atc --model=NET.onnx --framework=5 --output=NET --soc_version=CHIP ..."]
    for title, names in groups.items():
        listed = textwrap.fill(" ".join(f"--{name}" for name in names), 78, break_on_hyphens=False)
        parts.append(f"{title}:\n{textwrap.indent(listed, '  ')}")
    return "\n\n".join(parts)


def atc(context: typer.Context) -> None:
    """Take an atc command line. The .om file is for ge-emu, not for a card."""
    if not context.args or {"-h", "--help"} & set(context.args):
        say(_help())
        return
    from ge_emu.compat.atc import modes

    say("ATC start working now, emulated by ge-emu.")
    passed = False
    try:
        flags, notes = atc_flags.parse(context.args)
        for line in (*(f"note: {note}" for note in notes), *atc_flags.remarks(flags)):
            tell(line)
        passed = modes.run(flags, say, tell)
    finally:
        say("ATC run success" if passed else "ATC run failed")
    finish(passed)
