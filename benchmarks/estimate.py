"""The time estimate for Ascend310P3 beside each time that Huawei has published.

    python benchmarks/estimate.py FOLDER

FOLDER is what published_models.py wrote. The times are from Ascend/ModelZoo-PyTorch.
"""

import sys
import tempfile
from pathlib import Path

import ge_emu

IMAGE, TOKENS = "x:{0},3,224,224", "ids:{0},512;mask:{0},512;types:{0},512"
# The model, its inputs, the batch, and samples a second.
PUBLISHED = [
    ("resnet50", IMAGE, 64, 4250),
    ("vgg16", IMAGE, 16, 1424),
    ("mobilenet_v2", IMAGE, 4, 7072),
    ("inception_v3", "x:{0},3,299,299", 8, 2388),
    ("bert_base", TOKENS, 1, 177.81),
    ("bert_base", TOKENS, 4, 221.81),
    ("bert_base", TOKENS, 8, 218.12),
    ("bert_base", TOKENS, 64, 211.73),
]


def main(folder, scratch):
    (aipp := scratch / "aipp.cfg").write_text(
        "aipp_op { aipp_mode: static input_format: RGB888_U8 }"
    )
    print("| Model | Batch | Published, ms | Estimate, ms | Ratio |")
    print("| --- | --- | --- | --- | --- |")
    for name, shapes, batch, rate in PUBLISHED:
        # Only this one's recipe is known to use AIPP and small channels.
        recipe = (
            {"insert_op_conf": aipp, "enable_small_channel": True} if name == "resnet50" else {}
        )
        model = ge_emu.compile(folder / f"{name}.onnx", input_shape=shapes.format(batch), **recipe)
        ours, theirs = sum(k.microseconds for k in model.kernels) / 1000, 1000 * batch / rate
        print(f"| {name} | {batch} | {theirs:.2f} | {ours:.2f} | {ours / theirs:.2f} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(scratch))
