"""AIR files give what the same network gives as ONNX in onnxruntime, or are refused by name."""

import json

import numpy as np
import pytest
from air_files import CLASSIFIER, CLASSIFIER_WEIGHTS, FILTER, Air, Type, classifier
from helpers import assert_close, normal, parse, run, stock

import ge_emu
from ge_emu import GeError

X = normal(2, 3, 8, 8)
ONNX = parse(CLASSIFIER, **CLASSIFIER_WEIGHTS)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model").mkdir()
    return tmp_path / "model/net.air"


def test_ops_in_any_order_with_an_open_batch(path, backend):
    air = classifier(batch=-1)
    air.ops.reverse()
    assert_close(run(air.save(path), {"x": X}, backend, soc="ideal"), stock(ONNX, {"x": X}))


def test_forms_get_the_fusions_and_kernels_of_what_they_stand_for(path):
    compiled = ge_emu.compile(classifier().save(path), soc="Ascend310P3")
    assert compiled.fusions["MatMulBiasAddFusionPass"] == 1
    types = {op_type for kernel in compiled.kernels for op_type in kernel.op_types}
    assert {"MaxPoolV3", "MatMulV2", "LayerNorm", "ConcatD"} <= types
    assert not types & {"MaxPoolWithArgmaxV1", "MatMul", "LayerNormV4", "ConcatV2", "Rsqrt"}
    got = ge_emu.Session(ge_emu.load(compiled.to_onnx())).run({"x": X})["output0"]
    assert 0 < np.abs(got - stock(ONNX, {"x": X})["output0"]).max() < 0.01


def test_a_rewrite_goes_by_the_shapes_of_each_gear(path):
    air = Air()
    air.save(path, air.op("AdaptiveAvgPool2d", air.data("x", [1, 1, 2, 4]), output_size=[1, 2]))
    model = ge_emu.compile(
        path, soc="ideal", input_shape="x:1,1,-1,-1", dynamic_image_size="1,3;1,2"
    )
    for row, want in (([1, 3, 7], [2, 5]), ([1, 3], [1, 3])):
        assert ge_emu.Session(model).run({"x": [[[row]]]})["output0"].ravel().tolist() == want


def test_inputs_go_by_index_and_control_edges_change_nothing(path):
    air = Air()
    state = air.data("state", [2], index=1, op_type="RefData")
    x = air.data("x", [2], index=0)
    air.op("NoOp", "x:-1", name="wait")
    air.save(path, air.op("Sub", x, state, "wait:-1"), x, x, "wait:-1")
    model = ge_emu.compile(path, soc="ideal")
    assert [spec.name for spec in model.inputs] == ["x", "state"]
    results = ge_emu.Session(model).run({"x": [5, 7], "state": [1, 2]})
    assert [y.tolist() for y in results.values()] == [[4, 5], [5, 7], [5, 7]]


def test_channels_last_spreads_to_ops_that_have_no_data_format(path):
    air = Air()
    x = air.data("x", [2, 8, 8, 3], layout="NHWC")
    y = air.op("Conv2D", x, FILTER, formats=["ND", "NCHW"], strides=[1, 2, 1, 1], pads=[0] * 4)
    y = air.op("ResizeNearestNeighborV2", air.op("Relu", y), np.int32([6, 12]), scales=[0.0, 0.0])
    got = run(air.save(path, y), {"x": X.transpose(0, 2, 3, 1)}, soc="ideal")
    same = parse(
        """(float[2,3,8,8] x) => (float[2,6,12,8] output0) {
            c = Conv<strides=[2,1]>(x, w) r = Relu(c) big = Resize(r, , scales)
            output0 = Transpose<perm=[0,2,3,1]>(big) }""",
        w=FILTER,
        scales=[1.0, 1, 2, 2],
    )
    assert_close(got, stock(same, {"x": X}))


def with_weight_file(path, location):
    air = Air()
    weight = air.op("FileConstant", file_path=str(location), shape=[2], dtype=Type(0))
    return air.save(path, air.op("Add", air.data("x", [2]), weight))


@pytest.mark.parametrize("location", ["w", "export_file/w", "/where/it/was/exported/w"])
def test_a_weight_file_beside_the_model(path, location):
    np.float32([10, 20]).tofile(path.with_name("w"))
    results = run(with_weight_file(path, location), {"x": [1, 2]}, soc="ideal")
    assert results["output0"].tolist() == [11, 22]


def test_a_weight_file_elsewhere_or_too_short_is_refused(path, tmp_path):
    np.float32([10, 20]).tofile(tmp_path / "outside")
    path.with_name("link").symlink_to(tmp_path / "outside")
    for location in ("../outside", tmp_path / "outside", "link"):
        with pytest.raises(GeError, match="outside the model's folder"):
            ge_emu.compile(with_weight_file(path, location))
    np.float32([10]).tofile(path.with_name("short"))
    with pytest.raises(GeError, match="does not have its 8 bytes"):
        ge_emu.compile(with_weight_file(path, "short"))


def test_the_format_of_a_scalar_does_not_pass_on(path):
    air = Air()
    x = air.data("x", [1, 2, 2, 2], layout="NHWC")
    y = air.op("Mul", np.array(-1, np.float32), x, formats=["NCHW", "ND"])
    air.save(path, air.op("PRelu", y, np.float32([1, 2])))
    results = run(path, {"x": np.ones((1, 2, 2, 2), np.float32)})
    assert results["output0"][0, 0, 0].tolist() == [-1, -2]


POOL = {"ksize": [1] * 4, "strides": [1] * 4, "pads": [1, 0, 0, 1]}


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda op, x: op("Erfinv", x), "does not model, though atc may.*\n  Erfinv: 1 node"),
        (lambda op, x: op("Log", x, base=2.0), r"'Log_1' \(Log\): attribute base is modelled only"),
        (lambda op, x: op("Relu", x, leak=0.1), "unknown attribute 'leak'"),
        (lambda op, x: op("Relu", x, overflow="saturate"), "attribute overflow is not modelled"),
        (lambda op, x: op("BatchMatMulV2", x, x, "", x), "input offset_w"),
        (lambda op, x: op("MaxPoolWithArgmaxV1", x, **POOL).replace(":0", ":1"), "output argmax"),
        (lambda op, x: op("Assign", x, x), "writes into the input 'x'"),
        (lambda op, x: op("Assign", x, x) and op("Relu", x), "writes into the input 'x'"),
        (lambda op, x: op("Relu", x, formats=["FRACTAL_NZ"]), "format FRACTAL_NZ"),
        (lambda op, x: op("Relu", "gone:0"), "'gone', which is not there"),
        (lambda op, x: op("Relu", "loop:0", name="loop"), "has a cycle"),
        (lambda op, x: op("Unpack", x, num=2**40), "num is 1099511627776"),
    ],
)
def test_what_is_not_modelled_is_refused_by_name(path, build, reason):
    air = Air()
    air.save(path, build(air.op, air.data("x", [1, 2, 2, 2])))
    with pytest.raises(GeError, match=reason):
        ge_emu.check(path)


def test_a_file_is_known_by_its_suffix_or_else_by_its_contents(path):
    data = classifier().to_bytes()
    path.with_suffix(".bin").write_bytes(data)
    assert ge_emu.check(path.with_suffix(".bin")).passed
    path.write_bytes(ONNX.SerializeToString())
    assert ge_emu.check(path).passed
    path.write_bytes(data[:-9])
    with pytest.raises(GeError, match="is cut off, or is not an AIR file"):
        ge_emu.check(path)


def test_the_commands(cli, tmp_path):
    classifier().save(tmp_path / "net.air")
    np.save("x.npy", X)
    assert "1 MaxPoolWithArgmaxV1" in cli("inspect", "net.air").out
    assert json.loads(cli("inspect", "net.air", "--json").out)["outputs"][1]["dtype"] == "int64"
    assert cli("run", "net.air", "-i", "x.npy").code == 0
    compared = cli("compare", "net.air", "-i", "x.npy", "--json")
    assert compared.code == 0 and "on ideal" in compared.out

    line = ["atc", "--model=net.air", "--output=net", "--soc_version=Ascend310P3"]
    assert "--framework=1 for an AIR file" in cli(*line, "--framework=5").out
    assert cli(*line, "--framework=1").code == 0
    assert cli("bench", "--model", "net.om", "--input", "x.npy").code == 0

    for command in ("fix", "quantize"):
        refused = cli(command, "net.air", "-i", "x.npy")
        assert refused.code == 2 and "ge-emu export net.air" in refused.err
    assert cli("export", "net.air", "-o", "net.onnx").code == 0
    assert cli("check", "net.onnx").code == 0


def test_tune_prints_a_line_for_the_air_file(path):
    air = Air()
    x = air.data("x", [2])
    air.save(path, air.op("Sqrt", air.op("Square", x, name="square"), name="root"))
    tuned = ge_emu.tune(path, {"x": np.float32([3, 400])})
    assert set(tuned.keep_dtype) == {"square", "root"}
    assert "--framework=1" in tuned.atc_command
