"""The command `atc`. It reads its own flags, since ATC's may be cut short."""

import textwrap

import typer

from ge_emu.base.errors import GeError, with_advice
from ge_emu.base.findings import blockers, grouped
from ge_emu.cli.common import ATC_FAILED, say, tell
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
    if {"-h", "--help"} & set(context.args):
        say(_help())
        return
    from ge_emu.compat.atc import modes

    # stdout has what the real one prints there, and stderr what ge-emu adds.
    say("ATC start working now, please wait for a moment.")
    tell("note: this is ge-emu's emulation of atc, which is not Huawei's product")
    try:
        flags, notes = atc_flags.parse(context.args)
        for line in (*(f"note: {note}" for note in notes), *atc_flags.remarks(flags)):
            tell(line)
        findings = modes.run(flags, say, tell)
        errors = [_error_line(group.example.code, group) for group in grouped(blockers(findings))]
    except (GeError, OSError, MemoryError) as error:
        errors = [_error_line(getattr(error, "code", None), with_advice(error))]
    say("...")
    if errors:
        say("ATC run failed, Please check the detail log, Try 'atc --help' for more information")
        say("\n".join(errors))
        raise typer.Exit(ATC_FAILED)
    say("ATC run success, welcome to the next use.")
    for node in dict.fromkeys(finding.node for finding in findings if finding.code == "W11001"):
        say(
            f"W11001: Op [{node}] does not hit the high-priority operator information library, "
            "which might result in compromised performance."
        )


def _error_line(code: str | None, error: object) -> str:
    """The code comes first. An error that has none is an inner one to atc."""
    return f"{code or 'E19999'}: {str(error).replace(f' ({code})', '', 1)}"
