"""Why a model's outputs are not good, as data. `diagnosis.py` chooses, and `wording.py` tells."""

from dataclasses import dataclass
from enum import StrEnum

from ge_emu.analysis.layers.quantized import Int8Study
from ge_emu.analysis.layers.rows import RangeEvent, Remedy, Row
from ge_emu.base.findings import Finding


class Workflow(StrEnum):
    """What has just been run on a model, and so is no advice."""

    COMPARE = "compare"
    TUNE = "tune"
    FIX = "fix"
    CALIBRATE = "calibrate"  # `quantize` without its search
    QUANTIZE = "quantize"


class Void(StrEnum):
    """Where there was nothing to compare."""

    TASK = "task"  # it finds nothing on either side
    ALL_OUTPUTS = "all-outputs"  # they are empty, or not finite
    OUTPUT = "output"  # one has no finite number in the reference
    METRIC = "metric"  # one that has a threshold cannot be taken from these inputs


@dataclass(frozen=True)
class NothingCompared:
    """The inputs give the reference no result to compare with."""

    where: Void
    name: str = ""  # of the task, the output or the metric


@dataclass(frozen=True)
class AmbiguousReading:
    """The task can read the outputs in several ways, whose verdicts differ."""

    readings: dict[str, str]  # by the task option that chooses each
    verdicts: dict[str, bool]


@dataclass(frozen=True)
class Reordered:
    """The failing outputs have nearly the reference's rows or ids, in another order."""

    kinds: dict[str, str]  # by output, "rows" or "ids"
    has_task: bool


@dataclass(frozen=True)
class WrongPreprocessing:
    """AIPP's configuration does not do the preprocessing that the user described."""

    error: float


@dataclass(frozen=True)
class ColourLoss:
    """AIPP's configuration is right, but YUV420 has too little colour detail for the model."""

    error: float


@dataclass(frozen=True)
class Departures:
    """atc's graph fails with no rounding at all, since it is not the graph that ONNX specifies."""

    findings: list[Finding]
    overflow: RangeEvent | None  # a harmful one besides


@dataclass(frozen=True)
class QuantizationLoss:
    """INT8 costs far more than fp16 does."""

    study: Int8Study


@dataclass(frozen=True)
class SourceOverflow:
    """The source model overflows in fp32 too."""

    event: RangeEvent


@dataclass(frozen=True)
class OutOfRange:
    """Values overflow or underflow, and the outputs are much better without that."""

    event: RangeEvent


@dataclass(frozen=True)
class ChangedLength:
    """Rounding changes a count or a choice, on which an output's shape depends."""

    node: str
    op_type: str
    remedy: Remedy


@dataclass(frozen=True)
class Rounding:
    """No value leaves its range, and rounding errors add up."""

    suspect: Row | None  # the layer that adds most, if one stands out
    departure: Finding | None  # how atc departs from ONNX in that layer, if it does
    remedy: Remedy | None  # None if the reference itself is not finite


@dataclass(frozen=True)
class Drift:
    """A frame is good from the reference's state, so the error comes with the chip's own."""

    step: int  # of that frame, in its recording


@dataclass(frozen=True)
class FaultyCompanions:
    """The outputs are much better if these other models of the task run in fp32."""

    files: list[str]


@dataclass(frozen=True)
class NotStudied:
    """The layers were not compared, so the cause is unknown."""


Cause = (
    NothingCompared
    | AmbiguousReading
    | Reordered
    | WrongPreprocessing
    | ColourLoss
    | Departures
    | QuantizationLoss
    | SourceOverflow
    | OutOfRange
    | ChangedLength
    | Rounding
    | Drift
    | FaultyCompanions
    | NotStudied
)
# No choice of dtypes helps against these.
IN_ANY_PRECISION = (
    NothingCompared
    | WrongPreprocessing
    | ColourLoss
    | Departures
    | QuantizationLoss
    | SourceOverflow
    | FaultyCompanions
)
