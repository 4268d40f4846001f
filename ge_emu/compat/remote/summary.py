"""The times that ais_bench's scripts collect and report.

Scripts change its lists in place, so it runs in the program's own process.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Sequence

import numpy as np

HOST_TIMES = "host times of the emulator, which say nothing of a card's"


def _statistics(times: Sequence[float]) -> dict[str, float]:
    values = list(times) or [0.0]
    median, percentile_99 = np.percentile(values, [50, 99]).tolist()
    return {
        "min": min(values),
        "max": max(values),
        "mean": sum(values) / len(values),
        "median": median,
        "percentile(99%)": percentile_99,
        "count": len(times),
    }


class TimeSummary:
    """Lists of times that a script fills in, and their statistics in ais_bench's form."""

    def __init__(self) -> None:
        self.infodict: dict[str, Any] = {"measured_on": HOST_TIMES, "filesinfo": {}}
        self.reset()

    def reset(self) -> None:
        self.npu_compute_time_list: list[float] = []
        self.h2d_latency_list: list[float] = []
        self.d2h_latency_list: list[float] = []

    def add_args(self, args: Sequence[str]) -> None:
        self.infodict["args"] = list(args)

    def lines(self, batchsize: float) -> list[str]:
        """Put the statistics into `infodict`, and return the lines that show them."""
        times = _statistics(self.npu_compute_time_list)
        throughput = 1000 * batchsize / times["mean"] if times["mean"] else 0.0
        statistics = {
            "NPU_compute_time": times,
            "throughput": throughput,
            "H2D_latency": _statistics(self.h2d_latency_list),
            "D2H_latency": _statistics(self.d2h_latency_list),
            "npu_compute_time_list": list(self.npu_compute_time_list),
        }
        self.infodict.update(statistics)
        return [
            f"These are {HOST_TIMES}.",
            "NPU_compute_time (ms): " + ", ".join(f"{k} = {v:.6g}" for k, v in times.items()),
            f"throughput 1000*batchsize.mean({batchsize:g})/NPU_compute_time.mean"
            f"({times['mean']:.6g}): {throughput:.6g}",
        ]

    def report(
        self,
        batchsize: float,
        output_prefix: str | None = None,
        display_all_summary: bool = False,
        multi_threads: bool = False,
    ) -> None:
        """Print the statistics and, given a prefix, write them to PREFIX_summary.json."""
        print(*self.lines(batchsize), sep="\n")
        if output_prefix is not None:
            self._write(f"{output_prefix}_summary.json", json.dumps(self.infodict, indent=4) + "\n")

    def _write(self, path: str, text: str) -> None:
        Path(path).write_text(text, encoding="utf-8")
