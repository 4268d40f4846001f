"""How a parameter starts. A random one with seed 0 draws from its Program's seed."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ge_emu.base.errors import GeValueError

__all__ = [
    "Assign",
    "Constant",
    "Initializer",
    "Normal",
    "Uniform",
    "Xavier",
    "set_global_initializer",
]


class Initializer:
    seed: int = 0

    def values(self, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        raise NotImplementedError

    def _distribution(self, shape: tuple[int, ...]) -> tuple[str, float, float]:
        """A numpy Generator's method and its two numbers. A table draws its rows one by one."""
        raise GeValueError("a table's rows start from Constant, Uniform, Normal or Xavier")


class _Random(Initializer):
    def values(self, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        kind, a, b = self._distribution(shape)
        return getattr(rng, kind)(a, b, shape)


@dataclass
class Constant(Initializer):
    value: float = 0.0

    def values(self, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        return np.full(shape, self.value)

    def _distribution(self, shape: tuple[int, ...]) -> tuple[str, float, float]:
        return "uniform", self.value, self.value


@dataclass
class Uniform(_Random):
    low: float = -1.0
    high: float = 1.0
    seed: int = 0

    def _distribution(self, shape: tuple[int, ...]) -> tuple[str, float, float]:
        return "uniform", self.low, self.high


@dataclass
class Normal(_Random):
    mean: float = 0.0
    std: float = 1.0
    seed: int = 0

    def _distribution(self, shape: tuple[int, ...]) -> tuple[str, float, float]:
        return "normal", self.mean, self.std


@dataclass
class Xavier(_Random):
    """Uniform or normal, with variance 2 / (fan_in + fan_out)."""

    uniform: bool = True
    fan_in: int | None = None
    fan_out: int | None = None
    seed: int = 0

    def _distribution(self, shape: tuple[int, ...]) -> tuple[str, float, float]:
        if len(shape) <= 2:
            fan_in, fan_out = (shape[0], shape[-1]) if shape else (1, 1)
        else:
            fan_in, fan_out = (size * math.prod(shape[2:]) for size in (shape[1], shape[0]))
        variance = 2 / max((self.fan_in or fan_in) + (self.fan_out or fan_out), 1)
        if self.uniform:
            return "uniform", -math.sqrt(3 * variance), math.sqrt(3 * variance)
        return "normal", 0, math.sqrt(variance)


@dataclass
class Assign(Initializer):
    """From an array."""

    value: Any

    def values(self, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        if np.shape(self.value) != shape:
            raise GeValueError(
                f"the array is {list(np.shape(self.value))}, but must be {list(shape)}"
            )
        return np.asarray(self.value)


_globals: dict[bool, Initializer | None] = {False: None, True: None}


def set_global_initializer(
    weight_init: Initializer | None, bias_init: Initializer | None = None
) -> None:
    """For parameters whose ParamAttr has none. It wins over a layer's default."""
    _globals.update({False: weight_init, True: bias_init})


def global_initializer(is_bias: bool) -> Initializer | None:
    return _globals[is_bias]
