"""Searches for a small set of nodes that, kept in fp32, make the outputs pass."""

import math
import time
from collections.abc import Collection
from dataclasses import dataclass

from ge_emu.analysis.causes import IN_ANY_PRECISION
from ge_emu.analysis.evaluation import Evaluation
from ge_emu.analysis.evaluator import Evaluator
from ge_emu.analysis.tuning.chunks import Chunks
from ge_emu.analysis.tuning.search import MARGIN, Search
from ge_emu.analysis.variant import Variant
from ge_emu.analysis.verdict.checks import usage_of
from ge_emu.analysis.verdict.sums import using_threads
from ge_emu.base.errors import GeError, counted
from ge_emu.base.progress import ProgressLog
from ge_emu.passes.dtypes.precision import TYPE_PREFIX
from ge_emu.runtime.feeds import Sample
from ge_emu.runtime.onnxruntime_backend import Outputs

Position = tuple[int, int]  # an input's number, and the task's step on it
_MOST_TRIALS = 250
_MOST_ROUNDS = 6
_PRUNING_WORK = 8000  # about ten seconds


@dataclass(frozen=True, kw_only=True)
class SearchOutcome:
    """How a search ended."""

    names: list[str]  # the best set that it found
    keep_dtype: list[str]  # those that were given, and that set if it is of use
    evaluation: Evaluation  # with that set kept
    trials: int
    held_out: int  # the inputs that checked the set, and that the search did not use
    stopped: str | None  # "time" or "interrupt", if it did not end by itself


class _OutOfTime(Exception):
    pass


class Tuner:
    """Searches on the worst input, checks on all, and searches again with any that still fails.

    `first` is the model as it is. The search ends by the `deadline`, on time.monotonic's clock.
    """

    def __init__(self, first: Evaluation, evaluator: Evaluator, deadline: float = math.inf) -> None:
        self._first = first
        self._variant = first.variant
        self._evaluator = evaluator
        self._deadline = deadline
        self._progress = ProgressLog()
        self._used: dict[Position, tuple[Sample, Outputs]] = {}  # with the reference's results
        self._chunks: dict[Variant, Chunks] = {}  # by gear
        self._usages: dict[frozenset[str], float] = {}  # of each set, on the inputs in use
        self._trials = 1
        task = evaluator.criteria.task
        self._steers_by_task = bool(task and task.overrules_tensors)
        self._pruning_since: float | None = None  # the work that had been done when it began
        self._stopped: str | None = None

    def run(self) -> SearchOutcome:
        evaluator = self._evaluator
        before = evaluator.study(self._first).comparison()
        if before.accurate or isinstance(before.cause, IN_ANY_PRECISION):
            return self._outcome([], self._first)
        margin = MARGIN
        last = self._first
        for rounds_left in reversed(range(_MOST_ROUNDS)):
            if last.worst_position in self._used:  # it passed the search's test, yet not the task's
                margin /= 4
            else:
                self._use(last)
            search = Search(self._variant, before, self._usage, self._may_prune)
            with using_threads(evaluator.threads):
                found = self._search(search, margin) if rounds_left else None
            names = search.everything if found is None else found
            self._chunks.clear()
            self._progress(f"Checking {counted(len(names), 'kept node')} on every input")
            last = evaluator.evaluate(self._variant.keeping(names)) if names else self._first
            if last.accurate or found is None or self._stopped:
                break
        evaluator.study(last, with_rows=not (last.accurate or self._stopped))
        return self._outcome(names, last)

    def _use(self, evaluation: Evaluation) -> None:
        """Have the search try each set on this evaluation's worst input too."""
        sample = evaluation.worst_sample
        want = self._evaluator.reference_outputs(self._variant, sample)
        self._used[evaluation.worst_position] = sample, want
        self._usages.clear()

    def _search(self, search: Search, margin: float) -> list[str] | None:
        """The set that one round finds, or None if none passes. If it is stopped, its best."""
        self._pruning_since = None
        try:
            found = search.run(margin)
            # A task's metrics are too coarse to steer by, unless the tensors' never get good.
            if found is None and self._evaluator.criteria.task and not self._steers_by_task:
                self._steers_by_task = True
                self._usages.clear()
                found = search.run(margin)
        except (_OutOfTime, KeyboardInterrupt) as stop:
            self._stopped = "time" if isinstance(stop, _OutOfTime) else "interrupt"
            usages = self._usages
            return list(min(usages, key=lambda s: (max(usages[s], margin), len(s)), default=()))
        return found

    def _may_prune(self) -> bool:
        work = sum(chunks.work for chunks in self._chunks.values())
        if self._pruning_since is None:
            self._pruning_since = work
        return work - self._pruning_since < _PRUNING_WORK and len(self._usages) < _MOST_TRIALS

    def _usage(self, names: Collection[str]) -> float:
        """The share of the tolerance that the inputs in use take, with these nodes kept."""
        key = frozenset(names)
        if key not in self._usages:
            if time.monotonic() > self._deadline:
                raise _OutOfTime
            self._trials += 1
            self._progress(f"Trial {self._trials}, with {counted(len(key), 'node')} kept")
            self._usages[key] = max(self._usage_on(position, key) for position in self._used)
        return self._usages[key]

    def _usage_on(self, position: Position, names: frozenset[str]) -> float:
        sample, want = self._used[position]
        criteria = self._evaluator.criteria
        gear = self._variant.gear_for(sample)
        if gear not in self._chunks:
            self._chunks[gear] = Chunks(gear, self._evaluator.threads)
        try:
            got = self._chunks[gear].run(position, sample, names)
        except GeError:  # the reference runs, so it is rounding that broke an index or a shape
            return math.inf
        # A task that feeds outputs back would run the model as it is, and not as it is tried.
        if self._steers_by_task and criteria.task and not criteria.task.feeds_outputs_back:
            result = self._evaluator.judge(self._variant, sample, want, got)
            return usage_of(result.checks(criteria))
        return criteria.on_tensors(criteria.relevant(gear.judged), got, want).usage()

    def _outcome(self, names: list[str], last: Evaluation) -> SearchOutcome:
        given = self._variant.keep_dtype
        kept = {*given, *names} if last.accurate or self._stopped else given
        op_types = sorted(name for name in given if name.startswith(TYPE_PREFIX))
        nodes = [name for name in self._variant.fused.source_types if name in kept]
        used = {number for number, _ in self._used}
        return SearchOutcome(
            names=names,
            keep_dtype=op_types + nodes,
            evaluation=last,
            trials=self._trials,
            held_out=last.count - len(used) if names else 0,
            stopped=self._stopped,
        )
