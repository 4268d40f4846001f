"""Timing that a noisy machine cannot tilt."""

import statistics
import time


def interleaved(*runs, rounds=7):
    """The median seconds of each. They take turns, after one run each to warm up."""
    times = [[] for _ in runs]
    for _ in range(rounds + 1):
        for run, own in zip(runs, times):
            time.sleep(0.005)  # for the last one's workers to stop spinning
            start = time.perf_counter()
            run()
            own.append(time.perf_counter() - start)
    return [statistics.median(own[1:]) for own in times]
