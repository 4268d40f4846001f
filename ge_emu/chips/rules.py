"""The rows of rules.toml, and the findings that they give."""

import contextlib
import functools
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

from ge_emu.base.errors import GeError
from ge_emu.base.findings import ERROR, INFO, WARNING, Finding
from ge_emu.graph.tensor import Unknown

STANDINGS = ("measured", "documented", "inferred")
_SEVERITIES = {"block": ERROR, "warn": WARNING, "note": INFO}
_SUBJECTS = ("model", "input", "onnx", "kernel", "ge")


def data_file(name: str) -> str:
    return (resources.files(__package__) / name).read_text(encoding="utf-8")


@contextlib.contextmanager
def _naming(rule: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise GeError(f"rule {rule}: {error}") from error


@functools.cache
def _compiled(expression: str) -> Any:
    """Only this package's own rows are evaluated. A model's names come in as values."""
    return compile(expression, "rules.toml", "eval")


@dataclass(frozen=True)
class Rule:
    name: str
    chips: Sequence[str]  # families or names; "all" leaves out `ideal`
    cann: str | Sequence[str]  # "any", or the releases in which alone it is known to hold
    source: str
    standing: str
    effect: str  # "emulate", "allow", or one of _SEVERITIES
    message: str
    sets: Mapping[str, Any] = field(default_factory=dict)  # fields of Chip
    on: str = ""
    ops: Sequence[str] = ()  # none means all
    when: str = "True"
    kind: str = ""
    code: str | None = None
    overrules: Sequence[str] = ()
    sample: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        faults = {
            f"its standing must be one of {STANDINGS}": self.standing not in STANDINGS,
            "`chips` and `ops` are lists": str in (type(self.chips), type(self.ops)),
            '`cann` is "any" or a list': isinstance(self.cann, str) and self.cann != "any",
            "it has no known effect": self.effect not in ("emulate", "allow", *_SEVERITIES),
            f"`on` must be one of {_SUBJECTS}": self.effect != "emulate"
            and self.on not in _SUBJECTS,
            "what is inferred cannot block": (self.standing, self.effect) == ("inferred", "block"),
            "only what is measured overrules": self.overrules and self.standing != "measured",
        }
        for fault in filter(faults.get, faults):
            raise ValueError(fault)

    def finding(self, node: str | None, facts: dict[str, Any]) -> Finding:
        message = eval(_compiled(f'f"""{self.message} """'), facts).rstrip()
        severity = _SEVERITIES[self.effect]
        if self.cann != "any":  # the user's release is not known
            severity = WARNING if severity == ERROR else severity
            message += f", in CANN {' and '.join(self.cann)}"
        message += f" ({self.code})" * bool(self.code)
        return Finding(
            node, severity, message, self.kind or self.name, self.source, self.standing, self.code
        )


def parse_rules(text: str) -> list[Rule]:
    rules = []
    for name, row in tomllib.loads(text).items():
        with _naming(name):
            rules.append(Rule(name, **row))
    return rules


RULES = parse_rules(data_file("rules.toml"))


def findings(rules: Sequence[Rule], node: str | None, facts: Mapping[str, Any]) -> list[Finding]:
    """From the rules that hold, given these names for their `when` and `message` to use."""
    names, found, overruled = dict(facts), {}, set[str]()
    for rule in rules:
        with _naming(rule.name), contextlib.suppress(Unknown):
            if eval(_compiled(rule.when), names):
                overruled.update(rule.overrules)
                if rule.effect != "allow":
                    found[rule.name] = rule.finding(node, names)
    return [finding for name, finding in found.items() if name not in overruled]
