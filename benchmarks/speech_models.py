"""Writes the models and the inputs that benchmarks/feedback.py judges.

    python benchmarks/speech_models.py FOLDER VOICE.onnx

It needs optimum-onnx, piper-tts and silero-vad, but not ge-emu. The Piper voice speaks the inputs.
"""

import importlib.util
import shutil
import sys
from pathlib import Path

import numpy as np
import scipy.signal
from piper import PiperVoice
from transformers import WhisperFeatureExtractor

WHISPER = "openai/whisper-tiny"
FRAMES = 10_000
TEXT = """After the storm, the children ran down to the beach to look for shells.
The next train to the airport is twelve minutes late.
Mix the flour and the butter, then add two eggs."""


def frames_of(sounds):
    """Speech of many levels between pauses, in noise, as silero-vad takes it."""
    rng = np.random.default_rng(0)
    parts = []
    while sum(map(len, parts)) < 512 * (FRAMES + 1):
        parts.append(sounds[rng.integers(len(sounds))] * rng.uniform(0.03, 0.5))
        parts.append(np.zeros(rng.integers(2000, 40000)))
    sound = np.concatenate(parts)
    sound += rng.normal(0, 0.003, len(sound))
    return np.float32(np.lib.stride_tricks.sliding_window_view(sound, 576)[::512][:FRAMES, None])


def main(folder, voice):
    speaker = PiperVoice.load(voice)
    sounds = [
        scipy.signal.resample_poly(chunk.audio_float_array, 16000, chunk.sample_rate)
        for chunk in speaker.synthesize(TEXT)
    ]
    (folder / "speech").mkdir(parents=True, exist_ok=True)
    if not (folder / "whisper").exists():
        from optimum.exporters.onnx import main_export

        task = "automatic-speech-recognition-with-past"
        main_export(WHISPER, folder / "whisper", task=task, opset=17, do_validation=False)
    extractor = WhisperFeatureExtractor.from_pretrained(WHISPER)
    for number, sound in enumerate(sounds):
        features = extractor(sound, sampling_rate=16000, return_tensors="np").input_features
        np.save(folder / "speech" / f"{number}.npy", features)
    package = Path(importlib.util.find_spec("silero_vad").origin).parent
    shutil.copy(package / "data" / "silero_vad.onnx", folder)
    np.savez(folder / "frames.npz", input=frames_of(sounds), sr=np.int64(16000))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
