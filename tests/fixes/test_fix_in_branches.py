"""`rescale` inside If."""

import numpy as np
from helpers import assert_close, normal, parse, run, stock

import ge_emu

WEIGHTS = {"large": 3000 * normal(16, 16), "small": normal(16, 16, seed=1) / 9000}
X = 20 * normal(4, 16, seed=2)


def branches(condition, first, second, result="y"):
    """An If whose branches give their results one name."""
    then, other = (f"() => (float[4,16] {result}r) {{ {nodes} }}" for nodes in (first, second))
    return f"{result} = If({condition}) <then_branch = a {then}, else_branch = b {other}>"


def model_of(nodes):
    return parse(f"(float[4,16] x, bool c, bool d) => (float[4,16] y) {{ {nodes} }}", **WEIGHTS)


def feeds(c, d=True):
    return {"x": X, "c": np.array(c), "d": np.array(d)}


def mended_on(model, inputs):
    mended = ge_emu.fix(model, inputs, threads=1)
    assert mended.passed and not mended.dropped and not mended.keep_dtype
    for every in (feeds(c, d) for c in (True, False) for d in (True, False)):
        assert_close(stock(mended.model, every), stock(model, every))
    for given in inputs:
        assert_close(run(mended.model, given, soc="Ascend310P3"), stock(model, given), 0.01)
    return next(change for change in mended.changes if change.name == "rescale")


def test_both_branches_and_a_nested_one_share_weights_and_names():
    inner = branches("d", "p = MatMul(x, large) yrr = MatMul(p, small)", "yrr = Neg(x)", "yr")
    other = "p = MatMul(x, large) q = Relu(p) yr = MatMul(q, small)"
    model = model_of(branches("c", inner, other))
    change = mended_on(model, [feeds(True), feeds(False)])
    assert "No input takes" not in change.gain


def test_a_factor_enters_and_leaves_a_branch():
    choice = branches("c", "mr = Relu(p)", "mr = Neg(p)", "m")
    model = model_of(f"p = MatMul(x, large) {choice} y = MatMul(m, small)")
    mended_on(model, [feeds(True), feeds(False)])


def test_a_branch_that_no_input_takes_is_named_and_stays_right():
    idle = "t = Sin(x) u = Mul(p, t) yr = MatMul(u, small)"
    model = model_of("p = MatMul(x, large) " + branches("c", "yr = MatMul(p, small)", idle))
    change = mended_on(model, [feeds(True)])
    assert "No input takes the else_branch of 'y'" in change.gain


def test_the_branch_of_a_merged_decoders_later_tokens_is_rescaled():
    model = parse(
        """(int64[1,n] input_ids, float[1,p,16] past_key_values, bool[1] use_cache_branch)
        => (float[1,n,16] logits, float[1,t,16] present) {
        e = Gather(table, input_ids)
        present = Concat<axis=1>(past_key_values, e)
        logits = If(use_cache_branch) <
            then_branch = a () => (float[1,n,16] r) { w = MatMul(e, large) r = MatMul(w, small) },
            else_branch = b () => (float[1,n,16] s) { s = Neg(e) }> }""",
        table=20 * normal(16, 16, seed=3),
        **WEIGHTS,
    )
    prompt = {
        "input_ids": np.array([[1, 2]]),
        "past_key_values": np.zeros((1, 0, 16), np.float32),
        "use_cache_branch": np.array([False]),
    }
    mended = ge_emu.fix(model, prompt, task="generate", task_options={"tokens": 3}, threads=1)
    assert mended.passed and [change.name for change in mended.changes] == ["rescale"]
