"""Whether the task `audio` passes sound voices, and finds faults that are planted in their speech.

    python benchmarks/audio.py faults VOICE.onnx...   # Piper's, each beside its .json
    python benchmarks/audio.py fix VOICE.onnx

`faults` speaks 20 sentences on both sides, and spoils the chip's sound in each of the ways below.
`fix` mends a voice on three sentences, and judges the result on the 20. Both exit with 1 on a wrong
verdict. It needs piper-tts, for the phonemes.
"""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
import scipy.signal
from piper.phoneme_ids import phonemes_to_ids
from piper.phonemize_espeak import EspeakPhonemizer

import ge_emu
from ge_emu.analysis.sample_runner import SampleRunner
from ge_emu.analysis.variant import Variant
from ge_emu.analysis.verdict.checks import usage_of
from ge_emu.analysis.verdict.criteria import Criteria
from ge_emu.runtime.feeds import Sample

RATE = 22050
FOR_FIX = """The ferry leaves at a quarter past nine.
Please put the blue folder back on the top shelf when you have finished.
Rain is expected in the north by the evening."""
FRESH = """Yes.
Turn left here.
Your parcel has arrived.
Would you like some more tea?
The battery is almost empty.
She counted the sheep twice and found one missing.
Nobody knew why the clock had stopped.
Six thick slices of bread lay on the plate.
The next train to the airport is twelve minutes late.
How far is it to the nearest petrol station?
A cold wind blew through the open window.
Mix the flour and the butter, then add two eggs.
He promised to write, but the letter never came.
The museum is closed on Mondays.
Good morning, and welcome aboard!
Our neighbours are painting their garage bright yellow.
After the storm, the children ran down to the beach to look for shells.
Press the red button to start again.
It was the longest winter that anyone in the village could remember.
Thank you for waiting, we will be with you shortly."""


def spoken(voice, text):
    """The model's inputs for each line."""
    config = json.loads(Path(f"{voice}.json").read_text())
    phonemizer = EspeakPhonemizer()
    scales = [config["inference"][key] for key in ("noise_scale", "length_scale", "noise_w")]
    for line in text.splitlines():
        (phonemes,) = phonemizer.phonemize(config["espeak"]["voice"], line)
        ids = phonemes_to_ids(phonemes, config["phoneme_id_map"])
        yield {
            "input": np.int64([ids]),
            "input_lengths": np.int64([len(ids)]),
            "scales": np.float32(scales),
        }


def level(x, decibels):
    return x.std() * 10 ** (decibels / 20)


def filtered(x, hertz, kind):
    return scipy.signal.sosfilt(scipy.signal.butter(4, hertz, kind, fs=RATE, output="sos"), x)


def at_loudest(x, count, change):
    """The sound with so many samples changed, around its peak."""
    start = max(np.abs(x).argmax() - count // 2, 0)
    return np.concatenate([x[:start], change(x[start : start + count]), x[start + count :]])


def with_clicks(x):
    return x + np.abs(x).max() * (np.arange(len(x)) % 8192 == 4096)


def in_steps(x, bits):
    step = np.abs(x).max() / 2 ** (bits - 1)
    return np.round(x / step) * step


FAULTS = {
    "hiss at -25 dB": lambda x: x + np.random.default_rng(0).normal(0, level(x, -25), len(x)),
    "hum at -25 dB": lambda x: x + level(x, -22) * np.sin(np.arange(len(x)) * 100 * np.pi / RATE),
    "whistle at -30 dB": lambda x: x + level(x, -27) * np.sin(np.arange(len(x)) * np.pi / 2),
    "2 dB louder": lambda x: x * 1.26,
    "2 dB softer": lambda x: x / 1.26,
    "an offset of 5%": lambda x: x + 0.05 * np.abs(x).max(),
    "clipped to 30%": lambda x: x.clip(-0.3 * np.abs(x).max(), 0.3 * np.abs(x).max()),
    "6 bits": lambda x: in_steps(x, 6),
    "nothing above 4 kHz": lambda x: filtered(x, 4000, "low"),
    "nothing below 300 Hz": lambda x: filtered(x, 300, "high"),
    "an echo": lambda x: x + 0.3 * np.pad(x, (2205, 0))[: len(x)],
    "a tremolo": lambda x: x * (1 + 0.5 * np.sin(np.arange(len(x)) * 16 * np.pi / RATE)),
    "clicks": with_clicks,
    "a gap of 50 ms": lambda x: at_loudest(x, 1100, np.zeros_like),
    "150 ms lost": lambda x: at_loudest(x, 3300, lambda part: part[:0]),
    "150 ms twice": lambda x: at_loudest(x, 3300, lambda part: np.tile(part, 2)),
    "half a semitone higher": lambda x: scipy.signal.resample_poly(x, 100, 103),
    "silence": np.zeros_like,
}


def faults(voice):
    """Print how each fault fares. Returns whether every verdict on the 20 together is right."""
    criteria = Criteria.of(None, "audio")
    runner = SampleRunner(Variant.compile(voice, {"soc": "310P3"}), criteria, 1)
    usages = {name: [] for name in ("none", *FAULTS)}
    changed = 0
    for sample in map(Sample, spoken(voice, FRESH)):
        want = runner.on_reference(sample)
        got = runner.on_chip(sample)
        sound = got["output"]
        changed += sound.shape != want["output"].shape
        for name, fault in {"none": np.copy, **FAULTS}.items():
            spoilt = np.float32(fault(sound.ravel())).reshape(*sound.shape[:-1], -1)
            result = runner.judge(sample, want, got | {"output": spoilt})
            usages[name].append(usage_of(result.checks(criteria)))
    print(f"{Path(voice).stem}: {changed} of 20 sentences change their length")
    for name, shares in usages.items():
        failing = sum(share > 1 for share in shares)
        print(f"  {name:24} {failing:2} fail, at {min(shares):.2f} to {max(shares):.2f} of the bar")
    return max(usages.pop("none")) <= 1 < min(map(max, usages.values()))


def fix(voice):
    """Print both verdicts. Returns whether both pass."""
    judging = {"task": "audio", "threads": 1}
    mended = ge_emu.fix(voice, list(spoken(voice, FOR_FIX)), soc="310P3", **judging)
    print(f"{mended.comparison.verdict} Nodes in fp32: {len(mended.keep_dtype)}.")
    fresh = ge_emu.compare(
        mended.model,
        spoken(voice, FRESH),
        reference=voice,
        layers="none",
        **judging,
        **mended.options,
    )
    print(fresh.verdict, fresh.task)
    return mended.passed and fresh.passed


if __name__ == "__main__":
    warnings.simplefilter("ignore", ge_emu.GeWarning)
    measure = {"faults": faults, "fix": fix}[sys.argv[1]]
    verdicts = [measure(voice) for voice in sys.argv[2:]]
    sys.exit(not all(verdicts))
