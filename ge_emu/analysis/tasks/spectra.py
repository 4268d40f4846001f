"""The spectra of a sound, and the pairing in time of two sounds whose lengths differ a little."""

import functools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

WINDOW = 1024  # samples: 46 ms at 22,050 Hz
HOP = 128
_BANDS = 40
_USUAL_RATE = 22050  # a model does not state its own, and the bands depend little on it
_STEP_COST = 2.0  # dB. Without it, the pairing would wander in search of a better match


@functools.cache
def _mel_filters() -> np.ndarray:
    """Overlapping triangles that are evenly spaced in pitch, by frequency and band."""
    mels = np.log1p(np.fft.rfftfreq(WINDOW, 1 / _USUAL_RATE) / 700)
    positions = mels / mels[-1] * (_BANDS - 1)
    filters = (1 - np.abs(positions[:, None] - np.arange(_BANDS))).clip(0)
    return filters / filters.sum(0)


def band_powers(sound: np.ndarray) -> np.ndarray:
    """The power of a sound by frame and band. White noise gives its variance in every band."""
    window = np.hanning(WINDOW)
    padded = np.pad(sound, (WINDOW // 2, WINDOW // 2 + -len(sound) % HOP))
    frames = sliding_window_view(padded, WINDOW)[::HOP]
    parts = np.array_split(frames, len(frames) // 1024 + 1)  # so that a long sound takes no memory
    powers = [np.abs(np.fft.rfft(part * window)) ** 2 @ _mel_filters() for part in parts]
    return np.concatenate(powers) / np.square(window).sum()


def partners(want: np.ndarray, got: np.ndarray, reach: int) -> np.ndarray:
    """For each frame of `want`, the frame of `got` that stands for it. Both are in dB.

    This is dynamic time warping. The first frames are paired, and so are the last. In between, the
    lag changes by at most one from frame to frame, and is at most `reach`.
    """
    frames = np.arange(len(want))
    lags = np.arange(-reach, reach + 1)
    costs = np.stack(
        [np.abs(want - got.take(frames + lag, 0, mode="clip")).mean(1) for lag in lags], 1
    )
    totals = np.full((len(want), len(lags) + 2), np.inf)  # with a wall on each side
    totals[0, reach + 1] = 0
    for frame in frames[1:]:
        before = totals[frame - 1]
        stepped = np.minimum(before[:-2], before[2:]) + _STEP_COST
        totals[frame, 1:-1] = costs[frame] + np.minimum(before[1:-1], stepped)

    most = min(reach, len(want) - 1)
    column = reach + 1 + int(np.clip(len(got) - len(want), -most, most))
    chosen = np.zeros(len(want), int)
    for frame in frames[:0:-1]:
        chosen[frame] = lags[column - 1]
        ways = totals[frame - 1, column - 1 : column + 2] + [_STEP_COST, 0, _STEP_COST]
        column += int(ways.argmin()) - 1
    return (frames + chosen).clip(0, len(got) - 1)
