"""The sentences of `fix`: what a change gained, why a fix was left out, and what is unmended."""

from collections.abc import Sequence
from enum import Enum, auto

from ge_emu.analysis import wording
from ge_emu.analysis.result import Comparison
from ge_emu.base.errors import counted, listing
from ge_emu.base.findings import Finding, blockers, departing, departures, grouped, summaries

NEEDS_FIXED_SIZES = "Its fix may need fixed sizes: give them with --input-shape, and no gears."
NO_BETTER = "the chip's results got no better"


class NotApplied(Enum):
    """Why a fix that the user or a warning names has not been applied."""

    NOT_ALLOWED = auto()
    NEEDS_INPUTS = auto()
    NOT_CALLED_FOR = auto()
    DOES_NOT_FIT = auto()
    ONLY_FOR_SPEED = auto()
    NO_HARM = auto()


def not_applied(name: str, reason: NotApplied) -> str:
    return {
        NotApplied.NOT_ALLOWED: "--only or --skip leaves it out",
        NotApplied.NEEDS_INPUTS: "it needs your inputs: give them with -i",
        NotApplied.NOT_CALLED_FOR: "nothing in this model calls for it",
        NotApplied.DOES_NOT_FIT: (
            "it does not fit those nodes, or it needs fixed sizes: give --input-shape"
        ),
        NotApplied.ONLY_FOR_SPEED: (
            f"it is approximate, and only saves time. Give your inputs, or --only {name}"
        ),
        NotApplied.NO_HARM: (
            f"on these inputs the warning's cause does no harm. --only {name} applies it anyway"
        ),
    }[reason]


def got_worse(input_name: str) -> str:
    return f"the chip's result got worse on {input_name}"


def ended(findings: list[Finding]) -> str:
    """The sentence on the findings that a change has ended. They are counted as `check` does."""
    noun = "blocker" if blockers(findings) == findings else "finding"
    return f"It ends {counted(len(grouped(findings)), noun)}."


def gain(before: Comparison, after: Comparison, is_shared: bool = False) -> str:
    """The sentence on what a change did for accuracy. `is_shared` if others were made with it."""
    together = " together with the other changes of range" if is_shared else ""
    if before.task and after.worst_error >= before.worst_error:  # as when a later token went wrong
        old = wording.task_metrics(before)
        return f"It took the task from {old} to {wording.task_metrics(after)}{together}."
    return (
        f"It took the outputs' error from {before.worst_error:.2g} to "
        f"{after.worst_error:.2g}{together}."
    )


def not_rescaled(branches: Sequence[str]) -> str:
    return (
        f"No input takes {listing(branches, 3)}, so nothing there is rescaled or judged: "
        "add inputs that do, if your program will."
    )


def open_shapes(input_shape: str) -> str:
    return f"The inputs' shapes are {input_shape}: try --input-shape, or gears."


def unmended(findings: Sequence[Finding], comparison: Comparison | None) -> list[str]:
    """A sentence for each reason why a mended model does not pass."""
    sentences = [f"atc would refuse it: {line}." for line in summaries(blockers(findings))]
    if comparison and not comparison.accurate:
        sentences.append(wording.verdict(comparison, with_blockers=False))
    departed = departures(findings)
    if departed and not (comparison and comparison.departures):
        sentences.append(f"Other inputs can go wrong, because {departing(departed)}.")
    return sentences
