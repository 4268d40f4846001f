"""Calibrates, judges the result on the chip, and leaves in float what has to be."""

import bisect
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from ge_emu.analysis.evaluation import Evaluation
from ge_emu.analysis.evaluator import Evaluator
from ge_emu.analysis.preprocessing import as_the_source_takes
from ge_emu.analysis.sample_result import SampleResult
from ge_emu.analysis.variant import SharedModel, Variant
from ge_emu.analysis.verdict.checks import Check, usage_of
from ge_emu.analysis.verdict.sums import using_threads
from ge_emu.base.progress import ProgressLog
from ge_emu.quantization.calibration import Batches, FloatModel, Plan
from ge_emu.quantization.deploy import DeployWriter
from ge_emu.quantization.forecast import essentials, forecast
from ge_emu.quantization.harm import harms, squared_error
from ge_emu.quantization.remedies import REMEDIES
from ge_emu.quantization.result import Obstacle, Trade
from ge_emu.quantization.split import InputSplit
from ge_emu.runtime.feeds import Sample

# The share of its tolerance that a forecast may take in the search. The verdict's will differ.
_SEARCH_AIM = 0.85
_HELPS = 0.98  # of the squared error before
_MOST_RETURNED = 8  # layers that are tried in int8 again, each at the cost of a run of all inputs


@dataclass(frozen=True, kw_only=True)
class _Trial:
    """A deploy model, run on the inputs that calibration and the search may use."""

    evaluation: Evaluation
    results: dict[int, SampleResult]  # by the input's number
    is_good: bool  # it passes, and these inputs show no reason to leave more layers in float
    will_hold: bool  # it is also likely to pass on many more inputs


@dataclass(frozen=True, kw_only=True)
class QuantizerOutcome:
    """The deploy model that was chosen, and its results on the inputs that were held back."""

    plan: Plan
    harms: Mapping[str, float]  # of the layers that the search left in float
    remedies: list[str]
    evaluation: Evaluation
    chosen: Trade
    trades: list[Trade]
    calibrated_on: int
    held_back: int
    forecast: list[Check]
    obstacle: Obstacle | None


class Quantizer:
    """Chooses one deploy model. The inputs that give its verdict have no part in any choice.

    `variant` is the float model on the chip, and the layers `in_float` are never quantised. Without
    `fallback`, it only calibrates and judges.
    """

    def __init__(
        self,
        variant: Variant,
        model: FloatModel,
        in_float: set[str],
        evaluator: Evaluator,
        fallback: bool,
    ) -> None:
        self._variant = variant
        self._float = model
        self._in_float = in_float
        self._evaluator = evaluator
        self._fallback = fallback
        self._progress = ProgressLog()
        count = sum(1 for _ in evaluator.inputs)
        if evaluator.criteria.task:
            evaluator.criteria.task.check_count(count)
        model.batch_count(count)  # it raises if there are too few
        self._split = InputSplit.of(count, model.config.batch_num, fallback)
        self.deployment = evaluator.deployment(variant)
        self._costs = model.multiply_adds(as_the_source_takes(variant, evaluator.inputs.first()))
        self._plan = model.plan()
        self._remedies: list[str] = []
        self._trades: dict[frozenset[str], Trade] = {}  # by the layers that are left in float

    def run(self) -> QuantizerOutcome:
        split = self._split
        with using_threads(self._evaluator.threads):
            if split.verdict:  # what they do not run would pass unjudged. Their values play no part
                judging = self._batches(split.verdict)
                self._plan = self._float.skip_idle_branches(self._plan, judging, "judges")
            self._evaluator.hold_back(split.verdict)
            self._plan = self._float.calibrate(self._plan, self._batches(split.calibration))
            calibrated = self._compile(self._plan, ())
            with self._evaluator.keeping_sessions(calibrated):
                trial = self._try((), calibrated)
                if trial.will_hold or not self._fallback:
                    return self._judge(trial, {}, is_searched=False)
            del calibrated  # the trial holds it for as long as it is needed
            if not trial.is_good and self._fails_in_float():
                return self._judge(trial, {}, is_searched=False, obstacle=Obstacle.FLOAT_FAILS)
            if not self._float.config.states_batch_num and self._apply_remedies():
                self._trades = {key: t for key, t in self._trades.items() if not t.int8_share}
                trial = self._try(())
            if trial.is_good:
                return self._judge(trial, {}, is_searched=True)
            return self._judge(*self._fall_back(trial.evaluation), is_searched=True)

    def _batches(self, numbers: Collection[int]) -> Batches:
        evaluator = self._evaluator
        return lambda: evaluator.source_feeds(self._variant, evaluator.samples(numbers))

    def _int8_layers(self, plan: Plan, kept: Collection[str]) -> Plan:
        in_float = {*self._in_float, *kept}
        return {name: layer for name, layer in plan.items() if name not in in_float}

    def _compile(self, plan: Plan, kept: Collection[str]) -> Variant:
        self._progress("Compiling a deploy model")
        layers = self._int8_layers(plan, kept).values()
        deploy = SharedModel(DeployWriter(self._float.as_model()).write_all(layers))
        options = self._variant.compiled.options | self.deployment.options
        return Variant.compile(deploy, options, original=self._variant)

    def _try(self, kept: Collection[str], compiled: Variant | None = None) -> _Trial:
        """Run the model with these layers in float, on every input that is not held back."""
        split = self._split
        results = {}

        def watch(sample: Sample, result: SampleResult) -> None:
            results[sample.number or 0] = essentials(result)

        numbers = [*split.calibration, *split.search]
        variant = compiled or self._compile(self._plan, kept)
        evaluation = self._evaluator.evaluate(variant, numbers, watch=watch)
        is_good = evaluation.accurate
        will_hold = is_good
        if is_good and split.verdict:
            criteria = self._evaluator.criteria
            unseen = [results[number] for number in split.search or split.calibration]
            fitted = [results[number] for number in split.calibration] if split.search else []
            is_good = (
                usage_of(forecast(criteria, unseen, fitted, only_testable=True)) <= _SEARCH_AIM
            )
            will_hold = usage_of(forecast(criteria, unseen, fitted)) <= _SEARCH_AIM
        self._note_trade(kept, evaluation, is_good)
        return _Trial(evaluation=evaluation, results=results, is_good=is_good, will_hold=will_hold)

    def _note_trade(self, kept: Collection[str], evaluation: Evaluation, is_good: bool) -> None:
        comparison = evaluation.comparison()
        in_int8 = sum(self._costs.get(name, 0) for name in self._int8_layers(self._plan, kept))
        self._trades[frozenset(kept)] = Trade(
            in_float=tuple(kept),
            int8_share=in_int8 / (sum(self._costs.values()) or 1),
            microseconds=evaluation.variant.microseconds(self._evaluator.inputs.first_shapes),
            accurate=is_good,
            error=comparison.worst_error,
            task=comparison.task,
        )

    def _fails_in_float(self) -> bool:
        """Whether the model fails on the chip with no layer in INT8."""
        return not self._try(list(self._int8_layers(self._plan, ()))).evaluation.accurate

    def _apply_remedies(self) -> bool:
        """Adopt each remedy that helps on inputs that calibration has not seen. True if any did."""
        if not self._split.search:
            return False
        error = self._search_error(self._plan)
        for name, remedy in REMEDIES.items():
            plan = remedy(self._float, self._plan, self._batches(self._split.calibration))
            new_error = self._search_error(plan)
            if new_error < _HELPS * error:
                self._plan = plan
                self._remedies.append(name)
                error = new_error
        return bool(self._remedies)

    def _search_error(self, plan: Plan) -> float:
        """The outputs' mean squared error, on the inputs that are set aside for the search."""
        pairs = self._evaluator.outputs(self._compile(plan, ()), self._split.search)
        return float(np.mean([squared_error(got, want) for want, got in pairs]))

    def _ranked_harms(self, failed: Evaluation) -> dict[str, float]:
        """Each layer's harm, the worst first, on the worst input and on two others."""
        worst_number, _ = failed.worst_position
        usable = {*self._split.calibration, *self._split.search}
        others = sorted(usable - {worst_number}) or sorted(usable)
        samples = [as_the_source_takes(self._variant, failed.worst_sample)]
        samples += self._batches({others[0], others[-1]})()
        judged = self._evaluator.criteria.relevant(self._variant.judged)
        tensors = {one.tensor for one in judged}
        return harms(self._float, self._int8_layers(self._plan, ()), samples, tensors)

    def _fall_back(self, failed: Evaluation) -> tuple[_Trial, dict[str, float]]:
        """Leave the most harmful layers in float. Returns the trial, and those layers' harms."""
        ranked = self._ranked_harms(failed)
        names = list(ranked)
        last_good: dict[frozenset[str], _Trial] = {}  # one at most, since each holds a model

        def passes(kept: list[str]) -> bool:
            key = frozenset(kept)
            if key not in self._trades:
                trial = self._try(kept)
                if trial.is_good:
                    last_good.clear()
                    last_good[key] = trial
            return self._trades[key].accurate

        # Double the count until it passes, and then halve the gap.
        low = 0
        high = 1
        while high < len(names) and not passes(names[:high]):
            low = high
            high = 2 * high
        counts = range(min(high, len(names)))
        kept = names[: bisect.bisect(counts, False, low + 1, key=lambda n: passes(names[:n]))]
        # The last one is needed, but a dear one ahead of it may not be.
        for name in sorted(kept[:-1], key=lambda n: -self._costs.get(n, 0))[:_MOST_RETURNED]:
            fewer = [other for other in kept if other != name]
            if passes(fewer):
                kept = fewer
        trial = last_good.get(frozenset(kept)) or self._try(kept)
        return trial, {name: ranked[name] for name in kept}

    def _judge(
        self,
        trial: _Trial,
        kept: Mapping[str, float],
        is_searched: bool,
        obstacle: Obstacle | None = None,
    ) -> QuantizerOutcome:
        """Give the verdict on the chosen model, from inputs that had no part in any choice."""
        split = self._split
        evaluation = trial.evaluation
        held_back = split.verdict if is_searched else [*split.search, *split.verdict]
        expected = []
        if held_back:
            unseen: list[SampleResult] = []
            self._evaluator.hold_back(held_back)
            evaluation = self._evaluator.evaluate_held_back(
                evaluation.variant, watch=lambda _, result: unseen.append(essentials(result))
            )
            fitted = [result for number, result in trial.results.items() if number not in held_back]
            if not evaluation.total.run_failure:
                expected = forecast(self._evaluator.criteria, unseen, fitted)
        self._note_trade(kept, evaluation, evaluation.accurate and usage_of(expected) <= 1)
        plan = self._int8_layers(self._plan, kept)
        if obstacle is None and not plan:
            obstacle = Obstacle.NO_LAYER_LEFT
        return QuantizerOutcome(
            plan=plan,
            harms=kept,
            remedies=self._remedies,
            evaluation=evaluation,
            chosen=self._trades[frozenset(kept)],
            trades=sorted(self._trades.values(), key=lambda t: (-t.int8_share, len(t.in_float))),
            calibrated_on=len(split.calibration),
            held_back=len(held_back),
            forecast=expected,
            obstacle=obstacle,
        )
