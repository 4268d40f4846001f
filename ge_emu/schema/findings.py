"""What the compiler has to tell about a model."""

from dataclasses import dataclass

ERROR, WARNING, INFO = "error", "warning", "info"


@dataclass(frozen=True)
class Finding:
    """An error stops `atc`; a warning may change results; info needs no action."""

    node: str | None  # a source node's name, or None for the model as a whole
    severity: str
    message: str
    kind: str  # a fixed word to filter by, such as "no-kernel"
    source: str = ""  # where the rule comes from


@dataclass(frozen=True)
class NearMiss:
    """A fusion whose pattern is there, but whose conditions do not hold."""

    pass_name: str
    node: str
    reason: str
