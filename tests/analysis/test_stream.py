"""The task stream: each side carries its own state over the frames."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import normal, parse

import ge_emu

F = np.float32
# fp16 has no odd number above 2048, so a count that has come so far stands still.
COUNTER = parse(
    """(float[1,1] x, float[1,1] state) => (float[1,1] y, float[1,1] stateN) {
        stateN = Add(state, x) y = Sub(stateN, start) }""",
    start=2000.0,
)
COUNTING = {"x": np.ones((80, 1, 1), F), "state": F([[2000]])}


def two_states(first, second, inputs=("h", "c"), widths=(4, 4)):
    (h, c), (m, n) = inputs, widths
    return parse(
        f"""(float[1,4] x, float[1,{m}] {h}, float[1,{n}] {c})
            => (float[1,2] y, float[1,{n}] {second}, float[1,{m}] {first}) {{
            a = MatMul(x, w) b = Add(a, {h}) {first} = Tanh(b)
            d = MatMul({first}, v) e = Add(d, {c}) {second} = Sigmoid(e) y = MatMul({second}, u) }}""",
        w=normal(4, m),
        v=normal(m, n),
        u=np.abs(normal(n, 2)),
    )


def streamed(model, feeds, **options):
    return ge_emu.compare(model, feeds, task="stream", layers="none", **options)


def test_a_drift_that_no_frame_shows_fails_and_is_tuned_away():
    frames = [{"x": F([[1]]), "state": F([[2000 + step]])} for step in range(80)]
    assert ge_emu.compare(COUNTER, frames, layers="none").passed
    result = ge_emu.compare(COUNTER, COUNTING, task="stream")
    assert not result.passed and "builds up in the state" in result.verdict
    assert result.task["state_error"] == pytest.approx(32 / 2080)
    assert next(iter(result.worst_inputs)) == "input 0, frame 79"
    assert not streamed(COUNTER, iter(frames)).passed  # the later states are not the user's to give
    tuning = ge_emu.tune(COUNTER, COUNTING, task="stream")
    assert tuning.passed and "stateN" in tuning.keep_dtype


def test_each_recording_starts_afresh():
    result = streamed(COUNTER, [{**COUNTING, "x": COUNTING["x"][:40]}] * 2)
    assert result.passed and (result.task["frames"], result.task["recordings"]) == (80, 2)


def test_files_come_in_natural_order_and_states_start_as_zeros(cli):
    onnx.save(two_states("hn", "cn"), "net.onnx")
    frames = normal(12, 1, 4)
    np.save("all.npy", frames)
    Path("frames").mkdir()
    for step, frame in enumerate(frames):
        np.save(f"frames/{step}.npy", frame)
    results = [
        cli("compare", "net.onnx", "-i", i, "--task", "stream") for i in ("frames", "all.npy")
    ]
    assert [code for code, _, _ in results] == [0, 0]
    assert len({out.partition("Worst")[0] for _, out, _ in results}) == 1
    assert "frames 12, recordings 1" in results[0][1]


@pytest.mark.parametrize(
    "names",
    [
        ("h", "c", "hn", "cn"),
        ("h_in", "c_in", "h_out", "c_out"),
        ("cached_key_0", "cached_key_1", "new_cached_key_0", "new_cached_key_1"),
        ("in_cache0", "in_cache1", "out_cache0", "out_cache1"),
        ("r1i", "r2i", "r1o", "r2o"),
    ],
)
def test_states_are_paired_by_their_names(names):
    h, c, first, second = names
    result = streamed(two_states(first, second, (h, c)), {"x": normal(3, 4)})
    assert result.passed and f"{first!r} to {h!r}, {second!r} to {c!r}" in result.verdict


def test_states_of_one_shape_and_no_telling_name_must_be_named():
    feeds = {"x": normal(3, 4)}
    assert "'p' to 'h', 'q' to 'c'" in streamed(two_states("p", "q", widths=(3, 5)), feeds).verdict
    with pytest.raises(ge_emu.GeError, match="cannot tell which output"):
        streamed(two_states("p", "q"), feeds)
    for states in ("h:p, q:c", {"h": "p", "c": "q"}):
        result = streamed(two_states("p", "q"), feeds, task_options={"states": states})
        assert "'p' to 'h', 'q' to 'c'" in result.verdict


def test_a_signal_is_no_state_and_its_silence_no_failure():
    model = parse(
        """(float[1,16] audio_in, float[1,16] memory) => (float[1,16] audio_out, float[1,16] z) {
            loud = Add(audio_in, memory) audio_out = Sub(loud, memory) z = Max(memory, ones) }""",
        ones=np.ones((1, 16), F),
    )
    frames = normal(6, 16) * F([1, 1, 1, 0.001, 0.001, 1])[:, None]
    result = streamed(model, {"audio_in": frames})
    assert result.passed and "fed back 'z' to 'memory'." in result.verdict
    assert not ge_emu.compare(
        model, {"audio_in": frames[3:4], "memory": np.ones((1, 16), F)}
    ).passed


@pytest.mark.parametrize(
    ("feeds", "options", "words"),
    [
        ({"x": F([[1]])}, {}, "at least two frames"),
        (None, {}, "at least two frames"),
        (COUNTING, {"task_options": {"states": "state:z"}}, "takes INPUT:OUTPUT"),
        (COUNTING | {"state": np.ones((3, 1), F)}, {}, "unequal numbers"),
        (COUNTING, {"ray": True}, "Ray cannot"),
    ],
)
def test_what_is_no_stream_is_refused(feeds, options, words):
    with pytest.raises(ge_emu.GeError, match=words):
        streamed(COUNTER, feeds, **options)


def test_held_back_frames_are_judged_with_the_state_that_the_chip_has_reached():
    model = parse(
        """(float[1,16] x, float[1,1] state) => (float[1,16] y, float[1,1] stateN) {
            stateN = Add(state, one) since = Sub(stateN, start) p = MatMul(x, w) y = Add(p, since) }""",
        **{"one": 1.0, "start": 2040.0, "w": normal(16, 16) / 9},
    )
    feeds = {"x": normal(16, 16), "state": F([[2040]])}
    result = ge_emu.quantize(model, feeds, task="stream", fallback=False)
    assert not result.passed and result.comparison.samples == 4
    assert result.comparison.task["state_error"] == pytest.approx(8 / 2056)
