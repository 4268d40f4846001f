"""The ops take what GE's take, and ONNX's nodes still take only what ONNX's do."""

import numpy as np
import pytest
from helpers import parse, run

import ge_emu
from ge_emu import GeError, run_op

pytestmark = pytest.mark.filterwarnings("ignore::ge_emu.GeWarning")

F = np.float32
H = np.float16
SLOPES = {"x": -np.ones((1, 2, 2), F), "weight": F([1, 2])}
RAMP = np.arange(4, dtype=F).reshape(1, 1, 1, 4)
ONE_BIN = {"spatial_scale": 1.0, "pooled_height": 1, "pooled_width": 1, "sample_num": 1}
POOL_3D = {"ksize": [1, 1, 1, 2, 1], "strides": [1] * 5, "pads": [0, 0, 0, 0, 1, 0]}
ROW_3D = {"x": F([2, 4]).reshape(1, 1, 1, 2, 1)}
NORM = {"x": H([[0, 2]]), "gamma": F([1, 2]), "beta": F([0, 1])}
SPREAD = {"input_size": [1, 1, 4, 1], "x": ROW_3D["x"][0], "filter": F([[[[1]]]])}
BY_MINUS_ONE = {"x1": np.int32([-(2**31), 5]), "x2": np.int32([-1, -1])}
HALVES = {"x": F([1, 2, 3, 4]), "cos": F([1, 1, 0, 0]), "sin": F([0, 1, 1, 0])}

# Each result is worked out by hand.
CASES = [
    ("Add", {"x1": H([1]), "x2": F([2**-12])}, {}, F([1 + 2**-12])),
    ("Mul", {"x1": F([1e5]), "x2": H([2])}, {}, F([2e5])),
    ("LayerNorm", NORM, {"begin_norm_axis": 1, "begin_params_axis": 1}, H([[-1, 3]])),
    ("ReduceSum", {"x": F(3), "axes": [0]}, {}, F(3)),
    ("Tile", {"x": F([1, 2]), "multiples": [2, 1]}, {}, F([[1, 2], [1, 2]])),
    ("SplitV", {"x": F([1, 2, 3]), "size_splits": [-1, 1], "split_dim": 0}, {"num_split": 2}, F([1, 2])),
    ("Range", {"start": np.int32(1), "limit": 3, "delta": np.int32(1)}, {}, np.int64([1, 2])),
    ("StridedSliceV2", {"x": F([1, 2, 3]), "begin": 0, "end": 3, "axes": 0, "strides": 2}, {}, F([1, 3])),
    ("BroadcastTo", {"x": F([1, 2]), "shape": [2, -1]}, {}, F([[1, 2], [1, 2]])),
    ("Log", {"x": F([1])}, {"base": -1.0, "scale": 1.0, "shift": 0.0}, F([0])),
    ("MatMulV2", {"x1": F([[2]]), "x2": F([[3]]), "offset_w": None}, {}, F([[6]])),
    ("PRelu", SLOPES, {}, F([[[-1, -1], [-2, -2]]])),
    ("Trilu", {"x": np.ones((2, 2), F)}, {}, F([[1, 0], [1, 1]])),
    ("DepthToSpace", {"x": RAMP}, {"block_size": 2}, F([[[[0], [1]], [[2], [3]]]])),
    ("ReduceLogSumExp", {"x": F([0, -np.inf]), "axes": np.int64([])}, {}, F(0)),
    ("LpNormV2", {"x": F([0, 0])}, {}, F(1e-12)),
    ("ROIAlign", {"features": RAMP, "rois": F([[0, 0, 0, 2, 0]])}, ONE_BIN, F([[[[1.5]]]])),
    ("AvgPool3D", ROW_3D, POOL_3D, F([1, 3]).reshape(1, 1, 1, 2, 1)),
    ("MaxPool3D", ROW_3D, POOL_3D | {"padding": "VALID"}, F(4).reshape([1] * 5)),
    ("Div", {"x1": np.int32([-7]), "x2": np.int32([2])}, {}, np.int32([-4])),
    ("FloorDiv", {"x1": np.int8([-128, 127, 6]), "x2": np.int8([3, -3, -2])}, {}, np.int8([-43, -43, -3])),
    ("AdaptiveAvgPool2d", {"x": np.full((1, 4, 4), 4e4, H)}, {"output_size": [1, 2]}, H([[[4e4, 4e4]]])),
    ("AdaptiveAvgPool2d", {"x": F([[[np.inf, 1, 2, 3, 5]]])}, {"output_size": [1, 3]}, F([[[np.inf, 2, 4]]])),
    ("Trilu", {"x": np.ones((2, 2), F), "k": np.int32(-1)}, {}, F([[0, 0], [1, 0]])),
    ("Conv2DTranspose", SPREAD, {"strides": [1, 1, 2, 1], "pads": [0] * 4}, F([2, 0, 4, 0]).reshape(1, 1, 4, 1)),
    *((name, BY_MINUS_ONE, {}, np.int32([-(2**31), -5])) for name in ("FloorDiv", "RealDiv")),
    ("FloorMod", {"x1": F([-7, 7]), "x2": F([2, -2])}, {}, F([1, -1])),
    ("ClipByValueV2", {"x": F(0), "clip_value_min": F(2), "clip_value_max": F(1)}, {}, F(2)),
    ("RotaryPositionEmbedding", HALVES, {}, F([1, -2, 1, 0])),
]  # fmt: skip


@pytest.mark.parametrize(("op_type", "inputs", "attrs", "want"), CASES, ids=[c[0] for c in CASES])
def test_an_op_means_what_it_means_in_ge(op_type, inputs, attrs, want, backend):
    first = next(iter(run_op(op_type, inputs, attrs, backend).values()))
    np.testing.assert_array_equal(first[0] if isinstance(first, list) else first, want, strict=True)


def test_batch_norm_gives_back_its_statistics():
    inputs = {"x": F([[5]]), "scale": F([1]), "offset": F([0]), "mean": F([1]), "variance": F([4])}
    results = run_op("BatchNorm", inputs, {"is_training": False, "epsilon": 0.0})
    assert [results[name].item() for name in ("y", "batch_mean", "batch_variance")] == [2, 1, 4]


@pytest.mark.parametrize(
    ("op_type", "inputs", "attrs", "reason"),
    [
        ("Elu", {"x": F([1])}, {"input_scale": 2.0}, "input_scale is modelled only as 1.0"),
        ("Bucketize", {"x": F([1])}, {"boundaries": [1.0], "dtype": "int64"}, "dtype is modelled"),
        ("MatMulV2", {"x1": F([[2]]), "x2": F([[3]]), "offset_w": [1]}, {}, "input offset_w"),
        ("RotaryPositionEmbedding", HALVES, {"mode": 1}, "attribute mode is 1"),
        ("Slice", {"x": F([1, 2]), "offsets": [1], "size": [2]}, {}, "does not lie within"),
        ("Slice", {"x": F([1, 2]), "offsets": [-1], "size": [1]}, {}, "does not lie within"),
        ("Aipp", {"images": np.zeros((1, 2, 2, 3), np.uint8)}, {}, "aipp_config_path is not read"),
    ],
)
def test_a_value_that_is_not_modelled_is_refused_by_name(op_type, inputs, attrs, reason):
    with pytest.raises(GeError, match=reason):
        run_op(op_type, inputs, attrs)


@pytest.mark.parametrize(
    ("node", "weight"),
    [
        ("y = Add(x, w)", H([1, 1])),
        ("y = LayerNormalization(h, w)", F([1, 1])),
        ("y = ReduceSum(s, w)", [0]),
        ("y = Tile(x, w)", [2, 1]),
        ("y, rest = Split(x, w)", [1, -1]),
    ],
)
def test_onnx_does_not_gain_those_liberties(node, weight):
    model = parse(f"(float[2] x, float16[2] h, float s) => (float[] y) {{ {node} }}", w=weight)
    assert not ge_emu.check(model).passed


def test_the_rotary_op_of_onnx_blocks_only_a_chip_that_lacks_it():
    model = parse(
        "(float[4] x) => (float[4] y) { y = NPURotaryPositionEmbedding<mode=0>(x, cos, sin) }",
        cos=HALVES["cos"],
        sin=HALVES["sin"],
    )
    assert ge_emu.check(model, soc="Ascend910_9382", cann="9.0") == []
    assert run(model, {"x": HALVES["x"]}, soc="Ascend910_9382")["y"].tolist() == [1, -2, 1, 0]
    blockers = [f.kind for f in ge_emu.check(model, soc="Ascend310B4") if f.severity == "error"]
    assert blockers == ["no-kernel"]


def test_rstd_of_a_spread_whose_square_overflows_fp16(backend):
    results = run_op("LayerNormV4", {"x": H([[-512, 512]]), "normalized_shape": [2]}, {}, backend)
    assert results["rstd"].tolist() == [[1 / 512]]
