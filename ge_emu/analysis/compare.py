"""Compare a chip's results with the source model's, over any number of inputs."""

import heapq
import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Unpack

from ge_emu.analysis.dumps.study import DumpStudy, study_dump
from ge_emu.analysis.examiner import Exam, Examiner, on_ray
from ge_emu.analysis.layers.quantized import Int8Study, study_quantization
from ge_emu.analysis.layers.rows import Row
from ge_emu.analysis.layers.study import Layers
from ge_emu.analysis.result import NOTHING_COMPARED, Comparison
from ge_emu.analysis.sketches import Sketch
from ge_emu.analysis.tasks import TaskSpec
from ge_emu.analysis.under_test import AnyFeeds, ModelUnderTest
from ge_emu.analysis.verdict.criteria import Criteria, Thresholds
from ge_emu.analysis.verdict.sums import using_threads
from ge_emu.base.errors import GeError, unknown_name
from ge_emu.base.files import PathLike
from ge_emu.base.findings import Finding, departures
from ge_emu.base.progress import Progress, of_total
from ge_emu.compiler.model import aipp_of
from ge_emu.compiler.stages import warn
from ge_emu.frontend.onnx_file import Source
from ge_emu.options import Options
from ge_emu.runtime.feeds import Feeds, Sample

LAYERS = ("worst", "all", "none")
_WORST_INPUTS = 5
_NO_ERROR = 1e-3


def compare(
    model: Source,
    feeds: AnyFeeds = None,
    *,
    reference: Source | None = None,
    task: TaskSpec = None,
    task_options: Mapping[str, Any] | None = None,
    labels: Any = None,
    thresholds: Thresholds | None = None,
    layers: str = "worst",
    ray: bool | str | None = None,
    dump: PathLike | None = None,
    threads: int | None = None,
    **options: Unpack[Options],
) -> Comparison:
    """Run the model on a chip and in fp32, on one dict of inputs or on each of many.

    `reference` is another model to run in fp32, such as the float one of a deploy model.
    `dump` is the folder that a card dumped into, when it ran the first of these inputs.
    """
    criteria = Criteria.of(thresholds, task, task_options, labels)
    tested = ModelUnderTest(model, options, threads)
    if reference is not None:
        tested.judge_against(reference)
    warn(tested.findings)
    return compare_model(tested, tested.inputs(feeds), criteria, layers, ray, dump)


def compare_model(
    tested: ModelUnderTest,
    inputs: Iterable[Feeds],
    criteria: Criteria,
    layers: str = "worst",
    ray: bool | str | None = None,
    dump: PathLike | None = None,
) -> Comparison:
    if layers not in LAYERS:
        raise unknown_name("choice of layers", layers, LAYERS)
    on_card = None
    if dump is not None:
        inputs, on_card = with_dump(tested, inputs, dump)
    survey = Survey(tested, inputs, criteria, layers == "all", ray)
    if layers == "all":
        survey.study_quantization()
    return replace(
        survey.studied() if layers == "worst" else survey.comparison(layers), dump=on_card
    )


def with_dump(
    tested: ModelUnderTest, inputs: Iterable[Feeds], dump: PathLike
) -> tuple[Iterable[Feeds], DumpStudy]:
    """The inputs again, since a generator would have lost its first."""
    first = list(itertools.islice(rest := iter(inputs), 1))
    sample = next(tested.samples(first))
    if sample.is_made_up:
        raise GeError("a dump is of one input: give the one that the card ran")
    with using_threads(tested.threads):
        study = study_dump(tested, sample, dump)
    return itertools.chain(first, rest) if rest is inputs else inputs, study


class Survey:
    """Runs every input. It keeps their totals and the worst of them, so memory does not grow."""

    def __init__(
        self,
        tested: ModelUnderTest,
        inputs: Iterable[Feeds],
        criteria: Criteria,
        every_layer: bool = False,
        ray: bool | str | None = None,
    ) -> None:
        criteria.check_names([spec.name for spec in tested.compiled.outputs])
        self.tested, self.criteria, self.total = tested, criteria, Exam()
        self.examiner = Examiner(tested, criteria, every_layer)
        self._int8: Int8Study | None = None
        self.count, self.is_made_up, progress = 0, False, Progress()
        # By rank, and then the earlier input first.
        self._ranked: list[tuple[tuple[float, float], int, str]] = []
        self._sketches: dict[str, Sketch | None] = {}
        self._aipps = {value.name or "": aipp_of(value) for value in tested.compiled.graph.inputs}
        samples = tested.samples(inputs)
        exams = (
            on_ray(tested, criteria, every_layer, samples, ray)
            if ray
            else ((sample, self.examiner.examine(n, sample)) for n, sample in enumerate(samples))
        )
        with using_threads(tested.threads):
            for sample, exam in exams:
                self._add(sample, exam)
                worst = self._ranked[0][2]
                progress(f"Compared input {of_total(self.count, inputs)}; the worst is {worst}")
        if criteria.task:
            criteria.task.check_count(self.count)

    def _add(self, sample: Sample, exam: Exam) -> None:
        entry = exam.rank(self.criteria), -self.count, sample.name
        if not self._ranked or entry > self._ranked[0]:
            step, feeds = exam.task.parting or (0, sample)
            self.worst_place = self.count, step
            self.worst_sample, self._worst_exam = sample.having(feeds).copied(), exam
        self._ranked = heapq.nlargest(_WORST_INPUTS, [*self._ranked, entry])
        if entry in self._ranked:
            self._sketches[sample.name] = Sketch.of(sample, exam.task.marks, self._aipps)
            self._sketches = {name: self._sketches[name] for *_, name in self._ranked}
        self.total.merge(exam)
        self.count, self.is_made_up = self.count + 1, self.is_made_up or sample.is_made_up

    def studied(self, with_rows: bool = True) -> Comparison:
        """With the layers of the worst input, or only with what overflows there."""
        if not self.total.layers.rows:
            self.examiner.rest()
            with using_threads(self.tested.threads):
                self.total.layers = self.examiner.study(
                    self.worst_sample, self._worst_exam, with_rows
                )
            self.examiner.rest()
        if with_rows:
            self.study_quantization()
        return self.comparison("worst")

    def study_quantization(self) -> None:
        if self.tested.is_quantized and not (self._int8 or self.total.failure):
            gear = self.tested.gear_for(sample := self.worst_sample)
            with using_threads(self.tested.threads):
                self._int8 = study_quantization(gear, gear.reference(sample.preprocessed), sample)

    def comparison(self, layers: str = "none") -> Comparison:
        total, tested, task = self.total, self.tested, self.criteria.task
        closeness, outputs = total.tensors.closeness, [s.name for s in tested.compiled.outputs]
        failure = total.failure
        checks = total.checks(self.criteria)
        if not failure and task and not total.task.sums.get("count"):
            failure = f"{NOTHING_COMPARED}: the task {task.name} finds nothing on either side"
        elif not failure and all(check.passed for check in checks):
            figures = task.figures(total.task) if task else {}
            blank = [n for n in outputs if closeness[n].not_finite and not closeness[n].compared]
            if not any(own.compared for own in closeness.values()):
                failure = f"{NOTHING_COMPARED}: the source model's outputs are empty, or not finite"
            elif blank and not task:
                failure = f"{NOTHING_COMPARED} in {blank[0]!r}: the source gives no finite number"
            for name in (name for name in self.criteria.bars if figures[name] is None):
                failure = f"{NOTHING_COMPARED} for {name}: these inputs give no such figure"
        return Comparison(
            tested.compiled.soc,
            tested.compiled.precision_mode,
            total.reference.replace("the source model", self.tested.reference_name),
            self.count,
            self.is_made_up,
            checks,
            task.figures(total.task) if task else None,
            {name: rank[0] for rank, _, name in self._ranked},
            layers,
            _rows(total.layers, total.outputs),
            list(total.layers.overflows.values()),
            list(total.layers.underflows.values()),
            failure,
            tested.findings,
            _harmful_departures(total.layers, tested.findings),
            [name for name in outputs if name in closeness and closeness[name].not_finite],
            total.aipp_error,
            self._int8,
            sketches={name: sketch for name, sketch in self._sketches.items() if sketch},
        )


def _rows(layers: Layers, outputs: Mapping[str, Row]) -> list[Row]:
    """An output's figures are the worst over all inputs, whichever the table is from."""
    rows = dict(layers.rows)
    for name, worst in outputs.items():
        figures = {"metrics": worst.metrics, "misses": worst.misses, "error": worst.error}
        rows[name] = replace(rows.get(name, worst), **figures, shape=worst.shape, is_output=True)  # type: ignore[arg-type]
    return list(rows.values())


def _harmful_departures(layers: Layers, findings: Iterable[Finding]) -> list[Finding]:
    """If the model fails with no rounding at all: those that may add more than rounding."""
    added = [(row.node, row.isolated_error) for row in layers.rows.values()]
    quiet = {node for node, error in added if error <= _NO_ERROR}
    quiet -= {node for node, error in added if error > _NO_ERROR or math.isnan(error)}
    return [f for f in departures(findings) if f.node not in quiet] if layers.fails_in_fp32 else []
