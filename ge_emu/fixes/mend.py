"""Applies the fixes in stages, proves each stage, and judges the result on the chip."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Unpack

from ge_emu.analysis.compare import Survey
from ge_emu.analysis.examiner import as_the_source_takes
from ge_emu.analysis.result import Comparison
from ge_emu.analysis.spool import rereadable
from ge_emu.analysis.tasks import TaskSpec
from ge_emu.analysis.tuning.tune import Tuner
from ge_emu.analysis.under_test import AnyFeeds, ModelUnderTest
from ge_emu.analysis.verdict.criteria import Criteria, Thresholds
from ge_emu.analysis.verdict.sums import using_threads
from ge_emu.base.errors import GeError, counted, unknown_name
from ge_emu.base.findings import INFO, Finding, blockers, summaries
from ge_emu.base.plugins import load_entry_points
from ge_emu.base.progress import Progress
from ge_emu.compiler.settings import resolve
from ge_emu.compiler.stages import check
from ge_emu.fixes.draft import Draft
from ge_emu.fixes.fix import FIXES, Fix
from ge_emu.fixes.proof import Proof
from ge_emu.fixes.result import Change, Mended
from ge_emu.frontend.onnx_file import Source, read_model
from ge_emu.graph import graphs
from ge_emu.options import Options
from ge_emu.runtime.feeds import Feeds, random_feeds

TUNE, PIN = "keep-dtype", "fixed-shapes"
_WHY_KEPT = "No other fix makes these nodes accurate in fp16, so they stay in fp32."
_MOST_ROUNDS = 8
_PROOF_INPUTS = 4  # the result is set beside the source on all of them later
_GUESSES = (32, 8, 1, 224)  # for the open sizes of a drawn input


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


class Mender:
    def __init__(
        self,
        source: Source,
        options: Options,
        criteria: Criteria,
        chosen: set[str],
        threads: int | None,
    ) -> None:
        self._source, self._criteria, self._threads, self._chosen = (
            source,
            criteria,
            threads,
            chosen,
        )
        self._progress, settings = Progress(), resolve(options)
        self._options: Any = settings.options
        self._given_keep = list(settings.options["keep_dtype"] or ())
        self._progress("Compiling the source")
        self._draft = Draft(read_model(source), settings.chip, self._options)
        self._changes: dict[str, Change] = {}
        self._dropped: dict[str, str] = {}
        self._compiled()
        # If it fails as atc reads it, it still tells what it takes and what it should give.
        ideal: Any = self._options | {"soc": "ideal", "precision_mode": None, "overflow_mode": None}
        self.first = self._tested or ModelUnderTest(self._draft, ideal, threads)
        self._first_findings = self._findings

    def _compiled(self) -> None:
        """Learn the draft's findings. It may have no compiled form."""
        options = self._options | {"keep_dtype": [*self._given_keep, *self._draft.keep] or None}
        self._tested: ModelUnderTest | None = None
        try:
            self._tested = ModelUnderTest(self._draft.copy(), options, self._threads)
            self._findings: list[Finding] = list(self._tested.findings)
        except GeError:
            self._findings = list(check(self._draft, **options))
        if self._tested and hasattr(self, "first"):
            self._tested.original = self.first
        self._draft.learn(self._findings)

    def _drawn(self) -> list[Feeds]:
        """Open sizes are guessed, until the source model runs."""
        specs, reference = self.first.compiled.example_inputs(), self.first.reference()
        for size in _GUESSES:
            shapes = (
                s.shape
                and tuple(
                    n if isinstance(n, int) or not axis else size for axis, n in enumerate(s.shape)
                )
                for s in specs
            )
            feeds = random_feeds(
                [replace(spec, shape=shape) for spec, shape in zip(specs, shapes)], 0
            )
            try:
                reference.run(feeds)
                return [feeds]
            except GeError as error:
                failure = error
        raise failure.at("no random input could be drawn, so give a real one")

    def run(self, inputs: Iterable[Feeds] | None) -> Mended:
        has_data = inputs is not None
        self.inputs = self._drawn() if inputs is None else rereadable(self.first, inputs)
        with using_threads(self._threads):
            self._proof = Proof(self._draft, self._threads)
            self._proof.expect(list(itertools.islice(self._source_feeds(), _PROOF_INPUTS)))
            before = self._estimate()
            self._mend_findings(lambda fix: not (fix.needs_data or (has_data and fix.is_for_range)))
            survey = self._survey()
            if has_data and survey and self._is_harmed(survey):
                survey = self._mend_ranges(survey)
            comparison = self._tuned(survey, has_data) if survey else None
        return self._result(comparison, before)

    def _source_feeds(self) -> Iterator[Feeds]:
        return (
            as_the_source_takes(self.first, sample) for sample in self.first.samples(self.inputs)
        )

    def _fixes(self, wanted: Callable[[type[Fix]], object]) -> list[type[Fix]]:
        names = (name for name in FIXES if name in self._chosen - self._dropped.keys() - {PIN})
        return [FIXES[name] for name in names if wanted(FIXES[name])]

    def _attempt(self, fixes: list[type[Fix]]) -> bool:
        """Apply them together. If the proof fails, one at a time. True if anything changed."""
        before, done, fault = self._draft.copy(), {}, None
        for kind in fixes:
            try:
                if nodes := kind(self._draft).run():
                    done[kind] = nodes
            except Exception as error:  # users write fixes too
                done[kind], fault = [], f"it failed with {type(error).__name__}: {error}"
                break
        if done and not fault:
            self._progress(f"Proving {', '.join(kind.name for kind in done)}")
            fault = self._proof.fault(self._draft)
        if not fault:
            for kind, nodes in done.items():
                change = self._changes.setdefault(
                    kind.name, Change(kind.name, [], kind.reason(), kind.exact)
                )
                change.nodes = list(filter(None, dict.fromkeys([*change.nodes, *nodes])))
            return bool(done)
        self._draft = before
        if len(done) == 1:
            self._dropped[next(iter(done)).name] = fault
            rest = [kind for kind in fixes if kind not in done]
            return self._proof.fault(before) is None and self._attempt(rest)
        return sum(self._attempt([kind]) for kind in fixes) > 0

    def _settle(self, wanted: Callable[[type[Fix]], object]) -> bool:
        """What one fix writes may need another."""
        rounds = itertools.takewhile(
            lambda _: self._attempt(self._fixes(wanted)), range(_MOST_ROUNDS)
        )
        return bool(list(rounds))

    def _mend_findings(self, wanted: Callable[[type[Fix]], object]) -> None:
        for _ in range(_MOST_ROUNDS):
            if not (self._settle(wanted) or self._with_fixed_shapes(wanted)):
                return
            self._progress("Compiling the result")
            self._compiled()

    def _with_fixed_shapes(self, wanted: Callable[[type[Fix]], object]) -> bool:
        """Only if that lets another fix apply."""
        is_left = any(f.fix and f.severity != INFO and wanted(FIXES[f.fix]) for f in self._findings)
        before = self._draft
        if not is_left or PIN not in self._chosen or not self._options["input_shape"]:
            return False
        self._draft = before.copy()
        if self._attempt([FIXES[PIN]]):
            if self._settle(wanted):
                return True
            del self._changes[PIN]
            self._proof.fault(before)
        self._draft = before
        return False

    def _survey(self) -> Survey | None:
        return Survey(self._tested, self.inputs, self._criteria) if self._tested else None

    @staticmethod
    def _is_harmed(survey: Survey) -> bool:
        is_good = survey.comparison().accurate
        survey.examiner.rest()
        return not is_good or bool(survey.studied(with_rows=False).first_overflow)

    def _mend_ranges(self, survey: Survey) -> Survey | None:
        """They are taken back if the chip's results get no better."""
        state = self._draft, self._tested, self._findings, dict(self._changes)
        before, self._draft = survey.comparison(), self._draft.copy()
        is_changed = self._settle(lambda fix: fix.is_for_range and not fix.needs_data)
        for kind in self._fixes(lambda fix: fix.needs_data):
            if not self._draft.ranges:
                self._progress("Measuring the range of every tensor")
                self._draft.ranges = self._proof.ranges(self._draft, self._source_feeds())
            if self._attempt([kind]):
                is_changed, self._draft.ranges = True, {}
        if is_changed:
            self._progress("Compiling the result")
            self._compiled()
            new = self._survey()
            after = new and new.comparison()
            names = self._changes.keys() - state[3].keys()
            if after and (
                after.accurate > before.accurate
                or _error(after) < _error(before)
                or after.margin > before.margin
            ):
                gain = f"the outputs' error went from {_error(before):.2g} to {_error(after):.2g}"
                for name in names:
                    self._changes[name].gain = (
                        f"With the other changes of range, {gain}."
                        if len(names) > 1
                        else f"T{gain[1:]}."
                    )
                return new
            self._dropped |= dict.fromkeys(sorted(names), "the chip's results got no better")
        self._draft, self._tested, self._findings, self._changes = state
        return survey

    def _tuned(self, survey: Survey, has_data: bool) -> Comparison:
        before = survey.comparison()
        if before.accurate:
            return before
        if not has_data or TUNE not in self._chosen:
            return survey.studied()
        tuning = Tuner(survey.tested, self.inputs, self._criteria).run(survey)
        if not tuning.accurate:
            return survey.studied()
        names = [
            name
            for name in tuning.keep_dtype
            if name not in survey.tested.fused.context.precision.keep
        ]
        self._draft.keep += names
        gain = (
            f"The outputs' error went from {_error(before):.2g} to {_error(tuning.comparison):.2g}."
        )
        self._changes[TUNE] = Change(TUNE, names, _WHY_KEPT, True, gain)
        self._tested, self._findings = tuning.tested, list(tuning.comparison.findings)
        return tuning.comparison

    def _result(self, comparison: Comparison | None, before: float | None) -> Mended:
        for change in (change for change in self._changes.values() if change.name in FIXES):
            answered = [
                f
                for f in self._first_findings
                if not set(f.keys).isdisjoint(FIXES[change.name].answers)
            ]
            own = [f for f in answered if f.severity != INFO and f not in self._findings]
            kind = "blocker" if own and len(blockers(own)) == len(own) else "finding"
            change.gain = (
                f"It ends {counted(len(own), kind)}. {change.gain}".strip() if own else change.gain
            )
        unmended = [f"atc would refuse it: {line}." for line in summaries(blockers(self._findings))]
        if comparison and not comparison.accurate:
            unmended.append(comparison.on_numbers)
        model, keep = self._draft.as_model(), [*self._given_keep, *self._draft.keep]
        named = {*keep, *(name.rpartition(":")[0] for name in self._options["out_nodes"] or ())}
        for node in model.graph.all_nodes():
            node.name = (
                None if node.name in self._draft.invented - named and not keep else node.name
            )
        if self._changes:
            model.metadata_props[graphs.FIXES] = ",".join(self._changes)
        data_files = self._draft.model.meta.get(graphs.STATED_FILE, {}).get("data_files", ())
        return Mended(
            list(self._changes.values()),
            self._dropped,
            [line for line in keep if line.strip()],
            comparison,
            self._findings,
            unmended,
            (before, self._estimate() if self._changes else before),
            self._draft.chip.name,
            model,
            self._source,
            data_files,
        )

    def _estimate(self) -> float | None:
        """In microseconds, for the first input. A model that atc refuses has no time."""
        if self._tested is None or blockers(self._findings):
            return None
        sample = next(self._tested.samples(self.inputs))
        shapes = {name: getattr(array, "shape", ()) for name, array in sample.items()}
        kernels = self._tested.compiled.for_shapes(shapes).kernels
        return sum(kernel.microseconds or 0 for kernel in kernels) or None
