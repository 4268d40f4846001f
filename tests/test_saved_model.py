import numpy as np
import onnx
import pytest
from helpers import SQUARE_ROOT, assert_same_bits, conv_net, parse, stock, transformer_block

import ge_emu
from ge_emu.frontend import onnx_file


@pytest.fixture(params=[conv_net, transformer_block])
def example(request):
    model, feeds = request.param()
    return ge_emu.compile(model), feeds


def test_a_saved_model_opens_whole(example, tmp_path, backend):
    compiled, feeds = example
    compiled.save(tmp_path / "net.om.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["net.om.onnx"]
    loaded = ge_emu.load(tmp_path / "net.om.onnx")
    for name in (
        "soc",
        "precision_mode",
        "fusions",
        "kernels",
        "groups",
        "inputs",
        "findings",
        "near_misses",
    ):
        assert getattr(loaded, name) == getattr(compiled, name), name
    assert_same_bits(
        ge_emu.Session(loaded, backend).run(feeds), ge_emu.Session(compiled, backend).run(feeds)
    )


def test_onnx_checks_the_ge_form_and_infers_through_it():
    model, _ = conv_net()
    ge = ge_emu.compile(model, input_shape={"x0": (2, 3, 24, 24)}).to_onnx("ge")
    onnx.checker.check_model(ge, full_check=True)
    assert {node.domain for node in ge.graph.node} == {"ge_emu"}
    del ge.graph.value_info[:]
    inferred = {
        v.name: v.type.tensor_type
        for v in onnx.shape_inference.infer_shapes(ge, strict_mode=True).graph.value_info
    }
    first_conv = inferred[
        next(node for node in ge.graph.node if node.op_type == "Conv2D").output[0]
    ]
    assert first_conv.elem_type == onnx.TensorProto.FLOAT16
    assert [dim.dim_value for dim in first_conv.shape.dim] == [2, 2, 24, 24, 16]


def test_every_form_passes_the_checker(example):
    for form in ("ge", "executable", "portable"):
        onnx.checker.check_model(example[0].to_onnx(form), full_check=True)
    assert {node.domain for node in example[0].to_onnx("portable").graph.node} == {""}


def test_the_executable_form_runs_in_any_onnxruntime_host(example):
    compiled, feeds = example
    got = stock(compiled.to_onnx("executable"), feeds, ge_emu.library_path(), optimise=True)
    assert_same_bits(got, ge_emu.Session(compiled).run(feeds))


@pytest.mark.parametrize(("soc", "expected"), [("Ascend310P3", 255.875), ("Ascend910B3", np.inf)])
@pytest.mark.parametrize("element", ["float", "float16"])
def test_the_portable_form_still_overflows(soc, expected, element):
    portable = ge_emu.compile(parse(SQUARE_ROOT.replace("float", element)), soc=soc).to_onnx(
        "portable"
    )
    x = np.array([300], np.float16 if element == "float16" else np.float32)
    for optimise in (False, True):
        assert stock(portable, {"x": x}, optimise=optimise)["y"] == expected


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    path, compiled = tmp_path / "net.onnx", ge_emu.compile(parse(SQUARE_ROOT))
    path.write_bytes(b"old")

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(ge_emu.GeError, match="No space left"):
        compiled.save(path)
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [("net.onnx", b"old")]


def test_large_weights_go_in_one_sidecar(example, tmp_path, monkeypatch):
    compiled, feeds = example
    monkeypatch.setattr(onnx_file, "MAX_INLINE_BYTES", 1000)
    (tmp_path / "net.onnx.my.weights").write_bytes(b"not ours")
    compiled.save(tmp_path / "net.onnx")
    ge_emu.load(tmp_path / "net.onnx").save(tmp_path / "net.onnx")
    assert len(list(tmp_path.iterdir())) == 3
    assert_same_bits(
        ge_emu.Session(ge_emu.load(tmp_path / "net.onnx")).run(feeds),
        ge_emu.Session(compiled).run(feeds),
    )


def test_the_wrong_kind_of_file_is_named(tmp_path):
    source = parse(SQUARE_ROOT)
    saved = ge_emu.compile(source).to_onnx("ge")
    with pytest.raises(ge_emu.GeError, match="not a compiled model"):
        ge_emu.load(source)
    with pytest.raises(ge_emu.GeError, match="compiled already"):
        ge_emu.compile(saved)
    (version,) = (entry for entry in saved.metadata_props if entry.key == "ge_emu.format_version")
    assert version.value == "1"
    version.value = "2"
    with pytest.raises(ge_emu.GeError, match="format version 2"):
        ge_emu.load(saved)
    (tmp_path / "real.om").write_bytes(b"IMOD" + bytes(300))
    with pytest.raises(ge_emu.GeError, match=r"Huawei \.om"):
        ge_emu.load(tmp_path / "real.om")
