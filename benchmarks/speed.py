"""Emulated fp16 time over onnxruntime's fp32 time, interleaved in one run.

    python benchmarks/speed.py MODEL.onnx... [--threads 1 2]

Each model's input is the .npz file of the same name. onnxruntime has all its optimisations on.
Each time is the median over the rounds. Set GE_EMU_ISA=avx2 to time that path of ours.
"""

import argparse
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
from timing import interleaved

import ge_emu

# isort: split
import onnxruntime  # after ge_emu, which turns its telemetry off


def openvino_run(path: Path, feeds: dict, threads: int) -> Callable[[], object]:
    import openvino

    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda: request.infer(feeds)


def measure(path: Path, model: ge_emu.CompiledModel, threads: int, arguments) -> str:
    feeds = dict(np.load(path.with_suffix(".npz")))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    # Both stop their workers after a run. Otherwise each would spin through the other's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    peer, ours = onnxruntime.InferenceSession(path, options), ge_emu.Session(model, threads=threads)
    runs = [lambda: ours.run(feeds), lambda: peer.run(None, feeds)]
    runs += [openvino_run(path, feeds, threads)] if arguments.openvino else []
    emulated, plain, *other = interleaved(*runs, rounds=arguments.rounds)
    cells = [f"{1000 * emulated:.1f}", f"{1000 * plain:.1f}", f"{emulated / plain:.2f}"]
    cells += [f"{other[0] / plain:.2f}" if other else ""]
    return f"| {path.stem} | {threads} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--openvino", action="store_true", help="time its fp32 too")
    parser.add_argument("--soc", default="Ascend310P3")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ge_emu.GeWarning)
    print("| Model | Threads | ge-emu, ms | onnxruntime, ms | Ratio | OpenVINO's ratio |")
    print("| --- | --- | --- | --- | --- | --- |")
    for path in arguments.models:
        model = ge_emu.compile(path, soc=arguments.soc)
        for threads in arguments.threads:
            print(measure(path, model, threads, arguments), flush=True)


if __name__ == "__main__":
    main()
