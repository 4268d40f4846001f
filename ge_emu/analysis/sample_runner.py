"""Runs one input on the chip and on the reference, and measures the difference."""

from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import replace

from ge_emu.analysis.layers.analysis import LayerAnalysis
from ge_emu.analysis.layers.recorder import RangeStats, Site
from ge_emu.analysis.layers.rows import Layers, Row
from ge_emu.analysis.preprocessing import AippCheck, after_aipp, check_aipp
from ge_emu.analysis.reference import Reference
from ge_emu.analysis.runnable import Run
from ge_emu.analysis.sample_result import SampleResult
from ge_emu.analysis.tasks.base import Trial
from ge_emu.analysis.tasks.scores import Scores
from ge_emu.analysis.variant import Variant
from ge_emu.analysis.verdict.checks import helps, usage_of
from ge_emu.analysis.verdict.criteria import Criteria
from ge_emu.analysis.verdict.metrics import relative_distance
from ge_emu.analysis.verdict.order import reordered
from ge_emu.base.errors import GeError
from ge_emu.graph.dtypes import HALVES, is_among
from ge_emu.runtime.feeds import Feeds, Sample
from ge_emu.runtime.onnxruntime_backend import Outputs
from ge_emu.runtime.thread_pools import RecentPools

_GEARS_WITH_THREADS = 2  # each has a pool for the chip, and one for the reference


class _GearSessions:
    """The sessions of one gear. Each starts when it is first used."""

    def __init__(self, variant: Variant, reference: Reference, threads: int | None) -> None:
        self.variant = variant
        self.reference = reference
        self.layer_analysis: LayerAnalysis | None = None
        self._threads = threads
        self._chip: Run | None = None

    def chip(self) -> Run:
        if self._chip is None:
            self._chip = self.variant.start_chip(self._threads)
        return self._chip

    def stop_threads(self) -> None:
        self.layer_analysis = None
        self.reference.stop_threads()
        if self._chip:
            self._chip.session.stop_threads()


class SampleRunner:
    """Owns the sessions of one variant, for every gear, until `release`.

    With `every_layer`, each result has that input's layers too. `references` has those that are
    known already, by gear, and gains the new ones.
    """

    def __init__(
        self,
        variant: Variant,
        criteria: Criteria,
        threads: int | None,
        every_layer: bool = False,
        references: MutableMapping[Variant, Reference] | None = None,
    ) -> None:
        self.variant = variant
        self._criteria = criteria
        self._threads = threads
        self._every_layer = every_layer
        self._references = {} if references is None else references
        self._sessions: dict[Variant, _GearSessions] = {}
        self._pools = RecentPools(_GEARS_WITH_THREADS)
        self._worst_errors: dict[str, float] = {}  # by output

    def _sessions_for(self, feeds: Feeds) -> _GearSessions:
        gear = self.variant.gear_for(feeds)
        if gear not in self._sessions:
            if gear not in self._references:
                preprocessed = feeds.preprocessed if isinstance(feeds, Sample) else ()
                self._references[gear] = Reference.of(gear, self._threads, preprocessed)
            self._sessions[gear] = _GearSessions(gear, self._references[gear], self._threads)
        self._pools.use(self._sessions[gear])
        return self._sessions[gear]

    def forget_inputs(self) -> None:
        """Begin another evaluation, whose worst inputs do not depend on the earlier ones."""
        self._worst_errors.clear()

    def release(self) -> None:
        """Free the memory of every session."""
        for sessions in self._sessions.values():
            sessions.reference.release()
        self._sessions.clear()
        self._pools = RecentPools(_GEARS_WITH_THREADS)

    def on_reference(self, feeds: Feeds) -> Outputs:
        """The reference's outputs and their parts."""
        preprocessed = feeds.preprocessed if isinstance(feeds, Sample) else {}
        return self._sessions_for(feeds).reference.run({**feeds, **preprocessed})

    def on_chip(self, feeds: Feeds) -> Outputs:
        """The chip's outputs and their parts."""
        return self._sessions_for(feeds).chip()(feeds)

    def run(self, sample: Sample) -> SampleResult:
        """Run one input on both sides, and measure everything that the verdict needs."""
        sessions = self._sessions_for(sample)
        want = self.on_reference(sample)
        chip = sessions.chip()
        try:
            got = chip(sample)
        except GeError as error:  # the reference runs, so rounding broke an index or a shape
            result = SampleResult(run_failure=str(error), aipp=check_aipp(self.variant, sample))
        else:
            result = self.judge(sample, want, got)
            result.outputs = dict(self._output_rows(sessions.variant, want, got))
            result.reordered = _reordered_outputs(result, want, got)
            result.aipp = self._checked_aipp(sample, result, got)
        result.reference = sessions.reference.description(self.variant.original_name)
        if self._every_layer:
            result.layers = self.layers(sample, result)
        return result

    def judge(self, sample: Sample, want: Outputs, got: Outputs) -> SampleResult:
        """Measure the chip's results against the reference's, by the tensors and by the task."""
        criteria = self._criteria
        gear = self.variant.gear_for(sample)
        result = SampleResult()
        result.tensors = criteria.on_tensors(criteria.relevant(gear.judged), got, want)
        if criteria.task:
            outputs = _as_a_session_gives(gear, got)
            expected = {name: want[name] for name in outputs}
            trial = Trial(sample, expected, outputs, self.on_reference, self.on_chip)
            result.task = Scores.of(criteria.task, trial)
        return result

    def _checked_aipp(self, sample: Sample, result: SampleResult, got: Outputs) -> AippCheck | None:
        """Measure how AIPP differs from the user's preprocessing, and test whether that matters."""
        if not sample.preprocessed:
            return None
        check = check_aipp(self.variant, sample)
        usage = usage_of(result.checks(self._criteria))
        if check is None or usage <= 1:
            return check
        want = self._sessions_for(sample).reference.run(after_aipp(self.variant, sample))
        usage_without = usage_of(self.judge(sample, want, got).checks(self._criteria))
        return replace(check, explains_failures=helps(usage, usage_without))

    def _output_rows(self, gear: Variant, want: Outputs, got: Outputs) -> Iterator[tuple[str, Row]]:
        """A row for each output that is the worst so far. msit's metrics are dear to take."""
        for value in gear.fused.graph.outputs:
            name = value.name or ""
            error = relative_distance(got[name], want[name])
            if error > self._worst_errors.get(name, -1):
                self._worst_errors[name] = error
                site = Site.of_output(gear, value)
                limits = self._criteria.limits_for(name)
                yield name, Row.of(site, got[name], want[name], RangeStats(), limits)

    def layers(self, sample: Sample, result: SampleResult, with_rows: bool = True) -> Layers:
        """Compare every layer on one input. Without rows, only look for overflows."""
        sessions = self._sessions_for(sample)
        if sessions.layer_analysis is None:
            if not self._every_layer:  # after Ray's run it is new here, and has started a session
                sessions.reference.release()
            sessions.layer_analysis = LayerAnalysis(
                sessions.variant, sessions.reference, self._criteria, self._threads, with_rows
            )
        option = result.deciding_option(self._criteria)
        rank = result.rank(self._criteria, option)
        return sessions.layer_analysis.run(
            sample,
            fails=with_rows and max(rank) > 1,
            changes_shape=bool(result.changed_shapes(self._criteria, option)),
        )


def _as_a_session_gives(gear: Variant, results: Mapping[str, object]) -> Outputs:
    """The outputs without their parts, each in the dtype that the user gets."""
    outputs: Outputs = {}
    for spec in gear.compiled.outputs:
        outputs[spec.name] = results[spec.name]
        if is_among(spec.dtype, HALVES):
            outputs[spec.name] = outputs[spec.name].astype(spec.dtype)
    return outputs


def _reordered_outputs(result: SampleResult, want: Outputs, got: Outputs) -> dict[str, str | None]:
    """What has only changed its order, for each output that fails the default verdict."""
    read = {name for score in result.task.by_option.values() for name in score.totals.read}
    failing = {
        closeness.output
        for tensor, closeness in result.tensors.closeness.items()
        if closeness.output not in read and usage_of(result.tensors.default_checks(tensor)) > 1
    }
    return {name: reordered(got[name], want[name]) for name in sorted(failing)}
