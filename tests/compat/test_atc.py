import json
import platform
import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from google.protobuf import text_format
from helpers import assert_same_bits, half, normal, parse, run

import ge_emu
from ge_emu.compat.atc import flags

NET = """(float[N,3,4,4] x, float[1] k) => (float[?,?,?,?] y, float[?,?,1,1] z) {
    [conv] c = Conv<kernel_shape=[1,1]>(x, w) [bn] b = BatchNormalization(c, s, s, s, s) [relu] r = Relu(b)
    y = Mul(r, k) z = GlobalAveragePool(y) }"""
MODEL = parse(NET, w=normal(8, 3, 1, 1), s=np.full(8, 0.7, np.float32))
FEEDS = {"x": normal(1, 3, 4, 4), "k": normal(1)}
BASE = "--model net.onnx --framework=5 --output=out/net --soc_version=Ascend310P3 "
FIXED = BASE + "--input_shape=x:1,3,4,4 "


@pytest.fixture
def atc(cli):
    onnx.save(MODEL, "net.onnx")
    return lambda line: cli("atc", *shlex.split(line))


def built():
    return ge_emu.load("out/net.om")


def fusions(section):
    (graph,) = json.loads(Path("fusion_result.json").read_text()).values()
    return graph.get(section, {})


def test_it_builds_what_compile_builds(atc):
    code, out, err = atc(FIXED + "--precision_mode allow_fp32_to_fp16 --display_model=1")
    lines = out.splitlines()
    assert (code, lines[0], lines[-1]) == (
        0,
        "ATC start working now, please wait for a moment.",
        "ATC run success, welcome to the next use.",
    )
    assert "not Huawei's product" in err and "output: y:0:y float32" in out
    assert "weight_size[" in out
    want = run(MODEL, FEEDS, precision_mode="allow_fp32_to_fp16")
    assert_same_bits(ge_emu.Session(built()).run(FEEDS), want)
    counts = {"effect_times": "1", "match_times": "1"}
    assert fusions("graph_fusion")["ConvBatchnormFusionPass"] == counts
    assert fusions("ub_fusion")["AutomaticUbFusion"] == counts | {"repository_hit_times": "0"}


def test_no_flag_is_dropped_in_silence(atc):
    for name in flags.NO_EFFECT:
        assert len(list(flags.remarks({name: "1"}))) == 1
    code, _, err = atc(FIXED + "--log=error --is_input_adjust_hw_layout=true --json=x --sparsity=0")
    assert code == 0
    assert [line.split()[:2] for line in err.splitlines()[1:-1]] == [
        ["note:", "--log=error"],
        ["warning:", "--is_input_adjust_hw_layout"],
        ["note:", "--sparsity=0"],
        ["note:", "--json"],
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (BASE, "E10001: .*--input_shape"),
        (FIXED + "--model= net.onnx", "E10004: .*remove the space"),
        (FIXED + "--model=other.onnx", "E10410"),
        (FIXED.replace("--framework=5", ""), "E10007: --framework"),
        (FIXED + "--soc_version=", "E10054: --soc_version"),
        (FIXED + "--soc_version= --mode=3", "E10054: --soc_version"),
        (FIXED + "--output=", "E10054: --output"),
        (FIXED + "--output=out/", "E10022"),
        ("--mode=6", "E10004: --om"),
        (FIXED + "--framework=3", "reads ONNX, which is --framework=5, and AIR"),
        (FIXED + "--log=all", "E10010"),
        (FIXED + "--is_weight_clip=yes", "E10006"),
        (FIXED + "--out=y", "could be"),
        (FIXED + "--keep_dtypes=a", "did you mean 'keep_dtype'"),
        (FIXED + "--precision_mode=force_fp16 --precision_mode_v2=fp16", "E10056"),
        (FIXED + "--out_nodes=conv9:0", "E10016"),
        (FIXED + "--out_nodes=conv:1", "no output 1"),
        (FIXED + "--out_nodes=r", "E19999: .*write relu:0"),
        (FIXED + "--out_nodes=conv:0;y", "cannot mix"),
        (FIXED + "--output_type=conv:0:FP16", "not in out_nodes"),
        (FIXED + "--input_fp16_nodes=conv", "E10017"),
    ],
)
def test_bad_input(atc, line, message):
    code, out, _ = atc(line)
    *_, status, error = out.splitlines()
    assert (code, status[:14], Path("out").exists()) == (255, "ATC run failed", False)
    assert re.search(message, error)


def test_a_slow_op_is_warned_of_after_the_success(atc):
    onnx.save(parse("(float[2] x) => (float[2] y) { [exp] y = Exp(x) }"), "net.onnx")
    code, out, _ = atc(BASE.replace("310P3", "310") + "--precision_mode_v2=origin")
    *_, status, warning = out.splitlines()
    assert (code, status[:15], warning[:17]) == (0, "ATC run success", "W11001: Op [exp] ")


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("--input_shape=x:1~4,3,4,4", f"net_linux_{platform.machine()}.om"),
        ("--input_shape=x:-1,3,4,4 --host_env_cpu=aarch64", "net_linux_aarch64.om"),
        ("--input_shape=x:-1,3,4,4 --dynamic_batch_size=1,2", "net.om"),
    ],
)
def test_a_model_of_open_shapes_is_named_after_its_host(atc, line, name):
    assert (atc(BASE + line)[0], [path.name for path in Path("out").iterdir()]) == (0, [name])


def test_out_nodes_can_name_an_input_and_gears_keep_the_names(atc):
    line = "--input_shape=x:-1,3,4,4 --dynamic_batch_size=1,2 --out_nodes=x:0;relu:0"
    assert atc(BASE + line)[0] == 0
    assert built().atc_output_names == built().gears[0].atc_output_names == ["x:0", "relu:0"]
    given, _ = ge_emu.Session(built()).run(FEEDS).values()
    assert (given == FEEDS["x"]).all()


def test_outputs_and_their_types(atc, backend):
    line = '--out_node="relu:0;conv:0" --output_type="conv:0:FP16" --input_fp16_nodes="x;k"'
    assert atc(FIXED + line)[0] == 0
    feeds = {name: x.astype(np.float16) for name, x in FEEDS.items()}
    results = ge_emu.Session(built(), backend).run(feeds)
    assert [(name, y.dtype) for name, y in results.items()] == [("r", "float32"), ("c", "float16")]
    want = np.einsum("oi,nihw->nohw", half(normal(8, 3, 1, 1))[..., 0, 0], half(FEEDS["x"]))
    np.testing.assert_allclose(results["c"], want, rtol=1e-3)
    assert [k.op_type for k in built().kernels].count("Cast") == 1
    assert atc(FIXED + "--out_nodes=z --output_type=INT32")[0] == 0
    assert [(spec.name, spec.dtype) for spec in built().outputs] == [("z", "int32")]


def test_compare_sees_an_output_type_overflow():
    model = parse("(float[2] x) => (float[2] y) { y = Mul(x, x) }")
    options = {"precision_mode_v2": "origin", "input_fp16_nodes": ["x"]}
    feeds = {"x": np.array([300, 1], np.float16)}
    assert ge_emu.compare(model, feeds, **options).passed
    assert ge_emu.compare(model, feeds, **options, output_type="FP16").first_overflow == "y"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff# why\r\nConvBatchnormFusionPass\t: off\r\nGlobalavgpoolpass:off\r\nOtherPass:off\r\n\r\n",
        '\ufeff{"Switch": {"GraphFusion": {"ALL": "off", "Globalavgpoolpass": "off", "OtherPass": "on"}}}',
    ],
)
def test_the_switch_file(atc, text):
    Path("s.cfg").write_bytes(text.encode())
    code, _, err = atc(FIXED + "--fusion_switch_file=s.cfg")
    assert (code, "switch off Globalavgpoolpass" in err, "OtherPass" in err) == (0, True, True)
    assert set(fusions("graph_fusion")) == {"BatchNormBnInferFusionPass", "Globalavgpoolpass"}
    switch = "--optimization_switch=ConvBatchnormFusionPass:on;Globalavgpoolpass:off"
    assert atc(FIXED + "--fusion_switch_file=s.cfg " + switch)[0] == 0
    assert set(fusions("graph_fusion")) == {"ConvBatchnormFusionPass"}


@pytest.mark.parametrize("text", ["A:on\nB\uff1aoff", '{"Switch":\n{"UBFusion"\uff1a{}}}'])
def test_a_typo_in_the_switch_file(atc, text):
    Path("s.cfg").write_bytes(text.encode())
    out = atc(FIXED + "--fusion_switch_file=s.cfg")[1]
    assert "s.cfg, line 2" in out and "full-width" in out


def test_what_atc_cannot_parse_fails_with_a_report(atc):
    onnx.save(parse("(float[2] x) => (float[2] y) { y = Gelu(x) }", opset=20), "net.onnx")
    code, out, _ = atc(BASE)
    assert (code, "\nE19010: " in out, Path("out").exists()) == (255, True, False)
    assert json.loads(Path("check_result.json").read_text())["fail"] == 1
    assert atc(BASE + "--mode=3")[0] == 255


def test_mode_3_runs_no_plugin(atc):
    onnx.save(parse("(float[2] x) => (float[2] y) { y = Transpose(x) }"), "net.onnx")
    assert (atc(BASE + "--mode=3")[0], atc(BASE)[0]) == (0, 255)


def test_the_other_modes(atc):
    assert (
        atc("--mode=3 --model=net.onnx --framework=5 --check_report=r.json --soc=Ascend310")[0] == 0
    )
    assert json.loads(Path("r.json").read_text())["result"] == "success"
    atc(BASE + "--input_shape=x:-1,3,4,4 --dynamic_batch_size=1,8")
    assert "gears: 1;8" in atc("--mode=6 --om=out/net.om")[1]
    for source, count, op_type in (
        ("out/net.om", 2, "Conv2D"),
        ("net.onnx --framework=5", 1, "Conv"),
    ):
        assert atc(f"--mode=1 --json=m.json --om={source}")[0] == 0
        graphs = json.loads(Path("m.json").read_text())["graph"]
        assert len(graphs) == count and op_type in [op["type"] for op in graphs[0]["op"]]
    Path("real.om").write_bytes(b"IMOD" + bytes(300))
    assert "real.om is damaged" in atc("--mode=6 --om=real.om")[1]


def test_single_ops(atc):
    def desc(shape, layout="NCHW", **more):
        return {"format": layout, "type": "float16", "shape": shape, **more}

    window = [{"name": n, "type": "list_int", "value": [1] * 4} for n in ("strides", "pads")]
    rows = desc([-1, 2], "ND", shape_range=[[1, 4]])
    filters = desc([1, 1, 16, 16], "FRACTAL_Z", origin_shape=[16, 16, 1, 1])
    entries = [
        {"op": "Add", "input_desc": [rows, rows], "output_desc": [rows]},
        {
            "op": "Conv2D",
            "input_desc": [desc([1, 1, 2, 2, 16], "NC1HWC0"), filters],
            "output_desc": [desc([1, 1, 4, 4, 16], "NC1HWC0")],
            "attr": window,
        },
    ]
    Path("ops.json").write_text(json.dumps(entries))
    assert atc(line := "--singleop=ops.json --output=ops --soc_version=Ascend310")[0] == 0
    add, conv = sorted(Path("ops").iterdir())
    assert add.name == "0_Add_1_2_-1_2_1_2_-1_2_1_2_-1_2.om"
    x = normal(1, 1, 2, 2, 16).astype(np.float16)
    feeds = {"input0": x, "input1": 2 * np.eye(16, dtype=np.float16)[None, None]}
    (y,) = ge_emu.Session(ge_emu.load(conv)).run(feeds).values()
    assert (y[:, :, 1:3, 1:3] == 2 * x).all()
    entries[1]["output_desc"] = [desc([1, 16, 2, 2])]
    Path("ops.json").write_text(json.dumps(entries))
    assert "ops.json, op 1: output 0 is float16 [1, 16, 4, 4]" in atc(line)[1]


def test_single_ops_as_huaweis_samples_write_them(atc):
    def entry(op, *tensors, **attrs):
        *inputs, output = (dict(zip(("shape", "type", "format"), (*t, "ND"))) for t in tensors)
        attr = [{"name": name, "value": value} for name, value in attrs.items()]
        return {"op": op, "input_desc": inputs, "output_desc": [output], "attr": attr}

    h, ones, pair = "float16", [1] * 4, ([2], "int32")
    image, filters = ([1, 2, 2, 4], h, "NHWC"), ([5, 4, 1, 1], h, "NCHW")
    entries = [
        entry("Cast", ([2], "float"), ([2], h), truncate=False, dst_type=1),
        entry("Conv2D", image, filters, ([1, 2, 2, 5], h, "NHWC"), strides=ones, pads=[0] * 4),
        entry("Slice", ([3, 4], h), pair, pair, ([2, 3], h)),
        entry("ArgMaxD", ([5], h), ([1], "int32"), dimension=0),
    ]
    Path("ops.json").write_text(json.dumps(entries))
    assert atc("--singleop=ops.json --output=ops --soc_version=Ascend310")[0] == 0

    def result(number, *arrays):
        (path,) = Path("ops").glob(f"{number}_*")
        feeds = {f"input{index}": x for index, x in enumerate(arrays)}
        return ge_emu.Session(ge_emu.load(path)).run(feeds)["output0"].tolist()

    x, w = (np.arange(np.prod(s), dtype=h).reshape(s) for s, *_ in (image, filters))
    assert result(1, x, w) == (x @ w[..., 0, 0].T).tolist()
    assert result(2, x.reshape(4, 4)[:3], [1, 1], [2, -1]) == [[5, 6, 7], [9, 10, 11]]
    assert result(3, [0, 1, 9, 3, 4]) == [2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shape": [-1, -1, 2], "shape_range": [[1, 4]]}, "needs a range for each -1"),
        ({"shape": "2,3"}, "shape cannot be '2,3'"),
        ({"shape": [2.5]}, "[2.5] is no shape"),
        ({"is_const": True}, "the key 'const_value' is missing"),
        ({"is_const": True, "const_value": [1, 2, 3]}, "const_value is no float16 [2]"),
    ],
)
def test_a_bad_single_op_is_named(atc, change, message):
    desc = {"format": "ND", "type": "float16", "shape": [2]}
    entry = {"op": "Relu", "input_desc": [desc | change], "output_desc": [desc]}
    Path("ops.json").write_text(json.dumps([entry]))
    code, out, _ = atc("--singleop=ops.json --output=ops --soc_version=Ascend310")
    assert code == 255 and "E10001: ops.json, op 0: " in out and message in out


def test_an_error_keeps_text_that_looks_like_its_code(atc):
    out = atc(FIXED + "'a (E10001)'")[1]
    assert "E10001: 'a (E10001)' belongs to no flag. Write" in out


def test_graph_dumps(atc, monkeypatch):
    monkeypatch.setenv("DUMP_GE_GRAPH", "2")
    monkeypatch.setenv("DUMP_GRAPH_PATH", "dumps")
    assert atc(FIXED)[0] == 0
    files = sorted(Path("dumps").glob("pid_*_deviceid_0/ge_onnx_*_graph_0_*.pbtxt"))
    graphs = [text_format.Parse(f.read_text(), onnx.ModelProto()).graph for f in files]
    types = [{node.op_type for node in graph.node} for graph in graphs]
    assert [files[0].stem[-11:], files[-1].stem[-5:], len(files)] == ["PreRunBegin", "Build", 7]
    assert ["ge:BatchNorm" in t for t in types[1:3]] == [True, False]
    assert ["ge:TransData" in t for t in types[3:5]] == [False, True]
    (conv,) = (node for node in graphs[-1].node if node.op_type == "ge:Conv2D")
    assert {a.name: a.s for a in conv.attribute}["input_desc_layout:1"] == b"FRACTAL_Z"
