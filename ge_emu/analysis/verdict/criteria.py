"""What decides the verdict: the task, the thresholds that the user names, or else the default."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path

from ge_emu.analysis.tasks import TaskSpec, resolve_task
from ge_emu.analysis.tasks.base import Outputs, Task, Totals
from ge_emu.analysis.tasks.labels import LabelSource
from ge_emu.analysis.verdict.checks import THRESHOLDS, Check, threshold_checks, usage_of
from ge_emu.analysis.verdict.closeness import Closeness, ShapeChange, closeness
from ge_emu.analysis.verdict.metrics import measure
from ge_emu.analysis.verdict.parts import Judged
from ge_emu.base.errors import GeError, unknown_name

Thresholds = Mapping[str, float | Mapping[str, float]]


@dataclass(frozen=True, kw_only=True)
class Criteria:
    """How the outputs are judged. With nothing given, the default verdict decides."""

    # By output, the limits of msit's metrics. Those under "" are for every output.
    limits: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    task: Task | None = None
    task_limits: Mapping[str, float] = field(default_factory=dict)  # in place of the task's own
    flags: Sequence[str] = ()  # that give a command the same criteria
    task_file: str | None = None  # the whole path of the file that defines a user's function

    @classmethod
    def of(
        cls,
        thresholds: Thresholds | None,
        task: TaskSpec = None,
        task_options: Mapping[str, object] | None = None,
        labels: LabelSource | None = None,
    ) -> "Criteria":
        """Check the arguments that `compare` and the other workflows share."""
        if not isinstance(thresholds, Mapping | None):
            raise GeError(f"thresholds is a dict, such as {{'cosine': 0.999}}, not {thresholds!r}")
        options = {"labels": labels, **(task_options or {})}
        resolved = resolve_task(task, options)
        task_file, flags = _task_flags(task, options)
        limits: dict[str, dict[str, float]] = {}
        task_limits = {}
        for key, entry in (thresholds or {}).items():
            output = key if isinstance(entry, Mapping) else ""
            by_metric = entry if isinstance(entry, Mapping) else {key: entry}
            for name, limit in by_metric.items():
                _check_threshold(name, limit, None if output else resolved)
                if resolved and name in resolved.thresholds:
                    task_limits[name] = float(limit)
                else:
                    limits.setdefault(output, {})[name] = float(limit)
                flags += ["--threshold", f"{output}:{name}={limit}".removeprefix(":")]
        return cls(
            limits=limits, task=resolved, task_limits=task_limits, flags=flags, task_file=task_file
        )

    @property
    def goes_by_worst_input(self) -> bool:
        """Whether one input alone can decide, and not only a mean over all."""
        thresholds = self.task.thresholds.values() if self.task else ()
        return not thresholds or not all(threshold.is_mean for threshold in thresholds)

    def check_names(self, outputs: Collection[str]) -> None:
        """Raise if a threshold names an output that the model lacks."""
        if unknown := sorted(self.limits.keys() - {"", *outputs}):
            raise unknown_name("output in thresholds", unknown[0], outputs)

    def limits_for(self, output: str) -> dict[str, float]:
        """The limits that the user has set for one output."""
        return {**self.limits.get("", {}), **self.limits.get(output, {})}

    def relevant(self, judged: Sequence[Judged]) -> list[Judged]:
        """The judged tensors, without the parts of outputs that have limits of the user's."""
        return [j for j in judged if not (j.is_part and self.limits_for(j.output))]

    def on_tensors(self, judged: Sequence[Judged], got: Outputs, want: Outputs) -> "TensorTotals":
        """Measure these tensors of one input, by the default verdict and by the user's limits."""
        totals = TensorTotals()
        for one in judged:
            pair = got[one.tensor], want[one.tensor]
            totals.closeness[one.tensor] = closeness(one, *pair)
            if limits := self.limits_for(one.output):
                totals.named[one.tensor] = threshold_checks(one.subject, measure(*pair), limits)
        return totals


def _check_threshold(name: str, limit: object, task: Task | None) -> None:
    """Raise unless it is a known metric, with a limit that a result can meet."""
    of_task = task.thresholds if task else {}
    if name not in (*THRESHOLDS, *of_task):
        raise unknown_name("threshold", name, [*THRESHOLDS, *of_task])
    is_least = of_task[name].is_least if name in of_task else name == "cosine"
    if not isinstance(limit, Real) or not (float(limit) <= 1 if is_least else float(limit) >= 0):
        raise GeError(
            f"no result can meet the threshold {name}={limit!r}",
            advice="An agreement is at most 1, and an error at least 0.",
        )
    if task and name in of_task and name not in task.metrics(Totals()):
        needs = "labels" if name == "accuracy_drop" else "the option values=ranking"
        raise GeError(f"the threshold {name} needs {needs}")


def _task_flags(task: TaskSpec, options: Mapping[str, object]) -> tuple[str | None, list[str]]:
    """The file that defines the task if it is a function, and the flags that name the task."""
    if task is None:
        return None, []
    if not isinstance(task, str):
        code = getattr(task, "__code__", None)
        if code is None or not Path(code.co_filename).is_file():
            return None, ["--task", "FILE.py:FUNCTION"]
        file = code.co_filename
        return str(Path(file).resolve()), ["--task", f"{file}:{code.co_name}"]
    flags = ["--task", task]
    for name, value in options.items():
        if value is None:
            continue
        if name != "labels":
            flags += ["--task-option", f"{name}={value}"]
        elif isinstance(value, str | os.PathLike):
            flags += ["--labels", os.fspath(value)]
        else:
            flags += ["--labels", "LABELS_FILE"]
    return None, flags


@dataclass
class TensorTotals:
    """The worst of each metric over some inputs, by tensor."""

    closeness: dict[str, Closeness] = field(default_factory=dict)
    named: dict[str, list[Check]] = field(default_factory=dict)  # by the user's limits

    def merge(self, other: "TensorTotals") -> None:
        for name, more in other.closeness.items():
            self.closeness.setdefault(name, Closeness(more.subject, more.output)).merge(more)
        for name, checks in other.named.items():
            pairs = zip(self.named.get(name, checks), checks)
            self.named[name] = [max(pair, key=lambda check: check.usage) for pair in pairs]

    def default_checks(self, tensor: str, whole: "TensorTotals | None" = None) -> list[Check]:
        """The default verdict on one tensor. `whole` has all the inputs, if these are only some."""
        measured = self.closeness[tensor]
        scales = (whole or self).closeness
        output = scales.get(measured.output, measured)
        return measured.checks(scales.get(tensor, measured), output.peak)

    def checks(
        self, read: Collection[str] = (), whole: "TensorTotals | None" = None
    ) -> list[Check]:
        """The user's checks, and the default ones of each output that is not `read`."""
        checks = []
        for tensor, measured in self.closeness.items():
            if tensor in self.named:
                checks += self.named[tensor]
            elif measured.output not in read:
                checks += self.default_checks(tensor, whole)
        return checks

    def usage(self) -> float:
        return usage_of(self.checks())

    def changed_shapes(self, excused: Collection[str] = ()) -> list[ShapeChange]:
        """The outputs, unless `excused`, that have another shape on the chip."""
        outputs = (m for n, m in self.closeness.items() if n == m.output and n not in excused)
        return [measured.shape_change for measured in outputs if measured.shape_change]
