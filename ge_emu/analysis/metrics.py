"""The accuracy metrics of msit, Ascend's comparison tool, and its thresholds."""

import math
from collections.abc import Mapping
from dataclasses import astuple, dataclass, fields
from numbers import Real
from typing import Any

import numpy as np

from ge_emu.base.errors import GeError, unknown_name

FP16_MAX, FP16_SMALLEST_NORMAL = 65504.0, 2.0**-14
_FLOAT64_EPSILON, _FLOAT32_EPSILON = 2.0**-52, 2.0**-23


@dataclass(frozen=True)
class Metrics:
    """Of a tensor against its reference. All are NaN if the two cannot be compared."""

    cosine: float
    max_absolute_error: float
    accumulated_relative_error: float
    relative_distance: float
    kl_divergence: float
    mean_absolute_error: float
    rmse: float
    max_relative_error: float
    mean_relative_error: float
    # The same, counting only elements whose reference does not underflow fp16.
    mean_relative_error_in_range: float
    mean: float
    std: float
    reference_mean: float
    reference_std: float


INCOMPARABLE = Metrics(*[math.nan] * len(fields(Metrics)))


@dataclass(frozen=True)
class Thresholds:
    cosine: float = 0.99
    relative_distance: float = 0.05
    kl_divergence: float = 0.005
    rmse: float = 1.0
    mean_relative_error: float = 1.0

    @classmethod
    def of(cls, changes: Mapping[str, float] | None) -> "Thresholds":
        names = [field.name for field in fields(cls)]
        if not isinstance(changes, Mapping | None):
            raise GeError(f"thresholds is a dict, such as {{'cosine': 0.999}}, not {changes!r}")
        for name, limit in (changes or {}).items():
            if name not in names:
                raise unknown_name("threshold", name, names)
            if not isinstance(limit, Real) or not (
                limit < 1 if name == "cosine" else float(limit) > 0
            ):
                raise GeError(f"no result can meet the threshold {name}={limit!r}")
        return cls(**(changes or {}))

    def _measured(self, metrics: Metrics) -> list[float]:
        m = metrics
        # msit calls any distance from an all-zero reference 0, which would pass a wrong scalar.
        is_zero = m.reference_mean == m.reference_std == 0
        is_off = is_zero and m.max_absolute_error >= FP16_SMALLEST_NORMAL
        return [
            m.cosine,
            math.inf if is_off else m.relative_distance,
            m.kl_divergence,
            m.rmse,
            m.mean_relative_error_in_range,
        ]

    def _shares(self, metrics: Metrics) -> list[float]:
        (cosine, *errors), (least, *limits) = self._measured(metrics), astuple(self)
        shares = [(1 - cosine) / (1 - least), *(e / limit for e, limit in zip(errors, limits))]
        return [math.inf if math.isnan(share) else share for share in shares]

    def usage(self, metrics: Metrics) -> float:
        """The largest share of its allowance that any metric takes. Under 1 passes."""
        return max(self._shares(metrics))

    def misses(self, metrics: Metrics) -> list[str]:
        entries = zip(fields(self), self._measured(metrics), astuple(self), self._shares(metrics))
        return [
            f"{field.name} {value:.4g} is not "
            f"{'above' if field.name == 'cosine' else 'below'} {limit:g}"
            for field, value, limit, share in entries
            if share >= 1
        ]


def _numbers(result: Any) -> np.ndarray:
    if isinstance(result, dict):
        result = list(result.values())
    if result is None or isinstance(result, list):  # an optional or a sequence
        return np.concatenate([np.zeros(0), *map(_numbers, result or ())])
    return np.asarray(result, np.float64).ravel()


def comparable(got: Any, reference: Any) -> tuple[np.ndarray, np.ndarray] | None:
    """Flat float64 pairs, less those where fp32 gives NaN, or an Inf that the chip matches."""
    if isinstance(got, np.ndarray) and got.shape != reference.shape:
        return None
    if isinstance(got, np.ndarray) and got.dtype == object:
        got, reference = got == reference, np.ones(got.shape)
    x, y = _numbers(got), _numbers(reference)
    if x.size != y.size:
        return None
    if not np.isfinite(y.sum()):
        kept = ~(np.isnan(y) | np.isinf(y) & (x * np.sign(y) >= FP16_MAX))
        return x[kept], y[kept]
    return x, y


def relative_distance(got: Any, reference: Any) -> float:
    """Unlike msit's, it is not 0 just because the reference is; and NaN counts as infinite."""
    with np.errstate(all="ignore"):
        pair = comparable(got, reference)
        if pair is None:
            return math.inf
        gap = np.linalg.norm(pair[0] - pair[1])
        distance = float(gap / np.linalg.norm(pair[1])) if gap else 0.0
    return math.inf if math.isnan(distance) else distance


def _distribution(values: np.ndarray) -> np.ndarray:
    low, high = values.min(), values.max()
    scaled = np.maximum(values if low == high else (values - low) / (high - low), _FLOAT32_EPSILON)
    return np.divide(scaled, scaled.sum(), out=scaled)


def measure(got: Any, reference: Any) -> Metrics:
    with np.errstate(all="ignore"):
        pair = comparable(got, reference)
        if pair is None:
            return INCOMPARABLE
        x, y = pair if pair[0].size else (np.zeros(1), np.zeros(1))
        gap, size = np.abs(x - y), np.abs(y)
        relative = np.divide(gap, size, out=np.zeros_like(gap), where=size > _FLOAT64_EPSILON)
        x_norm, y_norm, gap_norm = (np.sqrt(values @ values) for values in (x, y, gap))
        is_scalar = np.ndim(got) == 0 if isinstance(got, np.ndarray) else False
        cosine = (
            1.0 if is_scalar or x_norm == y_norm == 0 else np.minimum(x @ y / (x_norm * y_norm), 1)
        )
        p, q = _distribution(x), _distribution(y)
        values = (
            cosine,
            gap.max(),
            relative.sum(),
            gap_norm / y_norm if y_norm else 0.0,
            p @ np.log(p / q),
            gap.mean(),
            gap_norm / math.sqrt(gap.size),
            relative.max(),
            relative.mean(),
            relative @ (size >= FP16_SMALLEST_NORMAL) / gap.size,
            *(statistic for tensor in (x, y) for statistic in (tensor.mean(), tensor.std())),
        )
    return Metrics(*map(float, values))
