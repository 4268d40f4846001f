"""The default verdict on one tensor. docs/accuracy.md gives the reason for each limit."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ge_emu.analysis.verdict.checks import Check
from ge_emu.analysis.verdict.metrics import FP16_SMALLEST_NORMAL, Pair, peak_of, relative_distance
from ge_emu.analysis.verdict.parts import IDS, ROUNDED, Judged
from ge_emu.analysis.verdict.sums import squares_of

_DISTANCE, _PART_DISTANCE, _RUIN = 0.05, 0.1, 0.25
_IDS, _FOREGROUND = 0.01, 0.05
_FEW = 8  # elements, below which one that is near zero by chance would decide
_LEAST_LEAD = 0.02
_MASK = 5000
_ERROR = "the relative error"


@dataclass
class Closeness:
    """Over one input or over many. Merging gives the same, however the inputs are split."""

    subject: str
    worst: dict[str, Check] = field(default_factory=dict)  # by figure
    compared: int = 0  # elements
    not_finite: int = 0  # in the reference: NaN and +Inf. -Inf is how masks are written
    # Summed over the inputs. By figure: the ids that differ, all that count, and the limit.
    shares: dict[str, tuple[int, int, float]] = field(default_factory=dict)
    squares: float = 0.0  # of the reference
    widest_gap: float = 0.0  # the root mean square, on the worst input
    most_elements: int = 0

    def merge(self, other: "Closeness") -> None:
        for check in other.worst.values():
            self._keep(check)
        for figure, (differing, count, limit) in other.shares.items():
            before = self.shares.get(figure, (0, 0))
            self.shares[figure] = before[0] + differing, before[1] + count, limit
        self.compared += other.compared
        self.not_finite += other.not_finite
        self.squares += other.squares
        self.widest_gap = max(self.widest_gap, other.widest_gap)
        self.most_elements = max(self.most_elements, other.most_elements)

    def _keep(self, check: Check) -> None:
        if check.figure not in self.worst or check.usage > self.worst[check.figure].usage:
            self.worst[check.figure] = check

    def note(self, figure: str, value: float, limit: float) -> None:
        self._keep(Check(self.subject, figure, float(value), float(limit)))

    @property
    def checks(self) -> list[Check]:
        checks = dict(self.worst)
        if _ERROR in checks and self.most_elements < _FEW and self.squares:
            # A few numbers may be near zero on one input. All the inputs show their scale.
            error, pooled = (
                checks[_ERROR],
                self.widest_gap / math.sqrt(self.squares / self.compared),
            )
            checks[_ERROR] = Check(self.subject, _ERROR, min(error.value, pooled), error.limit)
        shares = self.shares.items()
        return [
            *checks.values(),
            *(
                Check(self.subject, name, off / count, limit)
                for name, (off, count, limit) in shares
                if count
            ),
        ]


def closeness(judged: Judged, got: Any, want: Any) -> Closeness:
    result = Closeness(judged.subject)
    if isinstance(want, list) and isinstance(got, list) and len(got) == len(want):
        for own, wanted in zip(got, want):  # a sequence's tensors need not share a scale
            is_ids = isinstance(wanted, np.ndarray) and wanted.dtype.kind in "iubO"
            result.merge(closeness(replace(judged, kind=IDS) if is_ids else judged, own, wanted))
        return result
    if isinstance(got, np.ndarray) and got.dtype.kind in "iu" and want.dtype.kind == "f":
        judged = replace(judged, kind=ROUNDED)  # by output_type
    if judged.is_in_branch and not (np.size(got) and np.size(want)):
        return result  # if rounding chose another branch, the output itself shows the harm
    pair = Pair.of(got, want)
    if pair is None:
        result.note("the difference in shape", math.inf, 0)
        return result
    left_out = 0 if pair.left_out is None else np.count_nonzero(pair.left_out)
    result.compared = result.most_elements = pair.want.size - int(left_out)
    if isinstance(want, np.ndarray) and pair.want.dtype == np.float64 and want.dtype.kind == "f":
        result.not_finite = int(np.count_nonzero(~(want < np.inf)))
    if judged.kind == IDS and result.compared:
        is_plain = isinstance(want, np.ndarray) and want.dtype.kind in "iub"  # float64 would round
        _judge_ids(result, *((got, want) if is_plain else (pair.got, pair.want)))
    elif result.compared and _is_mask(pair):
        _judge_ids(result, np.where(_is_near(pair), pair.want, pair.got), pair.want)
    elif result.compared:
        with np.errstate(all="ignore"):
            _judge_numbers(result, pair, judged)
            _judge_unmasked(result, pair)
    return result


def _is_mask(pair: Pair) -> bool:
    """Whether each side holds just two values, however the graph came by them."""
    sides = list(zip((pair.got.ravel(), pair.want.ravel()), pair.squares.ranges))
    return (
        pair.want.size >= 8 * _FEW
        and any(low < high for _, (low, high) in sides)
        and all(
            ((x[:count] == low) | (x[:count] == high)).all()
            for count in (8 * _FEW, None)
            for x, (low, high) in sides
        )
    )


def _is_near(pair: Pair) -> np.ndarray:
    allowed = np.maximum(_DISTANCE * np.abs(pair.want), FP16_SMALLEST_NORMAL)
    return np.abs(pair.got - pair.want) <= allowed


def _judge_unmasked(result: Closeness, pair: Pair) -> None:
    """Large negative numbers that hide some scores would drown the error of the others."""
    low, high = pair.squares.ranges[1]
    if low > -_MASK or high > -low / 16:
        return
    is_shown = pair.want > low / 16
    if np.count_nonzero(is_shown) >= _FEW and (is_shown | (pair.want < low / 2)).all():
        got, want = pair.got[is_shown], pair.want[is_shown]
        if peak_of(want) >= FP16_SMALLEST_NORMAL:
            error = relative_distance(got, want)
            result.note("the relative error of what is not masked", error, _PART_DISTANCE)


def _judge_ids(result: Closeness, got: np.ndarray, want: np.ndarray) -> None:
    differing = int(np.count_nonzero(got != want))
    result.shares["the share of ids that differ"] = differing, want.size, _IDS
    if want.size < 8 * _FEW:
        return
    values, counts = np.unique(want, return_counts=True)
    background = values[counts.argmax()]
    foreground = int(np.count_nonzero((got != background) | (want != background)))
    result.shares["the share of the foreground that differs"] = differing, foreground, _FOREGROUND
    if foreground >= 8 * _FEW:
        result.note("the share that differs on one input", differing / foreground, _RUIN)


def _judge_numbers(result: Closeness, pair: Pair, judged: Judged) -> None:
    got, want = np.atleast_1d(pair.got.squeeze(), pair.want.squeeze())
    gap, size = np.abs(got - want), np.abs(want)
    peak = peak_of(pair.squares.ranges[1])
    # What is below it is as good as zero, unless a wide distribution is made of nothing else.
    is_spread = peak < 16 * FP16_SMALLEST_NORMAL and np.allclose(want.sum(-1), 1, atol=0.01)
    gap *= np.maximum(np.abs(got), size) >= (peak / 16 if is_spread else FP16_SMALLEST_NORMAL)
    if judged.kind == ROUNDED:
        gap *= gap > 1
    widest, gap_squares = float(gap.max()), squares_of(gap)
    limit = _PART_DISTANCE if judged.is_part else _DISTANCE
    if not math.isfinite(widest):
        result.widest_gap = math.inf
        result.note(_ERROR, math.inf, limit)
        return
    result.squares, result.widest_gap = (
        float(pair.squares.want),
        math.sqrt(gap_squares / result.compared),
    )
    result.note(_ERROR, np.sqrt(np.divide(gap_squares, result.squares)) if widest else 0, limit)
    if not (widest and peak):
        return
    if result.compared >= _FEW:
        result.note("the largest error over the largest value", widest / peak, _RUIN)
    for error in _ruined_slices(gap, size):
        result.note("the relative error of one row or channel", error, _RUIN)
    if 2 * widest > _LEAST_LEAD * peak:
        for lead, allowed in _lost_leads(got, want, peak):
            result.note("the drop of its top value against another", lead, allowed)


def _ruined_slices(gap: np.ndarray, size: np.ndarray) -> Iterator[float]:
    """Along each axis: of those whose error stands out from the others', and that are not idle."""
    axes = list(range(gap.ndim))
    for axis, length in enumerate(gap.shape):
        if length < 2 or gap.size // length < _FEW:
            continue
        errors, sizes = (np.einsum(x, axes, x, axes, [axis]).astype(float) for x in (gap, size))
        others = (errors.sum() - errors) / (length - 1)
        relative = np.sqrt(np.where((errors > 9 * others) & (sizes > 0), errors / sizes, 0))
        for index in np.argsort(-relative)[:16]:
            if relative[index] < _RUIN / 25:
                break
            active = np.count_nonzero(size.take(index, axis) >= FP16_SMALLEST_NORMAL)
            if active >= max(_FEW, gap.size // length // 2):
                yield relative[index]
                break


def _lost_leads(got: np.ndarray, want: np.ndarray, peak: float) -> Iterator[tuple[float, float]]:
    """For rows whose largest value moves: its lead, and what the rest of the row's noise explains.

    Rounding costs large values no greater a share than small ones. An overflow does.
    """
    got, want = (x.reshape(-1, x.shape[-1]) for x in (got, want))
    rows, picked, best = np.arange(len(want)), got.argmax(1), want.argmax(1)
    leads = (want[rows, best] - want[rows, picked]) / peak
    for row in np.argsort(-leads)[:16]:
        if leads[row] < _LEAST_LEAD / 2:
            break
        counted = np.abs(want[row]) >= FP16_SMALLEST_NORMAL
        counted[[picked[row], best[row]]] = False
        noise = np.abs(got[row, counted] / want[row, counted] - 1)
        yield leads[row], max(_LEAST_LEAD, 30 * np.median(noise)) if len(noise) else _RUIN
