"""What a frame from C costs over a Session, and how long the first call takes.

    ge-emu exec -- python benchmarks/card_from_c.py MODEL.onnx

The model has one input, which is the .npz file of the same name.
"""

import ctypes
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from timing import interleaved

import ge_emu


def main(path, folder):
    warnings.simplefilter("ignore", ge_emu.GeWarning)
    source = Path(__file__).with_suffix(".c")
    line = ["cc", "-O2", "-shared", "-fPIC", source, "-lascendcl", "-o", folder / "frame.so"]
    subprocess.run(line, check=True)
    program = ctypes.CDLL(folder / "frame.so")
    program.create.restype = ctypes.c_void_p
    program.aclrtGetSocName.restype = ctypes.c_char_p
    started = time.perf_counter()
    program.start()
    print(f"the first call takes {time.perf_counter() - started:.2f} s")

    ((name, x),) = np.load(path.with_suffix(".npz")).items()
    soc = program.aclrtGetSocName().decode()
    compiled = ge_emu.compile(path, soc=soc, input_shape={name: x.shape})
    compiled.save(folder / "model.om")
    program.load(bytes(folder / "model.om"))
    session = ge_emu.Session(compiled)
    (expected,) = session.run({name: x}).values()
    y = np.empty_like(expected)
    sizes = [ctypes.c_size_t(array.nbytes) for array in (x, y)]

    def create():
        return [ctypes.c_void_p(program.create(size)) for size in sizes]

    def execute(datasets):
        program.execute(*datasets, x.ctypes, sizes[0], y.ctypes, sizes[1])

    def frame(datasets):
        execute(datasets)
        for dataset in datasets:
            program.destroy(dataset)

    kept = create()
    runs = lambda: session.run({name: x}), lambda: execute(kept), lambda: frame(create())
    plain, copied, whole = interleaved(*runs, rounds=201)
    assert y.tobytes() == expected.tobytes()
    print(f"{path.stem}: Session.run takes {1000 * plain:.1f} ms")
    print(f"aclmdlExecute and both copies take {copied / plain:.3f} times that")
    print(f"with allocating and freeing too, {whole / plain:.3f}")
    frame(kept)
    program.unload()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(scratch))
