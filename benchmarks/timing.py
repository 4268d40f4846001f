"""Timing that a noisy machine cannot tilt."""

import statistics
import time


def interleaved(*runs, rounds=7, most_seconds=None):
    """The median seconds of each. They take turns, after one run each to warm up."""
    times = [[] for _ in runs]
    for done in range(rounds + 1):
        if most_seconds and done > 3 and sum(map(sum, times)) > most_seconds:
            break
        for run, own in zip(runs, times):
            time.sleep(0.005)  # for the last one's workers to stop spinning
            start = time.perf_counter()
            run()
            own.append(time.perf_counter() - start)
    return [statistics.median(own[1:]) for own in times]
