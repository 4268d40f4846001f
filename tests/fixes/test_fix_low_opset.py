"""The fix `low-opset`."""

import numpy as np
import pytest
from helpers import assert_close, normal, parse, stock

import ge_emu

X = normal(2, 3, 8)


def model_of(nodes, opset):
    return parse(f"(float[2,3,8] x) => (float[] y) {{ {nodes} }}", opset, gain=normal(8))


def test_it_gives_what_onnxruntime_makes_of_a_layer_norm_at_opset_11():
    model = model_of(
        """n = LayerNormalization(x, gain)
        a, b = Split<axis=2, split=[3, 5]>(n)
        s = Softmax<axis=1>(b)
        t = ReduceSum<axes=[2]>(s)
        y = Squeeze<axes=[2]>(t)""",
        11,
    )
    assert "low-opset" in {finding.fix for finding in ge_emu.check(model)}
    mended = ge_emu.fix(model, {"x": X}, threads=1)
    assert mended.passed and mended.changes[0].nodes == ["n"]
    assert mended.model.opset_import[0].version == 17
    assert_close(stock(mended.model, {"x": X}), stock(model, {"x": X}))


def test_an_op_past_atcs_opsets_is_then_spelt_out():
    mended = ge_emu.fix(model_of("g = Gelu(x) y = ReduceMax<axes=[1]>(g)", 13), {"x": X}, threads=1)
    assert [change.name for change in mended.changes] == ["low-opset", "new-ops", "opset"]
    gelu = stock(model_of("y = Gelu(x)", 20), {"x": X})["y"]
    assert mended.passed
    assert_close(stock(mended.model, {"x": X}), {"y": np.max(gelu, 1, keepdims=True)})


def test_it_does_not_guess_between_two_meanings():
    model = model_of("h = HardSwish(x) y = Softmax<axis=1>(h)", 11)
    with pytest.raises(ge_emu.GeError, match=r"node 'y' \(Softmax\).*would mean something else"):
        ge_emu.fix(model, {"x": X})
