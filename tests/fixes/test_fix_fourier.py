"""The fix `fourier`, held to numpy's FFT."""

import numpy as np
import pytest
from helpers import assert_close, normal, parse, run, stock

import ge_emu


def as_complex(x):
    return x[..., 0] + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0]


def as_parts(z):
    parts = [z.real, z.imag] if np.iscomplexobj(z) else [z]
    return np.stack(parts, -1).astype(np.float32)


def mended(shape, nodes, x, opset=17, **weights):
    model = parse(f"(float[{shape}] x) => (float[] y) {{ {nodes} }}", opset, **weights)
    result = ge_emu.fix(model, {"x": x}, threads=1)
    assert result.passed and not result.dropped
    assert [finding for finding in result.findings if finding.severity != "info"] == []
    return result.model


@pytest.mark.parametrize(
    ("length", "step", "parts", "is_onesided", "window"),
    [
        (400, 160, 1, True, "w"),  # past a Conv's limits as a filter and as a stride
        (6, 9, 2, False, "w"),
        (300, 1, 1, True, "w"),
        (15, 4, 1, False, "computed"),
    ],
)
def test_an_stft_at_other_lengths(length, step, parts, is_onesided, window):
    taper = np.hamming(length).astype(np.float32)
    nodes = f"y = STFT<onesided={int(is_onesided)}>(x, step, {window})"
    if window == "computed":
        nodes = f"peak = ReduceMax<keepdims=0>(x) computed = Mul(w, peak) {nodes}"
    model = mended(f"b,n,{parts}", nodes, normal(1, length + 30, parts), step=step, w=taper)
    for size in (length, length + step - 1, length + 3 * step):
        x = normal(2, size, parts, seed=size)
        frames = np.lib.stride_tricks.sliding_window_view(as_complex(x), length, 1)[:, ::step]
        scale = x.max() if window == "computed" else 1
        want = (np.fft.rfft if is_onesided else np.fft.fft)(frames * taper * scale)
        assert_close(stock(model, {"x": x}), {"y": as_parts(want)})


@pytest.mark.parametrize(
    ("node", "opset", "shape", "expected"),
    [
        ("DFT<onesided=1>(x)", 17, (2, 9, 3, 1), lambda z: np.fft.rfft(z, axis=1)),
        ("DFT<inverse=1>(x)", 20, (2, 3, 8, 2), np.fft.ifft),
        ("DFT(x, twelve, zero)", 20, (5, 2, 2), lambda z: np.fft.fft(z, 12, 0)),
        ("DFT<inverse=1, onesided=1>(x)", 20, (2, 6, 2), np.fft.irfft),
        ("DFT<inverse=1, onesided=1>(x, nine)", 20, (2, 5, 2), lambda z: np.fft.irfft(z, 9)),
        # At this length onnxruntime's own result is further off than the proof allows.
        ("DFT<onesided=1>(x)", 17, (1, 1200, 1), np.fft.rfft),
    ],
)
def test_a_dft(node, opset, shape, expected):
    numbers = {"zero": 0, "nine": 9, "twelve": 12}
    weights = {name: value for name, value in numbers.items() if name in node}
    model = mended(",".join(map(str, shape)), f"y = {node}", normal(*shape), opset, **weights)
    x = normal(*shape, seed=1)
    assert_close(stock(model, {"x": x}), {"y": as_parts(expected(as_complex(x)))})


def test_an_inverse_does_not_overflow_before_it_divides():
    x = np.full((1, 64, 2), 8000, np.float32)
    model = mended("1,64,2", "y = DFT<inverse=1>(x)", x)
    want = as_parts(np.fft.ifft(as_complex(x)))
    assert_close(run(model, {"x": x}, soc="Ascend310P3"), {"y": want}, 0.002)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = STFT(x, step, w)",
        "s = STFT(x, step, w) q = Mul(s, s) p = ReduceMean<axes=[2,3]>(q) y = Log(p)",
    ],
)
def test_the_spectrum_of_16_bit_sound_is_brought_into_range(nodes):
    x = 30000 * np.sin(np.arange(96, dtype=np.float32)).reshape(1, -1, 1)
    text = f"(float[1,96,1] x) => (float[] y) {{ {nodes} }}"
    model = parse(text, step=16, w=np.ones(32, np.float32))
    result = ge_emu.fix(model, {"x": x}, threads=1)
    got = run(result.model, {"x": x}, soc="Ascend310P3", **result.options)
    assert result.passed
    assert_close(got, stock(model, {"x": x}), 0.003)


def test_a_phase_that_rounding_decides_does_not_take_the_fix_back():
    nodes = """s = STFT(x, step, w) part = Gather<axis=3>(s, one) y = Sign(part)"""
    model = parse(
        f"(float[1,200,1] x) => (float[] y) {{ {nodes} }}",
        step=5,
        w=np.hanning(20).astype(np.float32),
        one=1,
    )
    result = ge_emu.fix(model, {"x": normal(1, 200, 1)}, only=["fourier"], threads=1)
    assert [change.name for change in result.changes] == ["fourier"]
