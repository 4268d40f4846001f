"""Emulated fp16 time over onnxruntime's fp32 time, interleaved in one run.

    python benchmarks/speed.py MODEL.onnx... [--threads 1 2]

Each model's input is the .npz file of the same name. onnxruntime has all its optimisations on.
The ratio is the median over the rounds, each of which times one run of both.
"""

import argparse
import statistics
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime

import ge_emu


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def measure(path: Path, model: ge_emu.CompiledModel, threads: int, rounds: int) -> str:
    feeds = dict(np.load(path.with_suffix(".npz")))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    # Both stop their workers after a run. Otherwise each would spin through the other's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    peer, ours = onnxruntime.InferenceSession(path, options), ge_emu.Session(model, threads=threads)
    warm_up = 3
    pairs = [
        (seconds(lambda: ours.run(feeds)), seconds(lambda: peer.run(None, feeds)))
        for _ in range(warm_up + rounds)
    ][warm_up:]
    low, ratio, high = statistics.quantiles((a / b for a, b in pairs), n=4)
    emulated, plain = (1000 * statistics.median(side) for side in zip(*pairs))
    times = f"{emulated:.1f} | {plain:.1f}"
    return f"| {path.stem} | {threads} | {times} | {ratio:.2f} | {low:.2f} to {high:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--soc", default="Ascend310P3")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ge_emu.GeWarning)
    print("| Model | Threads | ge-emu, ms | onnxruntime, ms | Ratio | Middle half |")
    print("| --- | --- | --- | --- | --- | --- |")
    for path in arguments.models:
        model = ge_emu.compile(path, soc=arguments.soc)
        for threads in arguments.threads:
            print(measure(path, model, threads, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
