import shlex

import numpy as np
import onnx
import pytest
from helpers import SQUARE_ROOT, assert_close, conv_net, normal, parse, run, stock

import ge_emu

RMS_NORM = parse(
    """(float[N,32] x) => (float[N,32] y) { h = MatMul(x, w) square = Pow(h, two) mean = ReduceMean<axes=[-1]>(square)
        shifted = Add(mean, eps) root = Sqrt(shifted) normed = Div(h, root) y = MatMul(normed, v) }""",
    w=normal(32, 32) * 100,
    v=normal(32, 32) / 6,
    two=2.0,
    eps=1e-6,
)
PRODUCT = parse("(float[2,2] x) => (float[2,2] y) { product = MatMul(x, x) y = Sqrt(product) }")
LARGE = {"x": np.float32([[300, 200], [100, 400]])}


@pytest.mark.parametrize("soc", ["Ascend310P3", "Ascend910B3"])
def test_it_keeps_the_norm_and_no_more(soc):
    feeds = {"x": normal(8, 32)}
    result = ge_emu.tune(RMS_NORM, feeds, soc=soc)
    assert (result.passed, result.keep_dtype) == (True, ["square", "mean", "shifted", "root"])
    assert_close(
        run(RMS_NORM, feeds, soc=soc, keep_dtype=result.keep_dtype), stock(RMS_NORM, feeds), 3e-3
    )


def test_it_covers_every_input_even_from_a_generator_that_reuses_its_array():
    def samples():
        x = np.empty((8, 32), np.float32)
        for scale in (0.01, 1, 0.01):
            x[:] = normal(8, 32) * scale
            yield {"x": x}

    assert ge_emu.tune(RMS_NORM, {"x": normal(8, 32) / 100}).keep_dtype == []
    assert ge_emu.tune(RMS_NORM, samples()).keep_dtype == ["square", "mean", "shifted", "root"]


def test_a_model_that_passes_keeps_nothing():
    result = ge_emu.tune(*conv_net())
    assert (result.passed, result.keep_dtype, result.trials) == (True, [], 1)


def test_a_matmul_is_kept_only_where_the_cube_has_fp32():
    assert ge_emu.tune(PRODUCT, LARGE, soc="Ascend910B3").keep_dtype == ["product", "y"]
    result = ge_emu.tune(PRODUCT, LARGE, soc="Ascend310P3")
    assert (result.passed, result.keep_dtype, result.obstacles) == (False, [], ["product"])
    assert (
        result.verdict.startswith("No set of nodes")
        and "BatchMatMulV2 'product' reaches 180000" in result.verdict
    )
    assert "cannot run that op in fp32" in ge_emu.compare(PRODUCT, LARGE).verdict


def test_cancellation_with_no_overflow_needs_both_nodes():
    model = parse(
        "(float[N] x) => (float[N] y) { n = Neg(x) up = Add(n, big) down = Sub(up, big) y = Tanh(down) }",
        big=3000.0,
    )
    assert ge_emu.tune(model, {"x": normal(500)}).keep_dtype == ["up", "down"]
    assert ge_emu.tune(model, {"x": normal(500)}, keep_dtype=["y"]).keep_dtype == [
        "up",
        "down",
        "y",
    ]


def test_data_movement_between_kept_nodes_is_kept_too():
    model = parse(
        "(float[2,2] x) => (float[] y) { s = Mul(x, x) f = Flatten(s) t = Transpose(f) y = Sqrt(t) }"
    )
    assert ge_emu.tune(model, LARGE).keep_dtype == ["s", "t", "y"]


def test_tighter_thresholds_keep_more():
    model, feeds = parse("(float[N] x) => (float[N] y) { y = Exp(x) }"), {"x": normal(50)}
    assert ge_emu.tune(model, feeds, thresholds={"relative_distance": 1e-5}).keep_dtype == ["y"]


def test_the_command_writes_atcs_file_and_prints_its_line(cli, tmp_path):
    onnx.save(RMS_NORM, "my net; rm.onnx")
    np.save("x.npy", normal(8, 32))
    code, out, _ = cli("tune", "my net; rm.onnx", "-i", "x.npy", "-o", "keep.cfg", "--soc", "310p3")
    assert code == 0
    assert (tmp_path / "keep.cfg").read_bytes() == b"square\nmean\nshifted\nroot\n"
    assert shlex.split(out.splitlines()[-1]) == [
        "atc",
        "--model=my net; rm.onnx",
        "--framework=5",
        "--output=my net; rm",
        "--soc_version=Ascend310P3",
        "--input_shape=x:8,32",
        "--keep_dtype=keep.cfg",
    ]
    assert cli("compare", "my net; rm.onnx", "-i", "x.npy")[0] == 1
    assert cli("compare", "my net; rm.onnx", "-i", "x.npy", "--keep_dtype=keep.cfg")[0] == 0


def test_names_that_a_keep_file_could_get_wrong(cli):
    model = parse("(float[2,2] x) => (float[2,2] y) { s = Mul(x, x) y = Sqrt(s) }")
    model.graph.node[0].name, model.graph.node[1].name = "#1", ""
    onnx.save(model, "net.onnx")
    np.savez("x.npz", **LARGE)
    assert "atc may not know Sqrt_1" in cli("tune", "net.onnx", "-i", "x.npz")[1]
    for command in ("compare", "tune"):
        assert cli(command, "net.onnx", "-i", "x.npz", "--keep-dtype", "net.keep_dtype.cfg")[0] == 0


def test_a_list_that_was_read_as_lines_is_enough_as_it_is():
    model, feeds = parse(SQUARE_ROOT), {"x": np.float32([300])}
    tuning = ge_emu.tune(model, feeds, keep_dtype=["square\r\n", "\n", "y\n"])
    assert tuning.to_dict()["keep_dtype"] == ["square", "y"]
    assert "list that was given" in tuning.verdict
