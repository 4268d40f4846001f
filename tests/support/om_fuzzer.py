"""Runs damaged .om files, and prints how many were refused: `om_fuzzer.py FOLDER ROUNDS`.

Any exception but a GeError ends it, and so does a file that takes too much memory or time.
"""

import math
import sys
from pathlib import Path

import numpy as np
import om_nets
from air_fuzzer import NUMBERS, fuzz

import ge_emu
from ge_emu.dialect.op import REGISTRY

MOST_ELEMENTS = 2**20  # of a model that is run, since a file may honestly ask for a huge one
LAYOUTS = ["ND", "NCHW", "NHWC", "HWCN", "NC1HWC0", "FRACTAL_Z", "FRACTAL_NZ", "C1HWNCoC0"]
TYPES = [
    *("Data", "Const", "NetOutput", "Case", "Aipp", "Pooling", "Scale", "Eltwise", "SliceD"),
    *("BNInferenceD", "FullyConnection", "Conv2DTransposeD", "TransposeD", "SplitD", "Reshape"),
]
WORDS = ["conv2d", "aipp", "mat_mul", "trans_data", "fix_pipe", "add", "mul", "prelu", "leaky_relu"]


def any_net(rng):
    slopes = om_nets.fixpipe(2, 1, 1, (0.25, 0))
    nets = [om_nets.aipp_net, om_nets.gears_net, om_nets.tensorflow_net, om_nets.conv_net]
    return rng.choice([*nets, lambda: om_nets.fixpipe_net(slopes, (0.25, None))])()


def odd_port(rng, port):
    shape = tuple(rng.choice([size, size, size, *NUMBERS[:10]]) for size in port.shape)
    changes = [{"shape": shape}, {"dtype": rng.choice(list(om_nets.CODES))}]
    if len(port.shape) == 4:
        changes += [{"layout": rng.choice(LAYOUTS)}, {"shape": shape[:2], "layout": "ND"}]
    return port.as_(**rng.choice(changes))


def mutated(rng):
    """A whole file in which one op is wrong."""
    net = any_net(rng)
    op, other = rng.choices(net.ops, k=2)
    place = rng.randrange(len(op.inputs) or 1)
    kind = rng.randrange(7)
    if kind == 0 and op.attrs:
        attrs = op.attrs.get("aipp", op.attrs)
        numbers = rng.choices(NUMBERS, k=rng.randrange(1, 5))
        attrs[rng.choice(list(attrs))] = rng.choice([numbers, numbers[0], 0.5, True, "NHWC"])
    elif kind == 1:
        op.type = rng.choice([*sorted(REGISTRY), *TYPES * 8])
        op.attrs.pop("_kernelname", None)
    elif kind == 2:
        words = "_".join(rng.choices(WORDS, k=rng.choice([1, 2, 3, 20])))
        op.attrs["_kernelname"] = f"te_fused_op_{words}_{'0' * 16}"
    elif kind == 3:
        op.inputs[place : place + rng.randrange(3)] = rng.choices([other.output, None], k=1)
    elif kind == 4 and op.inputs and op.inputs[place]:
        op.inputs[place] = odd_port(rng, op.inputs[place])
    elif kind == 5 and op.output:
        op.output = odd_port(rng, op.output)
    else:
        code = next((op.code for op in net.ops if op.code), [0])
        jump = 0x40200000 | rng.choice(NUMBERS) & 0xFFFF
        place = rng.randrange(len(code))
        code[place] = rng.choice([jump, code[place] ^ 1 << rng.randrange(32)])
    return net.data()


def flipped(rng):
    net = any_net(rng)
    data = bytearray(net.data(is_new=rng.random() < 0.5))
    for _ in range(rng.randint(1, 3)):  # anywhere but in the weights
        place = rng.choice([rng.randrange(360), *[rng.randrange(len(net.weights), len(data))] * 7])
        data[place] = rng.choice([data[place] ^ 1, rng.randrange(256)])
    return bytes(data[: rng.choice([None] * 9 + [rng.randrange(len(data))])])


def is_refused(path):
    try:
        model = ge_emu.load(path)
        specs = model.example_inputs()
        if all(math.prod(spec.shape) < MOST_ELEMENTS for spec in (*specs, *model.largest_outputs)):
            feeds = {spec.name: np.ones(spec.shape, spec.dtype) for spec in specs}
            ge_emu.Session(model, threads=1).run(feeds)
    except ge_emu.GeError:
        return True
    return False


if __name__ == "__main__":
    fuzz(Path(sys.argv[1], "damaged.om"), int(sys.argv[2]), (mutated, flipped), is_refused)
