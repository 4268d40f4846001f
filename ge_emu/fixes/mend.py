"""Applies the fixes in stages, proves each stage, and judges the result on the chip."""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Unpack

from ge_emu.analysis.compare import Survey
from ge_emu.analysis.examiner import as_the_source_takes
from ge_emu.analysis.layers import rows as advice
from ge_emu.analysis.result import Comparison
from ge_emu.analysis.spool import rereadable
from ge_emu.analysis.tasks import TaskSpec
from ge_emu.analysis.tuning.tune import Tuner
from ge_emu.analysis.under_test import AnyFeeds, ModelUnderTest
from ge_emu.analysis.verdict.criteria import Criteria, Thresholds
from ge_emu.analysis.verdict.sums import using_threads
from ge_emu.base.errors import GeError, counted, unknown_name
from ge_emu.base.findings import INFO, Finding, blockers, departing, departures, summaries
from ge_emu.base.plugins import load_entry_points
from ge_emu.base.progress import Progress
from ge_emu.compiler.settings import resolve
from ge_emu.compiler.stages import check
from ge_emu.fixes.draft import Draft
from ge_emu.fixes.fix import FIXES
from ge_emu.fixes.named_nodes import NamedNodes
from ge_emu.fixes.proof import Proof, drawn_inputs
from ge_emu.fixes.result import Change, Mended
from ge_emu.fixes.rounds import MOST_ROUNDS, Rounds, Wanted
from ge_emu.frontend.onnx_file import Source, read_model
from ge_emu.graph import graphs
from ge_emu.options import Options
from ge_emu.runtime.feeds import Feeds

TUNE = "keep-dtype"
_WHY_KEPT = "No other fix makes these nodes accurate in fp16, so they stay in fp32."
_PROOF_INPUTS = 4  # the result is set beside the source on all of them later


def fix(
    model: Source,
    feeds: AnyFeeds = None,
    *,
    only: Collection[str] | None = None,
    skip: Collection[str] = (),
    task: TaskSpec = None,
    task_options: Mapping[str, Any] | None = None,
    labels: Any = None,
    thresholds: Thresholds | None = None,
    threads: int | None = None,
    **options: Unpack[Options],
) -> Mended:
    """Give back a model that works on the chip, and the proof. With no feeds, it draws some."""
    criteria = Criteria.of(thresholds, task, task_options, labels)
    mender = Mender(model, options, criteria, chosen_fixes(only, skip), threads)
    return mender.run(None if feeds is None else mender.first.inputs(feeds))


def chosen_fixes(only: Collection[str] | None, skip: Collection[str]) -> set[str]:
    load_entry_points()
    only, skip = (
        [only] if isinstance(only, str) else only,
        [skip] if isinstance(skip, str) else skip,
    )
    known = [*FIXES, TUNE]
    for name in (*(only or ()), *(skip or ())):
        if name not in known:
            raise unknown_name("fix", name, known)
    return set(known if only is None else only) - set(skip or ())


def catalogue() -> list[dict[str, Any]]:
    load_entry_points()
    keys = ("name", "exact", "needs_data", "answers", "reason")
    rows = [(f.name, f.exact, f.needs_data, f.answers, f.reason()) for f in FIXES.values()]
    return [dict(zip(keys, row)) for row in (*rows, (TUNE, True, True, (), _WHY_KEPT))]


def _error(comparison: Comparison) -> float:
    return max((row.error for row in comparison.outputs), default=math.inf)


def _is_better(after: Comparison, before: Comparison) -> bool:
    if after.accurate != before.accurate:
        return after.accurate
    return _error(after) < _error(before) or after.margin > before.margin


def _gain(before: Comparison, after: Comparison) -> str:
    if before.task and _error(after) >= _error(before):  # as when only a later token went wrong
        return f"It took the task from {before.task_figures} to {after.task_figures}"
    return f"It took the outputs' error from {_error(before):.2g} to {_error(after):.2g}"


class Mender:
    def __init__(
        self,
        source: Source,
        options: Options,
        criteria: Criteria,
        chosen: set[str],
        threads: int | None,
    ) -> None:
        self._source, self._criteria, self._threads = source, criteria, threads
        self._progress, settings = Progress(), resolve(options)
        self._progress("Compiling the source")
        self._rounds = Rounds(Draft(read_model(source), settings.chip, settings.options), chosen)
        self._named = NamedNodes(settings, self._rounds.draft)
        self._compiled()
        # If it fails as atc reads it, it still tells what it takes and what it should give.
        ideal: Any = settings.options | {
            "soc": "ideal",
            "precision_mode": None,
            "overflow_mode": None,
        }
        self.first = self._tested or ModelUnderTest(self._rounds.draft, ideal, threads)
        self._first_findings = self._findings

    def _compiled(self) -> None:
        """Learn the draft's findings. It may have no compiled form."""
        options = self._named.options(self._rounds.draft)
        self._tested: ModelUnderTest | None = None
        try:
            self._tested = ModelUnderTest(self._rounds.draft.copy(), options, self._threads)
            self._findings: list[Finding] = list(self._tested.findings)
        except GeError:
            self._findings = list(check(self._rounds.draft, **options))
        if self._tested and hasattr(self, "first"):
            self._tested.original = self.first
        self._rounds.draft.learn(self._findings)

    def run(self, inputs: Iterable[Feeds] | None) -> Mended:
        has_data = inputs is not None
        self.inputs = drawn_inputs(self.first) if inputs is None else rereadable(self.first, inputs)
        with using_threads(self._threads):
            self._rounds.proof = Proof(self._rounds.draft, self._threads)
            self._rounds.proof.expect(list(itertools.islice(self._source_feeds(), _PROOF_INPUTS)))
            before, self._source_on_chip = self._estimate(), self._tested
            self._mend_findings(lambda fix: not (fix.needs_data or (has_data and fix.is_for_range)))
            survey = self._survey()
            self._before = survey.comparison() if survey and self._tested is self.first else None
            if has_data and survey and self._is_harmed(survey):
                survey = self._mend_ranges(survey)
            self._last = survey
            comparison = self._tuned(survey, has_data) if survey else None
        return self._result(comparison, before)

    def source_results(self) -> Comparison | None:
        """After `run`: how the source did on the chip, if it can run there."""
        if self._before is None and self._source_on_chip:
            return Survey(self._source_on_chip, self.inputs, self._criteria).comparison()
        return self._before

    def studied(self) -> tuple[ModelUnderTest, Comparison] | None:
        """After `run`: the result with its layers, if it can run."""
        return (self._last.tested, self._last.studied()) if self._last else None

    def _source_feeds(self) -> Iterator[Feeds]:
        return (
            as_the_source_takes(self.first, sample) for sample in self.first.samples(self.inputs)
        )

    def _mend_findings(self, wanted: Wanted) -> None:
        for _ in range(MOST_ROUNDS):
            named = (FIXES[f.fix] for f in self._findings if f.fix and f.severity != INFO)
            is_left = any(map(wanted, named))
            if not (
                self._rounds.settle(wanted)
                or (is_left and self._rounds.settle_with_fixed_shapes(wanted))
            ):
                return
            self._progress("Compiling the result")
            self._compiled()

    def _survey(self) -> Survey | None:
        return Survey(self._tested, self.inputs, self._criteria) if self._tested else None

    @staticmethod
    def _is_harmed(survey: Survey) -> bool:
        is_good = survey.comparison().accurate
        survey.examiner.rest()
        return not is_good or bool(survey.studied(with_rows=False).first_overflow)

    def _mend_ranges(self, survey: Survey) -> Survey | None:
        """They are taken back if the chip's results get no better."""
        rounds, compiled = self._rounds, (self._tested, self._findings)
        before, earlier, state = survey.comparison(), set(rounds.changes), rounds.fork()
        rounds.settle(lambda fix: fix.is_for_range and not fix.needs_data)
        for kind in rounds.fixes(lambda fix: fix.needs_data):
            if not rounds.draft.ranges:
                self._progress("Measuring the range of every tensor")
                rounds.draft.ranges = rounds.proof.ranges(rounds.draft, self._source_feeds())
            if rounds.attempt([kind]):
                rounds.draft.ranges = {}
        if names := [name for name in rounds.changes if name not in earlier]:
            self._progress("Compiling the result")
            self._compiled()
            if (new := self._survey()) and _is_better(after := new.comparison(), before):
                together = " together with the other changes of range" * (len(names) > 1)
                for name in names:
                    rounds.changes[name].gain = f"{_gain(before, after)}{together}."
                return new
            rounds.dropped |= dict.fromkeys(names, "the chip's results got no better")
        rounds.restore(state)
        self._tested, self._findings = compiled
        return survey

    def _tuned(self, survey: Survey, has_data: bool) -> Comparison:
        before = survey.comparison()
        if before.accurate:
            return before
        if not has_data or TUNE not in self._rounds.chosen:
            return survey.studied()
        tuning = (tuner := Tuner(survey.tested, self.inputs, self._criteria)).run(survey)
        if not tuning.accurate:
            return survey.studied()
        kept = survey.tested.fused.context.precision.keep
        names = [name for name in tuning.keep_dtype if name not in kept]
        self._rounds.draft.keep += names
        gain = f"{_gain(before, tuning.comparison)}."
        self._rounds.changes[TUNE] = Change(TUNE, names, _WHY_KEPT, True, gain)
        self._last = tuner.last
        self._tested, self._findings = tuning.tested, list(tuning.comparison.findings)
        return tuning.comparison

    def _unmended(self, comparison: Comparison | None) -> list[str]:
        left = [f"atc would refuse it: {line}." for line in summaries(blockers(self._findings))]
        if comparison and not comparison.accurate:
            verdict = comparison.on_numbers.replace(advice.TUNE, "no fix applies")
            left.append(verdict.replace(advice.RESCALE, "this chip cannot run that op in fp32"))
        if (departed := departures(self._findings)) and not (comparison and comparison.departures):
            left.append(f"Other inputs can go wrong, because {departing(departed)}.")
        untried = self._rounds.chosen - self._rounds.dropped.keys()
        sizes = (size for spec in self.first.compiled.inputs for size in spec.shape or ())
        is_open = not all(isinstance(size, int) for size in sizes)
        if (is_open or self.first.compiled.gears) and any(
            finding.fix in untried for finding in (*departed, *blockers(self._findings))
        ):
            left.append("Its fix may need fixed sizes: give them with --input-shape, and no gears.")
        return left

    def _result(self, comparison: Comparison | None, before: float | None) -> Mended:
        draft, changes = self._rounds.draft, self._rounds.changes
        ended = [f for f in self._first_findings if f.severity != INFO and f not in self._findings]
        for name in changes.keys() & FIXES.keys():
            if own := list(filter(FIXES[name].is_answer_to, ended)):
                count = counted(len(own), "blocker" if blockers(own) == own else "finding")
                changes[name].gain = f"It ends {count}. {changes[name].gain}".strip()
        model = self._named.finished(draft)
        if changes:
            model.metadata_props[graphs.FIXES] = ",".join(changes)
        return Mended(
            list(changes.values()),
            self._rounds.dropped,
            self._named.keep_dtype(draft),
            self._named.outputs(draft),
            comparison,
            self._findings,
            self._unmended(comparison),
            (before, self._estimate() if changes else before),
            draft.chip.name,
            model,
            self._source,
            draft.model.meta.get(graphs.STATED_FILE, {}).get("data_files", ()),
        )

    def _estimate(self) -> float | None:
        """In microseconds, for the first input. A model that atc refuses has no time."""
        if self._tested is None or blockers(self._findings):
            return None
        return self._tested.microseconds(next(self._tested.samples(self.inputs)))
