"""The task audio, on sounds that are made to order."""

import numpy as np
import pytest
from helpers import judged, parse

import ge_emu

F = np.float32


def speech(lengths=(4096,) * 6, phase=0.0):
    """Buzzes of several pitches, one after the other."""
    parts = []
    for number, length in enumerate(lengths):
        angles = np.arange(length)[:, None] * (0.04 + 0.011 * number) * np.arange(1, 30)
        buzz = (np.sin(angles + phase) / np.arange(1, 30)).sum(1)
        parts.append(0.2 * buzz * np.hanning(length))
    return np.concatenate(parts)[None]


SOUND = speech()
TIME = np.arange(SOUND.size)
# The reference gives a, and the chip gives b: 4096 + 1 is 4096 in fp16.
TWO_SOUNDS = parse(
    """(float big, float[1,?] a, float[1,?] b) => (float[1,?] y) {
        more = Add(big, one)
        is_exact = Greater(more, big)
        y = If(is_exact) <
            then_branch = t () => (float[1,?] p) { p = Identity(a) },
            else_branch = e () => (float[1,?] q) { q = Identity(b) }
        >
    }""",
    one=1.0,
)


def heard(want, got, task="audio"):
    feeds = {"big": F(4096), "a": F(want), "b": F(got)}
    return ge_emu.compare(TWO_SOUNDS, feeds, task=task, layers="none")


def test_another_phase_and_a_frame_more_pass():
    other = speech((4096, 4096 + 256, 4096, 4096, 4096, 4096), phase=1)
    result = heard(SOUND, other)
    assert result.accurate and result.task["length_change"] == 256 / 65536
    assert "'y' as sound, with time on axis 1" in result.verdict
    assert not heard(SOUND, other, task=None).accurate


def test_a_gain_is_measured_in_decibels():
    noise = np.random.default_rng(0).normal(0, 0.1, (1, 8000))
    task = judged("audio", (noise, 2 * noise)).task
    for name in ("spectral_distance", "band_change", "worst_moment"):
        assert task[name] == pytest.approx(20 * np.log10(2), abs=0.3)


@pytest.mark.parametrize(
    ("spoilt", "metric"),
    [
        (SOUND + 0.003 * np.sin(2.5 * TIME), "band_change"),
        (SOUND * (abs(TIME - 6000) > 500), "worst_moment"),
        (speech((4500,) * 6), "length_change"),
        (SOUND[:, :0], "length_change"),
        (np.where(TIME == 9, np.nan, SOUND), "spectral_distance"),
    ],
)
def test_a_fault_fails(spoilt, metric):
    result = heard(SOUND, spoilt)
    assert metric in [check.figure for check in result.checks if not check.passed]
    assert bool(result.changed_shapes) == (metric == "length_change")


def test_every_channel_and_output_is_judged():
    stereo = np.stack([SOUND, SOUND[:, ::-1]], -1)
    assert judged("audio", (stereo, -stereo)).passed
    assert not judged("audio", (stereo, stereo[..., ::-1])).passed
    want = {"pitch": F(SOUND[:, :99] + 1), "voice": F(SOUND), "music": F(SOUND)}
    assert judged("audio", (want, want | {"music": -want["music"]})).passed
    for name in want:
        assert not judged("audio", (want, want | {name: want[name] / 2})).passed


def test_silence_and_spectrograms_do_not_pass():
    assert "nothing was compared" in judged("audio", (0 * SOUND, 0 * SOUND)).verdict
    with pytest.raises(ge_emu.GeError, match="For a spectrogram"):
        judged("audio", (np.ones((1, 80, 200)),) * 2)


def test_a_phoneme_keeps_its_noise_when_another_grows():
    model = parse("(float[1,16,T] x) => (float[1,16,T] y) { y = RandomNormalLike(x) }")
    drawn = []

    def keep(reference, chip):
        drawn.append(chip["y"])
        return True

    phonemes = np.eye(16, dtype=F)[None]
    feeds = [{"x": phonemes.repeat([first] + [9] * 15, 2)} for first in (3, 4)]
    ge_emu.compare(model, feeds, task=keep, layers="none")
    np.testing.assert_array_equal(drawn[0], np.delete(drawn[1], 3, 2))
    assert np.std(drawn[0]) == pytest.approx(1, abs=0.05)


def test_a_gate_does_not_hold_a_sound_to_its_phase(tmp_path):
    path = tmp_path / "gate.json"
    first = {"big": F(4096), "a": F(SOUND), "b": F(SOUND)}
    ge_emu.gate(TWO_SOUNDS, first, task="audio").save_baseline(path)
    for gain, is_worse in ((-1, False), (1.05, True)):
        later = ge_emu.gate(TWO_SOUNDS, first | {"b": F(gain * SOUND)}, task="audio", baseline=path)
        assert any("no error has grown" in failure for failure in later.failures) == is_worse
