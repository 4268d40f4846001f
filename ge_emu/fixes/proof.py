"""Holds a draft to the source: in fp32, in stock onnxruntime, and before onnx's checker."""

import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ge_emu.analysis.layers.study import elements_by_tensor
from ge_emu.analysis.reference import Reference
from ge_emu.analysis.under_test import ModelUnderTest
from ge_emu.analysis.verdict.checks import tightest
from ge_emu.analysis.verdict.criteria import Criteria
from ge_emu.analysis.verdict.metrics import relative_distance
from ge_emu.analysis.verdict.parts import judged_tensors
from ge_emu.base.errors import GeError
from ge_emu.compiler.model import TensorSpec
from ge_emu.dialect.source import is_huawei_op
from ge_emu.fixes.draft import Draft, Range
from ge_emu.fixes.ranges import range_of, widest
from ge_emu.graph import edits
from ge_emu.graph.dtypes import FLOATS, HALVES, is_among
from ge_emu.graph.tensor import dtype_of
from ge_emu.passes.graph.rollback import is_quantized
from ge_emu.quantization.layers import constant_of
from ge_emu.runtime.feeds import Feeds, random_feeds
from ge_emu.runtime.onnxruntime_backend import take_weights

# Shares of the default verdict's allowance: a relative error of 0.0001, and of 0.01 in fp16.
_ROUNDING, _NARROW_ROUNDING = 0.002, 0.2
_ROUNDING_TO_INT8 = 0.1  # a relative error
_GUESSES = (32, 8, 1, 224)  # for the open sizes of a drawn input


def _checkers_complaint(draft: Draft) -> str | None:
    if any(map(is_huawei_op, draft.graph.all_nodes())):
        return None
    model = draft.as_model()
    take_weights(model.graph)
    model.graph.inputs[:] = list(dict.fromkeys(model.graph.inputs))
    # It wants a shape for each, which onnxruntime and atc do not.
    model.graph.outputs[:] = [value for value in model.graph.outputs if value.shape is not None]
    try:
        onnx.checker.check_model(ir.serde.serialize_model(model), full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        return textwrap.shorten(str(error), 300)
    return None


class Proof:
    def __init__(self, source: Draft, threads: int | None) -> None:
        self._source, self._threads = source.copy(), threads
        self._load(source)
        self.source, self._judged = self._reference, judged_tensors(self._imported, set())
        self._is_quantized = is_quantized(self._imported)
        self._was_valid = _checkers_complaint(source) is None
        values = (
            value for node in self._imported for value in (*node.inputs, *node.outputs) if value
        )
        is_narrow = any(is_among(dtype_of(value), HALVES) for value in values)
        self._allowed = _NARROW_ROUNDING if is_narrow else _ROUNDING
        self._cases: list[tuple[Feeds, dict[str, Any]]] = []

    def _load(self, draft: Draft) -> None:
        source, self._imported = draft.study()
        self._reference = Reference(source, self._imported, (), (), self._threads)

    def expect(self, samples: Sequence[Feeds]) -> None:
        """They are what the source model takes."""
        self._cases = [(feeds, self.source.run(feeds)) for feeds in samples]
        self.source.rest()

    def fault(self, draft: Draft) -> str | None:
        """Why the draft is not the source. It is studied on the way."""
        try:
            self._load(draft)
            if is_quantized(self._imported) and not self._is_quantized:
                return self._fault_of_conversion()
            if self.source.refusal is None and self._reference.refusal:
                return self._reference.refusal
            for feeds, want in self._cases:
                check = tightest(
                    Criteria().on_tensors(self._judged, self._reference.run(feeds), want).checks()
                )
                if check and check.usage > self._allowed:
                    return f"in fp32, for {check.subject}, {check.figure} is {check.value:.3g}"
        except GeError as error:
            return str(error)
        finally:
            self._reference.rest()
        complaint = _checkers_complaint(draft) if self._was_valid else None
        return complaint and f"onnx.checker says: {complaint}"

    def _fault_of_conversion(self) -> str | None:
        """An int8 step goes the other way now and then, and deep layers make more of each.

        What follows is held to the converted model.
        """
        cases = [(feeds, self._reference.run(feeds)) for feeds, _ in self._cases]
        for (_, got), (_, want) in zip(cases, self._cases):
            for name in want:
                if not (error := relative_distance(got[name], want[name])) <= _ROUNDING_TO_INT8:
                    fault = f"in fp32, for {name!r}, the relative error is {error:.3g}"
                    return fault + self._instability(name, error)
        self.source, self._cases, self._is_quantized = self._reference, cases, True
        return None

    def _instability(self, output: str, error: float) -> str:
        """Says so if the source is as far from itself, with each scale one bit larger."""
        model = self._source.as_model()
        for node in [node for node in model.graph if node.op_type == "QuantizeLinear"]:
            if (scale := constant_of(node.inputs[1], model.opset_imports)) is not None:
                nudged = np.nextafter(scale, 2 * scale)
                node.replace_input_with(1, edits.add_constant(model.graph, nudged, "nudged"))
        other = Draft(model, self._source.chip, self._source.options)
        twin = Reference(*other.study(), (), (), self._threads)
        own = max(relative_distance(twin.run(x)[output], want[output]) for x, want in self._cases)
        return (
            f". The source is unstable: the last bit of its scales moves it by {own:.3g}. "
            "Start from the float model, with `ge-emu quantize`"
        ) * (own > error / 4)

    def ranges(self, draft: Draft, samples: Iterable[Feeds]) -> dict[str, Range]:
        """Of the draft that was last proved."""
        names = [
            v.name or ""
            for node in draft.graph
            for v in node.outputs
            if v.name and is_among(dtype_of(v), FLOATS)
        ]
        tracer, found = self._reference.tracer(set(names)), dict[str, Range]()
        for feeds in samples:
            trace = tracer.start(
                feeds.__getitem__, names, elements_by_tensor(self._imported, feeds)
            )
            for name in names:
                if isinstance(tensor := trace.take(name), np.ndarray):
                    found[name] = widest([found.get(name, Range()), range_of(tensor)])
        return found


def drawn_inputs(tested: ModelUnderTest) -> list[Feeds]:
    """One for each gear. Open sizes are guessed, until the source model runs."""
    if tested.compiled.gears:
        return [random_feeds(gear.example_inputs(), 0) for gear in tested.compiled.gears]

    def guessed(spec: TensorSpec, size: int) -> TensorSpec:
        sizes = enumerate(spec.shape or ())
        shape = tuple(n if isinstance(n, int) or not axis else size for axis, n in sizes)
        return replace(spec, shape=spec.shape and shape)

    reference = tested.reference()
    for size in _GUESSES:
        feeds = random_feeds([guessed(spec, size) for spec in tested.compiled.example_inputs()], 0)
        try:
            reference.run(feeds)
            return [feeds]
        except GeError as error:
            failure = error
    raise failure.at("no random input could be drawn, so give a real one")
