"""The card's reports as data, and the one place that turns them into sentences."""

import contextlib
import string
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ge_emu.base.errors import counted
from ge_emu.card.errors import AclError, Code
from ge_emu.card.mistakes import Mistake
from ge_emu.card.source_places import SourcePlace

# How the application's language spells each call that a sentence mentions, by its key in the
# templates of `Mistake`.
CallNames = Mapping[str, str]

_REPORTS_FILE = "reports"


class CallSite(NamedTuple):
    """A call of the card, and the line of the application that made it.

    For compiled code, `file` is a program or a library, and `line` an address in it. The source's
    line is looked up only for a report.
    """

    name: str
    file: str
    line: int
    is_compiled: bool = False
    # For a call that a library makes, the executable and the address from which that was called.
    origin: tuple[str, int] | None = None

    @property
    def source(self) -> SourcePlace:
        if not self.is_compiled:
            return SourcePlace(self.file, self.line)
        from ge_emu.card.debug_info import look_up  # only a report waits for its import

        origin = look_up(*self.origin) if self.origin else None
        if origin and origin.function == "_start":  # the library's own destructor, or the like
            origin = None
        return look_up(self.file, self.line)._replace(called_from=origin.phrase if origin else "")

    def __str__(self) -> str:
        return f"{self.name} {self.source.phrase}"


@dataclass(frozen=True)
class CardReport:
    """One mistake at one call site.

    `subject` is what the mistake is about, such as an input's name. `fields` are the details that
    its sentence shows. They may differ in each round of a loop, so they are no part of `key`.
    """

    call: CallSite
    mistake: Mistake
    subject: Hashable = ""
    fields: Mapping[str, object] = field(default_factory=dict)
    code: Code | None = None  # None if a card returns no error for it

    @classmethod
    def of_error(cls, call: CallSite, error: AclError) -> "CardReport":
        return cls(call, error.mistake, error.subject, error.fields, error.code)

    @property
    def key(self) -> Hashable:
        """What two reports share if they say the same thing."""
        return self.call, self.mistake, self.subject

    def reason(self, call_names: CallNames) -> str:
        """The clause that says what is wrong, without the call site or the code."""
        return _Formatter(call_names).format(
            self.mistake.template, subject=self.subject, calls=call_names, **self.fields
        )

    def sentence(self, call_names: CallNames) -> str:
        """The line that the user sees. It is one line, whatever names from a model it holds."""
        parts = str(self.call.source), self.call.name, self.reason(call_names)
        text = ": ".join(filter(None, parts))
        if self.code:
            text += f" ({self.code:d})"
        printable = "".join(letter if letter.isprintable() else " " for letter in text)
        return f"ge-emu: {printable}."


class _Formatter(string.Formatter):
    """Adds the format specs that the docstring of `Mistake` lists."""

    def __init__(self, call_names: CallNames) -> None:
        self._call_names = call_names

    def format_field(self, value: object, format_spec: str) -> str:
        match format_spec.partition(" "), value:
            case ("count", _, noun), int(count):
                return counted(count, noun)
            case ("was", _, _), int(count):
                return "was" if count == 1 else "were"
            case ("call", _, _), str(key):
                return self._call_names[key]
        return format(value, format_spec)


class Reporter:
    """Tells the user of each mistake once, however often a loop repeats it.

    A sentence goes to stderr, and to the reports file in each of `folders`.
    """

    def __init__(self, folders: Sequence[str], names_for: Callable[[CallSite], CallNames]) -> None:
        self._folders = folders
        self.names_for = names_for
        self._reported: set[Hashable] = set()

    def report(
        self, call: CallSite, mistake: Mistake, subject: Hashable = "", /, **fields: object
    ) -> None:
        """Report a mistake for which a card returns no error."""
        self.add(CardReport(call, mistake, subject, fields))

    def add(self, report: CardReport) -> None:
        if report.key in self._reported:
            return
        self._reported.add(report.key)
        sentence = report.sentence(self.names_for(report.call))
        if sentence in self._reported:  # a compiler may make several calls of one line
            return
        self._reported.add(sentence)
        append_sentence(self._folders, sentence)
        with contextlib.suppress(OSError, ValueError, AttributeError):  # stderr is closed, or None
            sys.stderr.write(f"{sentence}\n")

    def forget_reported(self) -> None:
        """Let each mistake be reported once more."""
        self._reported.clear()


def create_reports_file(folder: Path) -> None:
    (folder / _REPORTS_FILE).touch()


def append_sentence(folders: Sequence[str], sentence: str) -> None:
    """Append a report to the file of each card whose folder still exists."""
    for folder in filter(None, folders):
        with contextlib.suppress(OSError), Path(folder, _REPORTS_FILE).open("ab") as file:
            file.write(f"{sentence}\n".encode())


def read_sentences(folder: Path) -> list[str]:
    """The reports that all processes of a card have made so far."""
    return (folder / _REPORTS_FILE).read_text(encoding="utf-8").splitlines()
