"""What `compare` finds, and the sentence that sums it up."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from ge_emu.analysis.metrics import FP16_MAX, Metrics, Thresholds
from ge_emu.base.errors import counted
from ge_emu.base.files import csv_text, for_json
from ge_emu.base.findings import Finding, departing, departures, refusal
from ge_emu.compiler.verdict import Findings

TUNE = "run `ge-emu tune` to find the nodes to keep in fp32"
RESCALE = "this chip cannot run that op in fp32, so rescale its values or use another chip"
WIDEN = (
    "the source model is that narrow there, which keep_dtype cannot change, so export it in fp32, "
    "or use force_fp32 or customize_dtypes"
)


@dataclass
class Row:
    """One tensor. Over several inputs, errors and peaks are the worst, and counts are totals."""

    node: str  # the source node's name
    origin: tuple[str, ...]  # all the source nodes that graph fusion made one
    op_type: str
    tensor: str
    dtype: str
    reference_dtype: str
    shape: tuple[int, ...]
    is_output: bool
    metrics: Metrics
    misses: list[str]  # the thresholds that it fails
    error: float  # relative distance from the reference, with all that came before
    isolated_error: float  # the same on exact inputs: what this node adds
    peak: float  # the largest magnitude, here or in the reference
    overflows: int
    underflows: int

    @property
    def headroom(self) -> float:
        """How many times the peak fits in 65504. Under 1, fp16 cannot hold the tensor."""
        return FP16_MAX / self.peak if self.peak else math.inf


@dataclass
class RangeEvent:
    """A place where values leave their dtype's range, or turn into Inf or NaN."""

    node: str
    op_type: str
    role: str  # the node's "output", an "input" converted for it, or a "constant" of it
    dtype: str
    count: int
    peak: float  # 0 for an underflow
    harmful: bool  # it alone moves the model's outputs
    remedy: str

    def __str__(self) -> str:
        what = {"output": "reaches", "input": "is given", "constant": "has a constant of"}[
            self.role
        ]
        detail = f"{what} {self.peak:.6g}" if math.isfinite(self.peak) else "gives Inf or NaN"
        if self.peak == 0:
            subject = {
                "output": "",
                "input": "has an input that ",
                "constant": "has a constant that ",
            }
            detail = f"{subject[self.role]}underflows to zero"
        return f"{self.op_type} {self.node!r} {detail} in {self.dtype}"


@dataclass
class Comparison:
    soc: str
    precision_mode: str
    reference: str
    samples: int
    thresholds: Thresholds
    rows: list[Row]
    overflows: list[RangeEvent]
    # The harmful ones, sought only where no overflow explains a failure.
    underflows: list[RangeEvent]
    failure: str | None  # why the chip's run stopped, as on an index that rounding put out of range
    findings: Findings
    # Where atc's graph is not ONNX's, if that alone fails the model, with no rounding.
    departures: list[Finding]

    @property
    def outputs(self) -> list[Row]:
        return [row for row in self.rows if row.is_output]

    @property
    def accurate(self) -> bool:
        """As in msit, only the outputs decide."""
        return self.failure is None and not any(row.misses for row in self.outputs)

    @property
    def passed(self) -> bool:
        return self.accurate and self.findings.passed

    @property
    def first_overflow(self) -> str | None:
        """The first source node whose overflow is harmful."""
        return next((overflow.node for overflow in self.overflows if overflow.harmful), None)

    @property
    def verdict(self) -> str:
        if self.findings.passed:
            return self._accuracy
        if self.accurate:
            opening = f"The model fails on {self.soc}, though its outputs are good"
            return f"{opening}, because {refusal(self.findings)}."
        return f"{self._accuracy} Besides, {refusal(self.findings)}."

    @property
    def _accuracy(self) -> str:
        harmful = next((overflow for overflow in self.overflows if overflow.harmful), None)
        if self.accurate:
            worst = max((row.error for row in self.outputs), default=0.0)
            opening = f"The model passes on {self.soc}"
            if harmful:
                return f"{opening}, but {harmful}, which moves the outputs: keep it in fp32."
            inputs = counted(self.samples, "input")
            return f"{opening}: over {inputs}, its outputs' relative error is at most {worst:.2g}."
        opening = f"The model fails on {self.soc}"
        if self.departures:
            besides = f" Besides, {harmful}." if harmful else ""
            return f"{opening}, in any precision, because {departing(self.departures)}.{besides}"
        # Inf or NaN from finite inputs is often a symptom, of a divisor that underflowed.
        if self.underflows and not (harmful and math.isfinite(harmful.peak)):
            harmful = self.underflows[0]
        if harmful:
            return f"{opening} because {harmful}: {harmful.remedy}."
        missed = (f"for {row.tensor!r}, {miss}" for row in self.outputs for miss in row.misses)
        opening += f" ({self.failure or next(missed)})"
        # Under this, a layer adds no more than rounding always does, and is no culprit.
        for suspect in [row for row in self.suspects[:1] if row.isolated_error > 2e-3]:
            opening += (
                f", and {suspect.op_type} {suspect.node!r} adds the most error "
                f"({suspect.isolated_error:.2g} on exact inputs)"
            )
            for finding in departures(self.findings):
                if finding.node in suspect.origin:
                    return f"{opening}, because {finding.message}."
        return f"{opening}: {TUNE}."

    @property
    def suspects(self) -> list[Row]:
        """The layers that add error, the worst first. Overflow has a test of its own."""
        rows = [row for row in self.rows if row.isolated_error > 0 and not row.headroom < 1]
        return sorted(rows, key=lambda row: -round(min(row.isolated_error, 1), 6))

    def to_dict(self) -> dict[str, Any]:
        """For JSON, which has no Inf or NaN: those are None."""
        summary = {
            "verdict": self.verdict,
            "passed": self.passed,
            "accurate": self.accurate,
            "first_overflow": self.first_overflow,
        }
        rows = [asdict(row) | {"headroom": row.headroom} for row in self.rows]
        return for_json(summary | asdict(self) | {"rows": rows})

    def to_csv(self) -> str:
        """In the columns of `msit debug compare`."""
        rows = [_csv_row(index, row) for index, row in enumerate(self.rows)]
        return csv_text([_COLUMNS, *rows], text_columns=(1, 2, 5, 7))


_COLUMNS = (
    *("Index", "OpType", "NPUDump", "DataType", "Address", "GroundTruth", "DataType"),
    "TensorIndex",
    *("Shape", "Overflow", "CosineSimilarity", "MaxAbsoluteError", "AccumulatedRelativeError"),
    *("RelativeEuclideanDistance", "KullbackLeiblerDivergence", "StandardDeviation"),
    *("MeanAbsoluteError", "RootMeanSquareError", "MaxRelativeError", "MeanRelativeError"),
    *("CompareFailReason", "IsNpuOps", "IsOutputNode", "IsPrecisionError"),
)


def _csv_row(index: int, row: Row) -> list[object]:
    def numbers(*values: float) -> list[str]:
        return ["NaN" if math.isnan(value) else f"{value:.6f}" for value in values]

    m, name, answers = row.metrics, "".join(row.origin), ("NO", "YES")
    return [
        index,
        *(row.op_type, name, row.dtype, "NaN", ",".join(row.origin)),
        row.reference_dtype,
        f"{name}:output:0",
        f"[{','.join(map(str, row.shape))}]",
        answers[row.overflows > 0 or row.peak >= FP16_MAX] if row.dtype == "float16" else "NaN",
        *numbers(
            m.cosine,
            m.max_absolute_error,
            m.accumulated_relative_error,
            m.relative_distance,
            m.kl_divergence,
        ),
        f"({m.mean:.3f};{m.std:.3f}),({m.reference_mean:.3f};{m.reference_std:.3f})",
        *numbers(m.mean_absolute_error, m.rmse, m.max_relative_error, m.mean_relative_error),
        "the shapes differ" if math.isnan(m.reference_mean) else "",
        answers[False],
        answers[row.is_output],
        answers[bool(row.misses)],
    ]
