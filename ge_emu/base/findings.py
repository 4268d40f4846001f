"""What the compiler has to tell about a model."""

from collections.abc import Iterable
from dataclasses import dataclass

from ge_emu.base.errors import listing

ERROR, WARNING, INFO = "error", "warning", "info"


@dataclass(frozen=True)
class Finding:
    """An error stops `atc`; a warning may change results; info needs no action."""

    node: str | None  # a source node's name, or None for the model as a whole
    severity: str
    message: str
    kind: str  # a fixed word to filter by, such as "no-kernel"
    source: str = ""  # where the rule comes from
    standing: str = ""  # "measured", "documented" or "inferred", for a rule of the chip
    code: str | None = None  # ATC's, which the message ends in too


@dataclass(frozen=True)
class NearMiss:
    """A fusion whose pattern is there, but whose conditions do not hold."""

    pass_name: str
    node: str
    reason: str


def ordered(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(dict.fromkeys(findings), key=lambda f: (ERROR, WARNING, INFO).index(f.severity))


def blockers(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity == ERROR]


def by_message(findings: Iterable[Finding]) -> list[tuple[Finding, list[str]]]:
    """One finding for each distinct message, with all the nodes that it is about."""
    groups: dict[str, tuple[Finding, list[str]]] = {}
    for finding in findings:
        _, nodes = groups.setdefault(finding.message, (finding, []))
        nodes += [finding.node] if finding.node else []
    return list(groups.values())


def summary(finding: Finding, nodes: list[str]) -> str:
    count = "" if len(nodes) == 1 else f"{len(nodes)} nodes: "
    return f"{finding.message} [{count}{listing(nodes, 3)}]" if nodes else finding.message


def summaries(findings: Iterable[Finding]) -> list[str]:
    return [summary(*group) for group in by_message(findings)]


def report_lines(findings: Iterable[Finding], with_sources: bool = False) -> list[str]:
    """As every command prints them."""
    return [
        f"{finding.severity}: {summary(finding, nodes)}"
        + f"\n  source: {finding.source}" * bool(with_sources and finding.source)
        for finding, nodes in by_message(findings)
    ]


def refusal(findings: Iterable[Finding]) -> str:
    """The clause of a verdict that names the first blocker."""
    first, *others = summaries(blockers(findings))
    return f"atc would refuse it: {first}" + f", and {len(others)} more" * bool(others)
