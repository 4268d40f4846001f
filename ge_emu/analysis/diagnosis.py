"""Chooses the cause of a failure. A cause is named only if undoing it helps."""

import math
from collections.abc import Collection, Iterable

from ge_emu.analysis import causes
from ge_emu.analysis.layers.analysis import remedy_at
from ge_emu.analysis.layers.rows import Layers, RangeEvent, Remedy
from ge_emu.analysis.result import Comparison
from ge_emu.analysis.sample_result import SampleResult
from ge_emu.analysis.variant import Variant
from ge_emu.base.findings import DEPARTURE, Finding, departures
from ge_emu.dialect.traits import Steps
from ge_emu.graph import graphs

_NO_ERROR = 1e-3
_ROUNDING_ERROR = 2e-3  # under this, a layer adds no more than rounding always does
_TINY_PEAK = 2.0**-6  # under this, many of a tensor's values are subnormal in fp16


def harmful_departures(layers: Layers, findings: Iterable[Finding]) -> list[Finding]:
    """The departures that may add more than rounding, if the model fails with none at all."""
    if not layers.fails_in_fp32:
        return []
    rows = layers.rows.values()
    harmless = {row.node for row in rows if row.isolated_error <= _NO_ERROR}
    harmless -= {row.node for row in rows if not row.isolated_error <= _NO_ERROR}
    return [finding for finding in departures(findings) if finding.node not in harmless]


def diagnose(
    comparison: Comparison,
    variant: Variant,
    total: SampleResult,
    outer: causes.Drift | causes.FaultyCompanions | None = None,
) -> causes.Cause:
    """The cause of a comparison's failure. Those that no dtype can mend come first.

    `outer` is a cause outside the model's one run, if one has been found.
    """
    if isinstance(outer, causes.FaultyCompanions):
        return outer
    if cause := _in_any_precision(comparison, total):
        return cause
    event = _deciding_event(comparison)
    if comparison.reordered and (event is None or event.is_underflow):
        return causes.Reordered(comparison.reordered, has_task=comparison.task is not None)
    if event:
        return causes.OutOfRange(event)
    if outer:
        return outer
    if decider := total.layers.length_decider:
        remedy = remedy_at(variant, decider.involved, Remedy.NONE)
        return causes.ChangedLength(decider.node, decider.op_type, remedy)
    if comparison.layers == "none":
        return causes.NotStudied()
    return _rounding(comparison, variant)


def _in_any_precision(comparison: Comparison, total: SampleResult) -> causes.Cause | None:
    if aipp := total.aipp:
        if aipp.is_misconfigured:
            return causes.WrongPreprocessing(aipp.configuration_error)
        if aipp.explains_failures and aipp.is_colour_loss:
            return causes.ColourLoss(aipp.error)
        if aipp.explains_failures:
            return causes.WrongPreprocessing(aipp.configuration_error)
    overflow = next((event for event in comparison.overflows if event.harmful), None)
    if comparison.departures:
        return causes.Departures(comparison.departures, overflow)
    if comparison.int8 and comparison.int8.quantization_error > 2 * comparison.int8.chip_error:
        return causes.QuantizationLoss(comparison.int8)
    if overflow and overflow.remedy is Remedy.MEND_SOURCE:
        return causes.SourceOverflow(overflow)
    return None


def _deciding_event(comparison: Comparison) -> RangeEvent | None:
    """The first overflow or underflow without which the outputs would be much better."""
    overflow = next((event for event in comparison.overflows if event.explains_failure), None)
    underflow = next((event for event in comparison.underflows if event.explains_failure), None)
    # Inf or NaN from finite inputs is often a symptom, of a divisor that underflowed.
    if overflow and math.isfinite(overflow.peak):
        return overflow
    return underflow or overflow


def _remedy_for_steps(variant: Variant, source_nodes: Collection[str]) -> Remedy | None:
    """The remedy if one of these nodes has a kernel whose steps are coarse in fp32 too."""
    for node in graphs.all_nodes(variant.compiled.graph):
        if not graphs.is_ge(node) or set(graphs.origin(node)).isdisjoint(source_nodes):
            continue
        if node.attributes.get_string("steps") in (Steps.ESTIMATE, Steps.POLYNOMIAL):
            return Remedy.HIGH_PRECISION
        if node.attributes.get_int("half_exp") and node.op_type != "RealDiv":
            return Remedy.HALF_EXP
    return None


def _rounding(comparison: Comparison, variant: Variant) -> causes.Rounding:
    suspects = [row for row in comparison.suspects if row.isolated_error > _ROUNDING_ERROR]
    suspect = suspects[0] if suspects else None
    departure = None
    if suspect:
        # A note that has a fix is of a departure that only some inputs show.
        possible = [f for f in comparison.findings if f.kind == DEPARTURE and f.fix]
        found = (*departures(comparison.findings), *possible)
        in_suspect = (f for f in found if f.node in suspect.origin)
        departure = next(in_suspect, None)
    if comparison.not_finite:
        return causes.Rounding(suspect, departure, None)
    if suspect and (for_steps := _remedy_for_steps(variant, suspect.origin)):
        return causes.Rounding(suspect, departure, for_steps)
    nodes = [row.node for row in suspects or comparison.rows]
    is_tiny = suspect is not None and suspect.peak < _TINY_PEAK
    remedy = remedy_at(variant, nodes, Remedy.RESCALE if is_tiny else Remedy.NONE)
    return causes.Rounding(suspect, departure, remedy)
