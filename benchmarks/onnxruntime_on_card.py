"""A run under `exec --onnxruntime`, against `Session.run` of the same model.

    python benchmarks/onnxruntime_on_card.py MODEL.onnx [OTHER_PYTHON]

OTHER_PYTHON has onnxruntime and no ge-emu. Open sizes are taken as 1. The sides take turns, with
one thread each, and the ratio is the median over those pairs.
"""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

import ge_emu
from ge_emu.runtime.feeds import random_feeds

ROUNDS = 60
# For each line of input, it prints the seconds of one run, after another that warms the caches.
PROGRAM = """
import sys, time, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(sys.argv[1], options)
assert session.get_providers()[0] == "CANNExecutionProvider"
feeds = dict(numpy.load(sys.argv[2]))
for _ in sys.stdin:
    session.run(None, feeds)
    start = time.perf_counter()
    session.run(None, feeds)
    print(time.perf_counter() - start, flush=True)
"""


def with_fixed_sizes(spec):
    return replace(spec, shape=tuple(size if isinstance(size, int) else 1 for size in spec.shape))


def main(model, *other_pythons):
    compiled = ge_emu.compile(model)
    session = ge_emu.Session(compiled, threads=1)
    feeds = random_feeds(list(map(with_fixed_sizes, compiled.inputs)), seed=0)

    def time_session():
        session.run(feeds)
        start = time.perf_counter()
        session.run(feeds)
        return time.perf_counter() - start

    for python in (sys.executable, *other_pythons):
        with contextlib.ExitStack() as stack:
            inputs = Path(stack.enter_context(tempfile.TemporaryDirectory()), "inputs.npz")
            np.savez(inputs, **feeds)
            stack.enter_context(ge_emu.VirtualCard(onnxruntime=True))
            command = [python, "-c", PROGRAM, model, inputs]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            program = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
            pairs = []
            for _ in range(ROUNDS):
                print(file=program.stdin, flush=True)
                pairs.append((float(program.stdout.readline()), time_session()))
        on_card, plain = (1000 * statistics.median(times) for times in zip(*pairs))
        ratio = statistics.median(first / second for first, second in pairs)
        print(f"{python}: {on_card:.3f} ms, Session.run {plain:.3f} ms, ratio {ratio:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
