"""What pyACL costs over a Session, and whether its memory grows.

    ge-emu exec -- python benchmarks/card.py MODEL.onnx

The model has one input, which is the .npz file of the same name.
"""

import mmap
import sys
import tempfile
import warnings
from pathlib import Path

import acl
import numpy as np
import onnx.parser
from timing import interleaved

import ge_emu

FRAMES = 10_000
SMALL = """<ir_version: 8, opset_import: ["": 17]>
    g (float[1,3,224,224] x) => (float[1,3,1,1] y) { y = GlobalAveragePool(x) }"""


def frame_of(compiled, x):
    """A frame as most programs write it: it allocates, copies in, runs, copies out and frees."""
    with tempfile.TemporaryDirectory() as folder:
        compiled.save(path := f"{folder}/model.om")
        model, _ = acl.mdl.load_from_file(path)
    (result,) = compiled.outputs
    sizes = x.nbytes, result.nbytes

    def frame():
        blocks = [acl.rt.malloc(size, 0)[0] for size in sizes]
        buffers = list(map(acl.create_data_buffer, blocks, sizes))
        datasets = [acl.mdl.add_dataset_buffer(acl.mdl.create_dataset(), b)[0] for b in buffers]
        data, y = x.tobytes(), np.empty(result.shape, result.dtype)
        codes = [
            acl.rt.memcpy(blocks[0], sizes[0], acl.util.bytes_to_ptr(data), sizes[0], 1),
            acl.mdl.execute(model, *datasets),
            acl.rt.memcpy(y.ctypes.data, sizes[1], blocks[1], sizes[1], 2),
            *map(acl.mdl.destroy_dataset, datasets),
            *map(acl.destroy_data_buffer, buffers),
            *map(acl.rt.free, blocks),
        ]
        assert not any(codes)
        return y

    return model, frame


def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 2**20


def main():
    warnings.simplefilter("ignore", ge_emu.GeWarning)
    acl.init(), acl.rt.set_device(0)
    path = Path(sys.argv[1])
    ((name, x),) = np.load(path.with_suffix(".npz")).items()
    compiled = ge_emu.compile(path, soc=acl.get_soc_name(), input_shape={name: x.shape})
    (model, frame), session = frame_of(compiled, x), ge_emu.Session(compiled)
    assert frame().tobytes() == next(iter(session.run({name: x}).values())).tobytes()
    ours, plain = interleaved(frame, lambda: session.run({name: x}), rounds=201)
    print(f"{path.stem}: a frame takes {ours / plain:.3f} times Session.run")
    acl.mdl.unload(model)

    x = np.random.default_rng(0).random((1, 3, 224, 224), np.float32)
    model, frame = frame_of(ge_emu.compile(onnx.parser.parse_model(SMALL), soc=compiled.soc), x)
    sizes = []
    for count in range(1, FRAMES + 1):
        frame()
        sizes += [f"{resident_mib():.1f}"] * (count % 2000 == 0 or count == 100)
    print(f"MiB after 100 frames, and after each 2000 up to {FRAMES}:", *sizes)
    acl.mdl.unload(model)


if __name__ == "__main__":
    main()
