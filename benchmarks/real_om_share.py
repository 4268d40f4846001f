"""Measures the share of real .om files that run, and their distance from our compile.

    python benchmarks/real_om_share.py FOLDER

FOLDER holds other people's files, under the names below. A file that is not there is left out.
Each is run on one random input. The distance is the largest relative one of an output, from
ge-emu's compile of the public ONNX for the same chip. It exits with 1 if fewer than 80% run, or if
a distance is over 0.003.

| File | From |
| --- | --- |
| a3c.om, a3c_older.om | Ascend/modelzoo at 55948bda and at 7761bb22, a3c_pong_model.om |
| modelbox.om | modelbox-ai/modelbox at f0bce5a0, 2d_2048_w_stage1_pad0.om |
| minifasnet.om, vanilla.om | zhangjunhui6/face-recognition-entrance-guard at f2286213, in model/ |
| vanilla_batch4.om | niuiic/face_recognition at 02899563, model/vanillacnn.om |
| landmark68.om | huaweicloud/HiLens-Lab at 47e20dfc, landmark68_template_model.om |
| mylenet.om | Ascend-Huawei/AscendAIChipArchitectureAndProgramming at c214761b |
| vae.om, ddnet.om | Ascend/ModelZoo-TensorFlow at 049abe40, hh_om.om, and at e73e0a09, out.om |
| gemm.om | Saidbek7/Ascend_gemm at d3bafa04, in run/out/op_models/ |
| lanenet_310B4.om, lanenet.onnx | a-ircle/atlas200i-line-tracking-car at 9fb53857, in weights/ |
| {head,127,255}_310.om | fairysli/Nanotrack_Atlas at 44300b0a, Nanotrack_{head,T,X}.om |
| {head,127,255}_310B4.om | HelloChang1/Nanotrack_Atlas200I_Inference at 1b228761, in model/ |
| nanotrack_{head,backbone}.onnx | HonglinChu/SiamTrackers at 248663fd, in nanotrackv3/ |
| {head,127,255}_ss928.{om,onnx} | DragonGongY/nanotrack_hisi_ss928 at 57fcf560, in weights/ |
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import onnx

import ge_emu

LEAST_SHARE = 0.8
MOST_DISTANCE = 0.003
WITHOUT_ONNX = (
    *("a3c", "a3c_older", "modelbox", "minifasnet", "vanilla", "vanilla_batch4"),
    *("landmark68", "mylenet", "vae", "ddnet", "gemm"),
)
SOURCES: dict[str, str | None] = {
    **dict.fromkeys(WITHOUT_ONNX),
    "lanenet_310B4": "lanenet",
    **{f"head_{chip}": "nanotrack_head" for chip in ("310", "310B4")},
    **{f"{n}_{chip}": "nanotrack_backbone" for chip in ("310", "310B4") for n in (127, 255)},
    **{f"{part}_ss928": f"{part}_ss928" for part in ("head", 127, 255)},
}


def distance(real: ge_emu.CompiledModel, source: Path, feeds: dict[str, np.ndarray]) -> float:
    """The largest relative distance of an output of the file from that of our compile."""
    model = onnx.load(source)
    # One backbone serves both sizes of picture, though its file states one.
    del model.graph.value_info[:]
    for value in (*model.graph.input, *model.graph.output):
        for size in value.type.tensor_type.shape.dim:
            size.Clear()
    shapes = {name: array.shape for name, array in feeds.items()}
    ours = ge_emu.Session(ge_emu.compile(model, soc=real.soc, input_shape=shapes)).run(feeds)
    theirs = ge_emu.Session(real).run(feeds)
    gaps = (np.linalg.norm(theirs[n] - ours[n]) / np.linalg.norm(ours[n]) for n in ours)
    return float(max(gaps))


def main(folder: Path) -> bool:
    """Print a line for each file. Returns whether both limits hold."""
    names = [name for name in SOURCES if (folder / f"{name}.om").exists()]
    if not names:
        sys.exit(f"{folder} has none of the files that this script lists")
    rng = np.random.default_rng(0)
    running = 0
    worst = 0.0
    for name in names:
        try:
            real = ge_emu.load(folder / f"{name}.om")
        except ge_emu.GeError as error:
            print(f"{name}: refused. {error}")
            continue
        feeds = {}
        for spec in real.inputs:
            scale = 255 if spec.dtype == np.uint8 else 1
            feeds[spec.name] = (scale * rng.random(spec.shape)).astype(spec.dtype)
        results = ge_emu.Session(real).run(feeds)
        running += all(np.isfinite(result).all() for result in results.values())
        source = folder / f"{SOURCES[name]}.onnx"
        if source.exists():
            gap = distance(real, source, feeds)
            worst = max(worst, gap)
            print(f"{name}: runs on {real.soc}, {gap:.2g} from our compile")
        else:
            print(f"{name}: runs on {real.soc}")
    print(f"{running} of {len(names)} run. The largest distance is {worst:.2g}.")
    return running >= LEAST_SHARE * len(names) and worst <= MOST_DISTANCE


if __name__ == "__main__":
    warnings.simplefilter("ignore", ge_emu.GeWarning)
    sys.exit(0 if main(Path(sys.argv[1])) else 1)
