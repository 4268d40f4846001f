"""`quantize` inside If."""

import numpy as np
import onnx_ir as ir
import pytest
from helpers import assert_close, normal, parse, stock

import ge_emu

MODEL = parse(
    """(float[16,32] x, bool c, bool d) => (float[16,32] y) {
    s = Relu(x)
    y = If(c) <
        then_branch = a () => (float[16,32] one) { one = MatMul(s, w) },
        else_branch = b () => (float[16,32] r) { t = Neg(s) r = If(d) <
            then_branch = e () => (float[16,32] two) { two = MatMul(s, w) },
            else_branch = f () => (float[16,32] three) { three = MatMul(t, v) }> }> }""",
    w=normal(32, 32),
    v=normal(32, 32, seed=1),
)


def batches(*choices):
    """The first branch's inputs are a hundred times as large as the others'."""
    return [
        {"x": normal(16, 32, seed=i) * (100 if c else 1), "c": np.array(c), "d": np.array(d)}
        for i, (c, d) in enumerate(choices)
    ]


def int8_layers(result):
    nodes = ir.from_proto(result.model).graph.all_nodes()
    return {node.inputs[0].producer().name for node in nodes if node.op_type == "AscendDequant"}


def test_each_branch_is_calibrated_on_the_inputs_that_take_it():
    inputs = batches(*[(True, True), (False, True), (False, False)] * 4)
    result = ge_emu.quantize(MODEL, inputs, threads=1)
    assert result.passed and int8_layers(result) == {"one", "two", "three"}
    for feeds in inputs[:3]:
        assert_close(stock(result.fake_quant_model, feeds), stock(MODEL, feeds), 0.03)


@pytest.mark.parametrize(("place", "purpose"), [(0, "judges"), (3, "calibrates")])
def test_a_branch_stays_in_float_unless_it_is_calibrated_and_judged(place, purpose):
    choices = [(True, True)] * 8  # every fourth judges
    choices[place] = (False, True)
    result = ge_emu.quantize(MODEL, batches(*choices), fallback=False, threads=1)
    assert int8_layers(result) == {"one"}
    assert result.reasons["two"] == f"no input that {purpose} takes the then_branch of 'r'"


def test_the_search_and_the_study_reach_into_branches():
    inputs = batches(*[(True, True), (False, True), (False, False)] * 4)
    strict = {"thresholds": {"relative_distance": 0.002}, "threads": 1}
    assert set(ge_emu.quantize(MODEL, inputs, **strict).skipped) == {"one", "two", "three"}
    failed = ge_emu.quantize(MODEL, inputs, fallback=False, **strict)
    (layer,) = failed.comparison.int8.layers  # the worst input takes one branch
    assert not failed.passed and 0.002 < layer.error < 0.03
