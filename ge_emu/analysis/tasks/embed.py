"""Embeddings: whether each points the same way, and keeps its neighbours."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ge_emu.analysis.tasks.base import Bar, Task, Totals, Trial


@dataclass(frozen=True)
class Embed(Task):
    name = "embed"
    bars = {"min_cosine": Bar(0.99, True), "neighbour_overlap": Bar(0.9, True)}
    neighbours: int = 10

    @staticmethod
    def _vectors(result: np.ndarray, mask: Any) -> np.ndarray:
        """Of length 1. Vectors for each token are averaged over those that the mask shows."""
        if result.ndim == 3:
            shown = mask if np.shape(mask) == result.shape[:2] else np.ones(result.shape[:2])
            result = np.where(shown[..., None] != 0, result, 0).sum(1, np.float64)
        rows = result.reshape(len(result) if result.ndim > 1 else 1, -1).astype(np.float64)
        with np.errstate(all="ignore"):
            return np.nan_to_num(rows / np.sqrt(np.square(rows).sum(1, keepdims=True)))

    def observe(self, trial: Trial) -> Totals:
        if not self.own_output(trial.want).size:
            return Totals()
        mask = trial.feeds.get("attention_mask")
        want, got = (self._vectors(side, mask) for side in self.both(trial))
        want, got = want[want.any(1)], got[want.any(1)]
        cosines = (want * got).sum(1)
        return Totals(
            {"count": len(cosines), "cosine": float(cosines.sum())},
            lows={"cosine": float(cosines.min())} if len(cosines) else {},
            rows=list(np.stack([want, got], 1).astype(np.float32)),
        )

    def _overlap(self, rows: list[np.ndarray]) -> float | None:
        count = min(self.neighbours, (len(rows) - 1) // 2)
        if count < 1 or len({row.shape for row in rows}) > 1:
            return None

        def nearest(vectors: np.ndarray, row: int) -> set[int]:
            likeness = np.einsum("ij,j", vectors, vectors[row])
            likeness[row] = -np.inf
            return set(np.argsort(-likeness, kind="stable")[:count].tolist())

        want, got = np.stack(rows, 1)
        shared = (len(nearest(want, row) & nearest(got, row)) for row in range(len(rows)))
        return sum(shared) / (count * len(rows))

    def figures(self, totals: Totals) -> dict[str, Any]:
        return {
            "mean_cosine": totals.mean("cosine"),
            "min_cosine": totals.lows.get("cosine"),
            "neighbour_overlap": self._overlap(totals.rows),
        }
