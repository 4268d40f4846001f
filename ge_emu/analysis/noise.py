"""Random ops draw the same numbers in every run, on both sides, and in every process."""

import zlib
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ge_emu.graph import graphs
from ge_emu.graph.dtypes import DType, carrier
from ge_emu.passes.host.lowering import Callback

_RANDOM = (
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
    *("Bernoulli", "Multinomial"),
)
# With fewer of either, frames may be equal by chance, and on one side alone.
_LEAST_CHANNELS = 16
_LEAST_REPEATS = 0.2


def is_random(node: ir.Node) -> bool:
    return node.domain == "" and node.op_type in _RANDOM


def _repeats(frames: np.ndarray) -> np.ndarray:
    """Which frames, along the last axis, are copies of the one before. The first is left out."""
    return (frames[..., 1:] == frames[..., :-1]).all(-2)


def _is_stretched(x: np.ndarray) -> bool:
    """Whether it is [batch, channels, time], with vectors that each last for some frames."""
    if x.ndim != 3 or x.shape[1] < _LEAST_CHANNELS or x[..., 1:].size == 0:
        return False
    return bool(_LEAST_REPEATS < _repeats(x).mean() < 1)


def _noise_by_phoneme(x: np.ndarray, seed: int) -> np.ndarray:
    """Normal noise that starts afresh with each run of equal frames.

    A voice repeats each phoneme's vector for its duration, and adds noise. If rounding gives one
    phoneme another frame, the others must keep their noise, or they would be spoken otherwise.
    """
    noise = np.empty(x.shape)
    for sample, frames in enumerate(x):
        starts = np.flatnonzero(~_repeats(frames)) + 1
        for number, run in enumerate(np.split(noise[sample].T, starts)):
            run[:] = np.random.default_rng([seed, sample, number]).standard_normal(run.shape)
    return noise


def repeatable(node: ir.Node, dtype: DType) -> Callback:
    """A Python kernel for a random op, which draws the same numbers every time."""
    op_type = node.op_type
    attrs = graphs.attribute_values(node)
    seed = zlib.crc32(graphs.source_name(node).encode())

    def draw(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        rng = np.random.default_rng(seed)
        x = arrays[0]
        shape = attrs.get("shape", x.shape)
        if op_type == "Multinomial":  # the largest of logits and Gumbel noise is such a draw
            noise = rng.gumbel(size=(len(x), attrs.get("sample_size", 1), x.shape[1]))
            drawn = (x[:, None] + noise).argmax(2)
        elif op_type == "Bernoulli":
            drawn = rng.random(shape) < x
        elif "Normal" in op_type:
            noise = _noise_by_phoneme(x, seed) if _is_stretched(x) else rng.standard_normal(shape)
            drawn = attrs.get("mean", 0) + abs(attrs.get("scale", 1)) * noise
        else:
            low = attrs.get("low", 0)
            drawn = low + (attrs.get("high", 1) - low) * rng.random(shape)
        return [np.asarray(drawn).astype(dtype).astype(carrier(dtype))]

    return draw
