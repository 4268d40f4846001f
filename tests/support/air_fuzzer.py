"""Checks damaged AIR files, and prints how many were refused: `air_fuzzer.py FOLDER ROUNDS`.

Any exception but a GeError ends it, and so does a file that takes too much memory or time.
"""

import os
import random
import resource
import signal
import sys
import warnings
from pathlib import Path

import numpy as np
from air_files import Type, classifier, descriptor

import ge_emu
from ge_emu.dialect.op import REGISTRY

MEMORY_BYTES = 2**31
CPU_SECONDS = 5  # for one file
NUMBERS = [0, 1, -1, -2, 2, 3, 17, 2**16, -(2**31), 2**31, 2**62, -(2**63)]
OTHER_TYPES = ["Data", "RefData", "Const", "FileConstant", "NetOutput", "NoOp", ""]


def odd_value(rng):
    numbers = rng.choices(NUMBERS, k=rng.randrange(5))
    number = rng.choice(NUMBERS)
    arrays = [np.array(numbers, np.int64), np.array(number), np.ones((2, 0), np.float32)]
    return rng.choice([number, numbers, Type(number), 0.5, True, "NHWC", ["a"], *arrays])


def mutated(rng):
    """A whole message in which one op is wrong."""
    air = classifier(rng.choice([2, -1]))
    op, other = rng.choices(air.ops, k=2)
    _, _, reads, attrs, _, _ = op
    kind = rng.randrange(8)
    if kind < 3 and attrs:
        name = rng.choice(list(attrs))
        if isinstance(attrs[name], list) and kind:
            attrs[name][rng.randrange(len(attrs[name]))] = rng.choice(NUMBERS)
        else:
            attrs[name] = odd_value(rng)
    elif kind == 3:
        op[1] = rng.choice([*sorted(REGISTRY), *OTHER_TYPES * 4])
        attrs.clear()
    elif kind == 4 and reads:
        reads[rng.randrange(len(reads))] = rng.choice(["", f"{other[0]}:{rng.choice(NUMBERS)}"])
    elif kind == 5:
        reads[rng.randrange(len(reads) + 1) :] = [f"{other[0]}:0"] * rng.randrange(3)
    elif kind == 6:
        op[4] = rng.choices(["NHWC", "NCHW", "HWCN", "NDHWC", "ND", "NC1HWC0"], k=3)
    else:
        shape = [rng.choice([size, size, *NUMBERS[:8]]) for size in (2, 3, 8, 8)]
        air.ops[0][5] = descriptor(shape[: rng.choice([1, 4, 4])], rng.choice(["float32", "int32"]))
    return air.to_bytes()


def flipped(rng):
    data = bytearray(classifier().to_bytes())
    for _ in range(rng.randint(1, 3)):
        data[rng.randrange(len(data))] = rng.randrange(256)
    return bytes(data[: rng.choice([None] * 9 + [rng.randrange(len(data))])])


def is_refused(path):
    try:
        ge_emu.inspect(path)
        return not ge_emu.check(path).passed
    except ge_emu.GeError:
        return True


def fuzz(path, rounds, damages, is_refused):
    """Print how many damaged files are refused. One that ends the run is left at `path`."""
    warnings.simplefilter("ignore")
    os.environ.pop("GE_EMU_VERIFY", None)  # it would blame our passes for the damage
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    refused = 0
    for seed in range(rounds):
        for damage in damages:
            path.write_bytes(damage(random.Random(seed)))
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # which ends the process
            refused += is_refused(path)
    print(refused)


if __name__ == "__main__":
    fuzz(Path(sys.argv[1], "damaged.air"), int(sys.argv[2]), (mutated, flipped), is_refused)
