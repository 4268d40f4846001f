"""Compare a chip's results with the source model's, layer by layer."""

from collections.abc import Iterable, Mapping
from typing import Any, Unpack

import numpy as np

from ge_emu.analysis.harm import NOTICEABLE, Damage, HarmTest
from ge_emu.analysis.isolator import Isolator
from ge_emu.analysis.metrics import Thresholds, measure, relative_distance
from ge_emu.analysis.probe import Reading, Recorder, Site
from ge_emu.analysis.result import RESCALE, TUNE, WIDEN, Comparison, RangeEvent, Row
from ge_emu.analysis.under_test import ModelUnderTest
from ge_emu.base.errors import GeError
from ge_emu.base.findings import Finding, departures
from ge_emu.compiler.stages import warn
from ge_emu.frontend.onnx_file import Source
from ge_emu.graph.dtypes import FLOATS, HALVES, is_among
from ge_emu.options import Options
from ge_emu.runtime.feeds import Feeds


def compare(
    model: Source,
    feeds: Feeds | Iterable[Feeds],
    *,
    thresholds: Mapping[str, float] | None = None,
    threads: int | None = None,
    **options: Unpack[Options],
) -> Comparison:
    """Run the model on a chip and in fp32, on one dict of inputs or on each of many."""
    tested = ModelUnderTest(model, options, threads)
    warn(tested.findings)
    return compare_model(tested, feeds, Thresholds.of(thresholds))


def compare_model(
    tested: ModelUnderTest, feeds: Feeds | Iterable[Feeds], thresholds: Thresholds
) -> Comparison:
    study = _Study(tested, thresholds)
    samples = sum(map(study.add, tested.samples(feeds)))
    sites = study.recorder.sites
    return Comparison(
        tested.compiled.soc,
        tested.compiled.precision_mode,
        study.reference.name,
        samples,
        thresholds,
        [study.rows[site] for site in sites if site in study.rows],
        [study.overflows[site] for site in sites if site in study.overflows],
        [study.underflows[site] for site in sites if site in study.underflows],
        study.recorder.failure,
        tested.findings,
        study.harmful_departures(),
    )


def _larger(a: float, b: float) -> float:
    return float(np.fmax(float(a), float(b)))


def _count(mask: np.ndarray | None) -> int:
    return 0 if mask is None else int(np.count_nonzero(mask))


class _Study:
    """Keeps only running totals, so memory does not grow with the number of inputs."""

    def __init__(self, tested: ModelUnderTest, thresholds: Thresholds) -> None:
        self.tested, self.thresholds = tested, thresholds
        self.recorder = Recorder(tested)
        tensors = {site.tensor for site in self.recorder.sites if site.tensor}
        self.reference, self.isolator = tested.reference(tensors), Isolator(tested, tensors)
        self.rows: dict[Site, Row] = {}
        self.overflows: dict[Site, RangeEvent] = {}
        self.underflows: dict[Site, RangeEvent] = {}
        self._keepable, self._narrow_in_source = tested.keepable(), tested.narrow_in_source()
        self._harm: HarmTest | None = None
        self._departures = departures(tested.findings)
        self._fails_in_fp32 = False

    def add(self, feeds: Mapping[str, Any]) -> int:
        reference = self.reference.run(feeds)
        isolated = {
            tensor: relative_distance(result, reference[tensor])
            for tensor, result in self.isolator.run(feeds, reference).items()
        }
        overflowed: dict[Site, Damage] = {}
        underflowed: dict[Site, Damage] = {}
        fails = False
        for site, reading in self.recorder.run(feeds):
            if site.tensor is not None:
                want, added = reference[site.tensor], isolated.get(site.tensor, np.nan)
                misses = self._note_row(site, reading, want, added)
                fails = fails or (site.is_output and bool(misses))
            if reading.overflowed is not None:
                event = self.overflows.setdefault(site, self._event(site, 0, reading.peak))
                event.count += _count(reading.overflowed)
                event.peak = _larger(event.peak, reading.peak)
                if not event.harmful:
                    overflowed[site] = reading.overflowed, reading.got
            if reading.underflowed is not None:
                underflowed[site] = reading.underflowed, 0

        if (fails or self.recorder.failure) and self._departures and not self._fails_in_fp32:
            self._fails_in_fp32 = self._misses_in_fp32(feeds, reference)
        if overflowed:
            if self._harm is None or not self._harm.covers(list(overflowed)):
                self._harm = HarmTest(self.tested, list(self.overflows))
            for site in self._harm.harmful(feeds, overflowed):
                self.overflows[site].harmful = True
        # Nearly every layer has a few underflows, so they are tested only as a last resort.
        explained = self._fails_in_fp32 or any(
            e.harmful and np.isfinite(e.peak) for e in self.overflows.values()
        )
        if (fails or self.recorder.failure) and underflowed and not (explained or self.underflows):
            for site in HarmTest(self.tested, list(underflowed)).harmful(feeds, underflowed):
                self.underflows[site] = self._event(site, _count(underflowed[site][0]), 0.0, True)
        return 1

    def _misses_in_fp32(self, feeds: Mapping[str, Any], reference: Mapping[str, Any]) -> bool:
        self._harm = self._harm or HarmTest(self.tested, [])
        try:
            outputs = self._harm.exact(feeds).items()
        except GeError:  # a departure changed a shape or an index
            return True
        return any(self.thresholds.misses(measure(got, reference[name])) for name, got in outputs)

    def harmful_departures(self) -> list[Finding]:
        """If the model fails with no rounding at all: those that may add more than rounding."""
        quiet = {row.node for row in self.rows.values() if row.isolated_error <= NOTICEABLE}
        quiet -= {row.node for row in self.rows.values() if row.isolated_error > NOTICEABLE}
        return [f for f in self._departures if f.node not in quiet] if self._fails_in_fp32 else []

    def _note_row(self, site: Site, reading: Reading, want: Any, isolated: float) -> list[str]:
        metrics, peak = measure(reading.got, want), reading.peak
        is_tensor = isinstance(want, np.ndarray)
        if is_tensor and want.dtype in FLOATS:
            peak = _larger(peak, np.abs(want).max(initial=0, where=np.isfinite(want)))
        row = Row(
            site.node,
            site.origin,
            site.op_type,
            site.tensor or "",
            str(site.dtype or "sequence"),
            str(want.dtype) if is_tensor else "sequence",
            reading.got.shape if is_tensor else (),
            site.is_output,
            metrics,
            self.thresholds.misses(metrics),
            metrics.relative_distance
            if metrics.relative_distance > 0
            else relative_distance(reading.got, want),
            isolated,
            peak,
            _count(reading.overflowed),
            _count(reading.underflowed),
        )
        if earlier := self.rows.get(site):
            if self.thresholds.usage(earlier.metrics) >= self.thresholds.usage(metrics):
                row.metrics, row.misses, row.shape = earlier.metrics, earlier.misses, earlier.shape
            row.error, row.peak = _larger(row.error, earlier.error), _larger(row.peak, earlier.peak)
            row.isolated_error = _larger(row.isolated_error, earlier.isolated_error)
            row.overflows += earlier.overflows
            row.underflows += earlier.underflows
        self.rows[site] = row
        return self.thresholds.misses(metrics)

    def _event(self, site: Site, count: int, peak: float, harmful: bool = False) -> RangeEvent:
        can_keep = site.node in self._keepable or not is_among(site.dtype, HALVES)
        remedy = WIDEN if site.node in self._narrow_in_source else TUNE if can_keep else RESCALE
        return RangeEvent(
            site.node, site.op_type, site.role, str(site.dtype), count, peak, harmful, remedy
        )
