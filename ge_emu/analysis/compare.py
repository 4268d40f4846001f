"""Compare a chip's results with the source model's, layer by layer."""

from collections.abc import Iterable, Mapping
from typing import Any, Unpack

import numpy as np

from ge_emu.analysis.harm import HarmTest
from ge_emu.analysis.metrics import Thresholds, measure, relative_distance
from ge_emu.analysis.probe import Isolator, Reading, Recorder, Site
from ge_emu.analysis.result import Comparison, Overflow, Row
from ge_emu.analysis.subject import Subject
from ge_emu.compiler.options import Options
from ge_emu.frontend.onnx_file import Source
from ge_emu.runtime.feeds import Feeds
from ge_emu.schema.dtypes import FLOATS


def compare(
    model: Source,
    feeds: Feeds | Iterable[Feeds],
    *,
    thresholds: Mapping[str, float] | None = None,
    threads: int | None = None,
    **options: Unpack[Options],
) -> Comparison:
    """Run the model on a chip and in fp32, on one dict of inputs or on each of many."""
    return compare_subject(Subject(model, options, threads), feeds, Thresholds.of(thresholds))


def compare_subject(
    subject: Subject, feeds: Feeds | Iterable[Feeds], thresholds: Thresholds
) -> Comparison:
    study = _Study(subject, thresholds)
    samples = sum(map(study.add, subject.samples(feeds)))
    sites = study.recorder.sites
    return Comparison(
        subject.compiled.soc,
        subject.compiled.precision_mode,
        subject.reference_name,
        samples,
        thresholds,
        [study.rows[site] for site in sites if site in study.rows],
        [study.overflows[site] for site in sites if site in study.overflows],
    )


def _larger(a: float, b: float) -> float:
    return float(np.fmax(a, b))


class _Study:
    """Keeps only running totals, so memory does not grow with the number of inputs."""

    def __init__(self, subject: Subject, thresholds: Thresholds) -> None:
        self.subject, self.thresholds = subject, thresholds
        self.recorder = Recorder(subject)
        tensors = {site.tensor for site in self.recorder.sites if site.tensor}
        self.reference, self.isolator = subject.reference(tensors), Isolator(subject, tensors)
        self.rows: dict[Site, Row] = {}
        self.overflows: dict[Site, Overflow] = {}
        self._keepable = subject.keepable()
        self._harm: HarmTest | None = None

    def add(self, feeds: Mapping[str, Any]) -> int:
        reference = self.reference.run(feeds)
        isolated = {
            tensor: relative_distance(result, reference[tensor])
            for tensor, result in self.isolator.run(feeds, reference).items()
        }
        untested = {}
        for site, reading in self.recorder.run(feeds):
            if site.tensor is not None:
                self._note_row(
                    site, reading, reference[site.tensor], isolated.get(site.tensor, np.nan)
                )
            if reading.overflowed is not None and not self._note_overflow(site, reading).harmful:
                untested[site] = reading
        if untested:
            if self._harm is None or not self._harm.covers(list(untested)):
                self._harm = HarmTest(self.subject, list(self.overflows))
            for site in self._harm.harmful(feeds, untested):
                self.overflows[site].harmful = True
        return 1

    def _note_row(self, site: Site, reading: Reading, want: Any, isolated: float) -> None:
        metrics, peak = measure(reading.got, want), reading.peak
        is_tensor = isinstance(want, np.ndarray)
        if is_tensor and want.dtype in FLOATS:
            peak = _larger(peak, np.abs(want).max(initial=0))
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
            0 if reading.overflowed is None else int(np.count_nonzero(reading.overflowed)),
            reading.underflows,
        )
        if earlier := self.rows.get(site):
            if self.thresholds.usage(earlier.metrics) >= self.thresholds.usage(metrics):
                row.metrics, row.misses, row.shape = earlier.metrics, earlier.misses, earlier.shape
            row.error, row.peak = _larger(row.error, earlier.error), _larger(row.peak, earlier.peak)
            row.isolated_error = _larger(row.isolated_error, earlier.isolated_error)
            row.overflows += earlier.overflows
            row.underflows += earlier.underflows
        self.rows[site] = row

    def _note_overflow(self, site: Site, reading: Reading) -> Overflow:
        assert reading.overflowed is not None
        can_keep = site.node in self._keepable or site.dtype not in ("float16", "bfloat16")
        fresh = Overflow(
            site.node, site.op_type, site.role, str(site.dtype), 0, reading.peak, False, can_keep
        )
        overflow = self.overflows.setdefault(site, fresh)
        overflow.count += int(np.count_nonzero(reading.overflowed))
        overflow.peak = _larger(overflow.peak, reading.peak)
        return overflow
