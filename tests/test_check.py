import json

import numpy as np
import onnx
import pytest
from helpers import conv_net, normal, parse, transformer_block

import ge_emu


def check(text, opset=17, shape="1,4,8,8", soc=None, mode=None, **weights):
    model = parse(f"(float[{shape}] x) => (float[] y) {{ {text} }}", opset, **weights)
    return ge_emu.check(model, soc=soc, precision_mode=mode)


def test_a_plain_model_has_nothing_to_answer_for():
    assert ge_emu.check(conv_net()[0], input_shape="x0:1,3,24,24") == []
    findings = ge_emu.check(transformer_block()[0])
    assert {finding.severity for finding in findings} == {"info"}


@pytest.mark.parametrize(("value", "text"), [(1e9, "1e+09"), (-np.inf, "-inf"), (1e-12, "1e-12")])
def test_a_constant_that_fp16_cannot_hold_is_named(value, text):
    (finding,) = check("m = Mul(x, mask_value) s = Sub(x, m) y = Softmax(s)", mask_value=value)
    assert (finding.node, finding.severity) == ("m", "warning")
    assert f"'mask_value' holds {text}" in finding.message
    assert check("y = Mul(x, c)", mode="must_keep_origin_dtype", c=value) == []


def test_a_constant_node_is_named_both_ways():
    model = parse(
        "(float[2] x) => (float[2] y) { big = Constant<value_float=1e9>() y = Mul(x, big) }"
    )
    model.graph.node[0].name = "/mask/Constant"
    assert "'big' (node '/mask/Constant')" in ge_emu.check(model)[0].message


def test_a_layer_norms_epsilon_matters_only_where_the_kernel_stays_narrow():
    text = "y = LayerNormalization<epsilon=1e-12>(x, g)"
    assert [f.severity for soc in ("310P3", "310") for f in check(text, soc=soc, g=normal(8))] == [
        "info",
        "warning",
    ]


def test_every_blocker_at_once():
    findings = check(
        "a = custom.Foo(x) b = Exp(a) c = Conv<strides=[64,1]>(x, w) g = Gelu(c) y = Add(g, b)",
        20,
        mode="must_keep_origin_dtype",
        soc="Ascend310",
        w=normal(4, 4, 1, 1),
    )
    assert not findings.passed
    assert [(f.node, f.severity, f.kind) for f in findings] == [
        (None, "error", "opset"),
        ("a", "error", "no-parser"),
        ("g", "error", "no-parser"),
        ("c", "error", "no-kernel"),
        ("b", "warning", "ai-cpu"),
        ("c", "warning", "hazard"),
    ]
    assert all(finding.source for finding in findings)


@pytest.mark.parametrize(("opset", "passes"), [(10, False), (11, True), (18, True), (19, False)])
def test_the_opsets_that_atc_promises(opset, passes):
    assert check("y = Relu(x)", opset).passed == passes


@pytest.mark.parametrize(
    ("text", "soc", "words"),
    [
        ('y = Resize<mode="linear">(x, , scales)', "310B4", "drift"),
        ("y = Pad(x, pads)", "310B1", "along the channels"),
        (
            "b = Reshape(x, boxes) s = Reshape(x, boxes) t = Transpose<perm=[0,2,1]>(s) n = NonMaxSuppression(b, t) y = Cast<to=1>(n)",
            "310P3",
            "fewer than 5",
        ),
        ("q = QuantizeLinear(x, step) y = Cast<to=1>(q)", "310P3", "ATC 7.0.1"),
        ("y = MaxPool<kernel_shape=[2,2], dilations=[2,2]>(x)", "910B3", "drops the dilations"),
        ('y = AveragePool<kernel_shape=[2,2], auto_pad="SAME_LOWER">(x)', "910A", "SAME_LOWER"),
        ("f = Flatten(x) y = Gemm<alpha=2.0, transB=1>(f, f)", "310", "ignores alpha"),
        ('y = Resize<nearest_mode="ceil">(x, , scales)', "310P3", "nearest_mode"),
    ],
)
def test_reported_hazards_come_with_their_source(text, soc, words):
    weights = {
        "scales": [1.0, 1, 2, 2],
        "pads": [0, 0, 0, 0, 0, 4, 0, 0],
        "boxes": [1, 64, 4],
        "step": 0.1,
    }
    (finding,) = (f for f in check(text, soc=soc, **weights) if f.kind == "hazard")
    assert words in finding.message and finding.source and finding.node
    if "310B" in soc:
        assert check(text, **weights) == []


@pytest.mark.parametrize(
    ("soc", "shape", "filter_width", "expected"),
    [
        ("310B4", "1,1,4,8400", 1, []),  # the head of YOLOv8
        ("310P3", "1,1,1,100000", 255, []),
        ("310P3", "1,1,1,600", 256, ["warning"]),
        ("310B4", "1,1,1,600", 511, []),
        ("910B3", "1,1,1,600", 512, ["warning"]),
        ("310P3", "1,1,1,W", 256, ["error"]),
    ],
)
def test_no_size_of_a_fixed_convolution_is_refused(soc, shape, filter_width, expected):
    findings = check("y = Conv(x, w)", shape=shape, soc=soc, w=normal(1, 1, 1, filter_width))
    assert [f.severity for f in findings if f.severity != "info"] == expected


def test_an_invalid_node_is_a_finding_too():
    assert [(f.node, f.kind) for f in check("y = Add(x, w)", w=normal(3))] == [("y", "invalid")]


def test_the_command_writes_atcs_check_result(cli, tmp_path):
    model = parse("(float[2] x) => (float[2] y) { a = Relu(x) b = Relu(a) y = custom.Foo(b) }")
    model.graph.node[1].name = "a"
    onnx.save(model, "net.onnx")
    code, out, _ = cli("check", "net.onnx", "--check-report", "check_result.json")
    assert code == 1 and "no known parser for custom::Foo" in out
    report = json.loads((tmp_path / "check_result.json").read_text())
    first, second, third = report.pop("op")
    assert report == {"name": "test", "result": "failed", "total": 3, "pass": 1, "fail": 2}
    assert first == {"name": "a", "type": "ai.onnx::17::Relu", "result": "success"}
    assert [op["cause"][0]["code"] for op in (second, third)] == [9, 1]
