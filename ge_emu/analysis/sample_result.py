"""What was measured on some inputs, and the checks that follow from it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from ge_emu.analysis.layers.rows import Layers, Row
from ge_emu.analysis.preprocessing import AippCheck
from ge_emu.analysis.tasks.base import LENGTH_CHANGE, Task, Totals
from ge_emu.analysis.tasks.scores import Score, Scores
from ge_emu.analysis.verdict.checks import TASK, Check, usage_of
from ge_emu.analysis.verdict.closeness import ShapeChange
from ge_emu.analysis.verdict.criteria import Criteria, TensorTotals


@dataclass
class SampleResult:
    """The measurements of one input, or of many once they are merged in their order.

    Every output gets checks: the task's if the task reads it, the user's thresholds if they name
    it, and else the default ones.

    A task may be able to read the outputs in several ways. Each such reading is known by the task
    option that chooses it, which is the `option` of these methods. With no task, that is None.
    """

    reference: str = ""  # what the chip was compared with
    run_failure: str | None = None  # the error that stopped the chip's run
    tensors: TensorTotals = field(default_factory=TensorTotals)
    task: Scores = field(default_factory=Scores)
    outputs: dict[str, Row] = field(default_factory=dict)  # each from its worst input
    aipp: AippCheck | None = None
    layers: Layers = field(default_factory=Layers)
    # By output that fails: what has only changed its order in it, or None if more is wrong.
    reordered: dict[str, str | None] = field(default_factory=dict)

    def merge(self, other: "SampleResult") -> None:
        self.reference = other.reference
        self.run_failure = self.run_failure or other.run_failure
        self.tensors.merge(other.tensors)
        self.task.merge(other.task)
        self.layers.merge(other.layers)
        for name, row in other.outputs.items():
            if name not in self.outputs or row.error > self.outputs[name].error:
                self.outputs[name] = row
        if other.aipp:
            self.aipp = other.aipp.merged(self.aipp) if self.aipp else other.aipp
        for name, kind in other.reordered.items():
            is_reordered_so_far = self.reordered.get(name, kind) is not None
            self.reordered[name] = kind if is_reordered_so_far else None

    def checks_as_read(
        self, criteria: Criteria, option: str | None, whole: "SampleResult | None" = None
    ) -> list[Check]:
        """The checks under one reading of the task.

        If this is one input of many, `whole` has them all, and gives the outputs' scales.
        """
        whole = whole or self
        score = self.score(option)
        if criteria.task is None or score is None:
            return self.tensors.checks((), whole.tensors)
        overall = whole.task.by_option.get(score.reading.option, score)
        checks = _task_checks(criteria, criteria.task, score.totals)
        for subject, part in score.unread.items():
            if not (criteria.limits_for(part.output) or part.output in overall.totals.scored):
                peak = whole.tensors.closeness[part.output].peak
                checks += part.checks(overall.unread.get(subject, part), peak)
        return checks + self.tensors.checks(overall.totals.read, whole.tensors)

    def options(self) -> Sequence[str | None]:
        """The options of the readings that are in question."""
        return self.task.in_question() or [None]

    def verdicts(self, criteria: Criteria) -> dict[str, bool]:
        """Whether the outputs are good, by the option of each reading that is in question."""
        return {
            option: usage_of(self.checks_as_read(criteria, option)) <= 1
            for option in self.task.in_question()
        }

    def deciding_option(self, criteria: Criteria) -> str | None:
        """The option of the first reading under which the outputs fail, or else of the first."""
        options = self.options()
        if len(options) == 1:
            return options[0]
        verdicts = self.verdicts(criteria)
        return min(verdicts, key=verdicts.__getitem__)

    def score(self, option: str | None) -> Score | None:
        """The task's totals under one reading, or None if there are none."""
        return None if option is None else self.task.by_option.get(option)

    def checks(self, criteria: Criteria) -> list[Check]:
        """The checks under the reading that decides."""
        return self.checks_as_read(criteria, self.deciding_option(criteria))

    def changed_shapes(self, criteria: Criteria, option: str | None) -> list[ShapeChange]:
        """The outputs whose shape on the chip differs by more than the task allows."""
        score = self.score(option)
        checks = self.checks_as_read(criteria, option)
        is_allowed = any(check.figure == LENGTH_CHANGE and check.passed for check in checks)
        return self.tensors.changed_shapes(score.totals.read if score and is_allowed else ())

    def rank(
        self, criteria: Criteria, option: str | None, whole: "SampleResult | None" = None
    ) -> tuple[float, float]:
        """A key that is higher for a worse input: its usage of the tolerance, then its tensors'."""
        if self.run_failure:
            return math.inf, math.inf
        tensors = self.tensors.checks((), (whole or self).tensors)
        return usage_of(self.checks_as_read(criteria, option, whole)), usage_of(tensors)


def _task_checks(criteria: Criteria, task: Task, totals: Totals) -> list[Check]:
    metrics = task.metrics(totals)
    checks = []
    for name, threshold in task.thresholds_for(metrics).items():
        value = metrics.get(name)
        if value is not None:
            limit = criteria.task_limits.get(name, threshold.limit)
            checks.append(
                Check(TASK, name, float(value), limit, threshold.is_least, threshold.is_mean)
            )
    return checks
