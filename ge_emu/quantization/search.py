"""Calibrates, judges the result on the chip, and leaves in float what has to be."""

import bisect
import itertools
import math
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Unpack

import numpy as np

from ge_emu.analysis.compare import Survey
from ge_emu.analysis.examiner import as_the_source_takes
from ge_emu.analysis.result import Comparison
from ge_emu.analysis.spool import rereadable
from ge_emu.analysis.tasks import TaskSpec
from ge_emu.analysis.under_test import AnyFeeds, ModelUnderTest
from ge_emu.analysis.verdict.criteria import Criteria, Thresholds
from ge_emu.analysis.verdict.sums import using_threads
from ge_emu.ascend_files.quant_config import QuantConfig, read_quant_config
from ge_emu.base.errors import GeError
from ge_emu.base.files import Lines
from ge_emu.base.progress import Progress
from ge_emu.dialect.node import OpNode
from ge_emu.frontend.onnx_file import Source
from ge_emu.graph import graphs
from ge_emu.graph.dtypes import FLOAT16, FLOAT32, is_among
from ge_emu.graph.tensor import dtype_of, holds
from ge_emu.op_defs.pool import Average
from ge_emu.options import File, Options
from ge_emu.passes.dtypes.precision import TYPE_PREFIX
from ge_emu.passes.graph.rollback import why_rolled_back
from ge_emu.quantization.calibration import Batches, FloatModel, Held, Plan
from ge_emu.quantization.deploy import DeployWriter
from ge_emu.quantization.harm import harms, squared_error
from ge_emu.quantization.remedies import REMEDIES
from ge_emu.quantization.result import Quantization, Trade
from ge_emu.runtime.feeds import Feeds, Sample

_HARM_INPUTS = 3
_HELD_OUT = 4  # one input in so many
_HELPS = 0.98  # of the squared error before
_MOST_RETURNED = 8  # layers that are tried in int8 again, each at the cost of a run of all inputs


def quantize(
    model: Source,
    batches: AnyFeeds,
    *,
    config: File | None = None,
    fallback: bool = True,
    task: TaskSpec = None,
    task_options: Mapping[str, Any] | None = None,
    labels: Any = None,
    thresholds: Thresholds | None = None,
    threads: int | None = None,
    **options: Unpack[Options],
) -> Quantization:
    """Make a deploy model that passes on the chip. Without `fallback`, only calibrate and judge."""
    if batches is None:
        raise GeError("calibration needs real inputs: give some")
    criteria = Criteria.of(thresholds, task, task_options, labels)
    quantizer = Quantizer(model, options, quant_config(config), criteria, threads)
    return quantizer.run(quantizer.first.inputs(batches), fallback)


def quant_config(given: File | None) -> QuantConfig:
    if given is None:
        return QuantConfig()
    is_path = isinstance(given, str | os.PathLike)
    return read_quant_config(Lines.of_file(given) if is_path else Lines("config", given))  # type: ignore[arg-type]


class Quantizer:
    def __init__(
        self,
        source: Source,
        options: Options,
        config: QuantConfig,
        criteria: Criteria,
        threads: int | None,
    ) -> None:
        self._criteria, self._threads, self._progress = criteria, threads, Progress()
        self._progress("Compiling the float model")
        self.first = first = ModelUnderTest(source, options, threads)
        self._options = first.compiled.options
        context, imported = first.fused.context, graphs.all_nodes(first.open_import)
        self._imported = {node.name or "": node for node in imported}
        named = {*context.precision.keep, *context.precision.customized}
        named |= {
            name for name, node in self._imported.items() if TYPE_PREFIX + node.op_type in named
        }
        named |= context.precision.kept_by_type
        named |= {
            entry.rpartition(":")[0]
            for entry in first.compiled.atc_output_names
            if options.get("out_nodes")
        }
        self._float = FloatModel(source, config, threads, spared=named)
        data_files = self._float.model.meta.get(graphs.STATED_FILE, {}).get("data_files", ())
        self._sources = [*([source] if isinstance(source, str | os.PathLike) else []), *data_files]
        if not self._float.layers:
            raise GeError(
                "the model has no layer to quantise: no Conv, ConvTranspose, Gemm or MatMul with "
                "constant weights, and no AveragePool"
                + "".join(f". As for {name!r}, {why}" for name, why in self._float.unfit.items())[
                    :300
                ]
            )
        # These are calibrated with the rest, so that the others get AMCT's factors.
        self._left = dict.fromkeys(named & self._float.layers.keys(), "an option names it")
        self._left |= dict(self._unfit())
        self._trades: dict[frozenset[str], Trade] = {}

    def _unfit(self) -> Iterator[tuple[str, str]]:
        for name in self._float.layers:
            node = self._imported.get(name)
            if node is None or not graphs.is_ge(node):
                yield name, "no output needs it" if node is None else "it has no GE kernel here"
                continue
            layer = OpNode(node)
            if not is_among(dtype_of(node.outputs[0]), (FLOAT32, FLOAT16)):
                yield name, "it is neither float32 nor float16"
            elif reasons := why_rolled_back(layer, self.first.fused.context):
                yield name, reasons[0].message
            elif isinstance(op := layer.op, Average) and not holds(
                lambda: op.shares(*layer.inputs)
            ):
                yield name, "its padding is not counted, and its sizes are open"

    def _samples(self) -> Iterator[Sample]:
        return self.first.samples(self.inputs)

    def _batches(self, numbers: Collection[int]) -> Batches:
        def batches() -> Iterator[Feeds]:
            numbered = enumerate(itertools.islice(self._samples(), max(numbers) + 1))
            return (as_the_source_takes(self.first, s) for n, s in numbered if n in numbers)

        return batches

    def run(self, inputs: Iterable[Feeds], fallback: bool = True) -> Quantization:
        self.inputs = rereadable(self.first, inputs)
        self._count = sum(1 for _ in self._samples())
        self._used: Collection[int] = range(self._float.batch_count(self._count))
        self._costs = self._float.multiply_adds(next(iter(self._batches({0})())))
        self._remedies, obstacle = list[str](), None
        with using_threads(self._threads):
            self._plan = self._float.calibrate(self._float.plan(), self._batches(self._used))
            survey, kept = self._survey(()), dict[str, float]()
            if fallback and not survey.comparison().accurate:
                survey.examiner.rest()
                obstacle = self._obstacle()
            if fallback and not (obstacle or survey.comparison().accurate):
                if self._remedy():
                    self._trades = {key: t for key, t in self._trades.items() if not t.int8_share}
                    survey = self._survey(())
                if not survey.comparison().accurate:
                    survey.examiner.rest()
                    survey, kept = self._fall_back(survey)
            comparison = survey.comparison() if survey.comparison().accurate else survey.studied()
        self._last = survey
        return self._result(comparison, kept, obstacle)

    def studied(self) -> tuple[ModelUnderTest, Comparison]:
        """After `run`: the deploy model, with its layers."""
        return self._last.tested, self._last.studied()

    def float_results(self) -> tuple[Comparison, float | None]:
        """After `run`: how the float model does on the chip, and its estimated time."""
        comparison = Survey(self.first, self.inputs, self._criteria).comparison()
        return comparison, self.first.microseconds(next(self._samples()))

    def _int8(self, plan: Plan, kept: Collection[str]) -> Plan:
        return {name: q for name, q in plan.items() if name not in {*self._left, *kept}}

    def _tested(self, plan: Plan) -> ModelUnderTest:
        self._progress("Compiling a deploy model")
        deploy = DeployWriter(self._float.as_model()).write_all(plan.values())
        tested = ModelUnderTest(Held(deploy), self._options, self._threads)  # type: ignore[arg-type]
        tested.original = self.first
        return tested

    def _survey(self, kept: Collection[str]) -> Survey:
        plan = self._int8(self._plan, kept)
        survey = Survey(tested := self._tested(plan), self.inputs, self._criteria)
        comparison = survey.comparison()
        self._trades[frozenset(kept)] = Trade(
            tuple(kept),
            sum(self._costs.get(name, 0) for name in plan) / (sum(self._costs.values()) or 1),
            tested.microseconds(next(self._samples())),
            comparison.accurate,
            max((row.error for row in comparison.outputs), default=math.inf),
            comparison.task,
        )
        return survey

    def _obstacle(self) -> str | None:
        if self._survey(list(self._int8(self._plan, ()))).comparison().accurate:
            return None
        return "The float model fails on this chip too, so run `ge-emu fix` on it first."

    def _error(self, plan: Plan, numbers: Collection[int]) -> float:
        tested, errors = self._tested(self._int8(plan, ())), []
        runs: dict[ModelUnderTest, Any] = {}
        for sample in (s for number, s in enumerate(self._samples()) if number in numbers):
            if (gear := tested.gear_for(sample)) not in runs:
                runs[gear] = gear.chip(), gear.reference(sample.preprocessed)
            chip, reference = runs[gear]
            errors.append(
                squared_error(chip(sample), reference.run({**sample, **sample.preprocessed}))
            )
        return float(np.mean(errors))

    def _remedy(self) -> bool:
        """Each is kept only if it helps on inputs that calibration has not seen."""
        if self._count < 2:
            return False
        plan, used = self._plan, self._used
        if len(used) == self._count:
            used = {n for n in used if (self._count - 1 - n) % _HELD_OUT}
            plan = self._float.calibrate(self._float.plan(), self._batches(used))
        unseen = set(range(self._count)) - set(used)
        error = self._error(plan, unseen)
        for name, remedy in REMEDIES.items():
            other = remedy(self._float, plan, self._batches(used))
            if (new := self._error(other, unseen)) < _HELPS * error:
                plan, error = other, new
                self._remedies.append(name)
        if used is self._used:
            self._plan = plan
        for name in self._remedies if used is not self._used else ():  # again, with every input
            self._plan = REMEDIES[name](self._float, self._plan, self._batches(self._used))
        return bool(self._remedies)

    def _fall_back(self, failed: Survey) -> tuple[Survey, dict[str, float]]:
        worst = as_the_source_takes(self.first, failed.worst_sample)
        spread = set(np.linspace(0, self._count - 1, _HARM_INPUTS - 1, dtype=int).tolist())
        samples = [worst, *self._batches(spread - {failed.worst_place[0]} or {0})()]
        tensors = {one.tensor for one in self._criteria.relevant(self.first.judged)}
        ranked = harms(self._float, self._int8(self._plan, ()), samples, tensors)
        names, best = list(ranked), dict[frozenset[str], Survey]()

        def passes(kept: list[str]) -> bool:
            if (key := frozenset(kept)) not in self._trades:
                survey = self._survey(kept)
                survey.examiner.rest()
                if self._trades[key].accurate:
                    best.clear()
                    best[key] = survey
            return self._trades[key].accurate

        low, high = 0, 1
        while high < len(names) and not passes(names[:high]):
            low, high = high, 2 * high
        counts = range(min(high, len(names)))
        kept = names[: bisect.bisect(counts, False, low + 1, key=lambda n: passes(names[:n]))]
        for name in sorted(kept[:-1], key=lambda n: -self._costs.get(n, 0))[:_MOST_RETURNED]:
            if passes(fewer := [other for other in kept if other != name]):
                kept = fewer
        return best.get(frozenset(kept)) or self._survey(kept), {
            name: ranked[name] for name in kept
        }

    def _result(
        self, comparison: Comparison, kept: Mapping[str, float], obstacle: str | None
    ) -> Quantization:
        reasons = self._left | self._float.skipped
        reasons |= {
            name: f"alone in INT8, it gives the outputs a relative error of {harm:.2g}"
            for name, harm in kept.items()
        }
        plan = self._int8(self._plan, kept)
        return Quantization(
            comparison,
            {name: reasons[name] for name in self._float.layers if name in reasons}
            | self._float.unfit,
            self._remedies,
            self._trades[frozenset(kept)],
            sorted(
                self._trades.values(), key=lambda trade: (-trade.int8_share, len(trade.in_float))
            ),
            len(self._used),
            obstacle or (None if plan else "No layer is left in INT8."),
            self._float,
            plan,
            self._sources,
        )
