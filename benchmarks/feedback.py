"""Whether the tasks that feed outputs back pass sound models, and fail planted faults.

    python benchmarks/feedback.py FOLDER [stream] [generate]

FOLDER has what benchmarks/speech_models.py writes. It exits with 1 on a wrong verdict.
"""

import sys
import time
import warnings
from pathlib import Path

import numpy as np
import onnx

import ge_emu

SETTINGS = {"soc": "310P3", "threads": 1}


def scaled(path, tensor, *factors):
    """The model with one tensor multiplied by each factor in turn."""
    model = onnx.load(path)
    nodes = model.graph.node
    index, node = next((i, node) for i, node in enumerate(nodes) if tensor in node.output)
    names = [*(f"planted{step}" for step in range(len(factors))), tensor]
    node.output[list(node.output).index(tensor)] = names[0]
    for step, factor in enumerate(factors):
        constant = onnx.numpy_helper.from_array(np.float32(factor), f"factor{step}")
        model.graph.initializer.append(constant)
        inputs = [names[step], constant.name]
        product = onnx.helper.make_node("Mul", inputs, [names[step + 1]], f"Planted{step}")
        nodes.insert(index + 1 + step, product)
    return model


def is_right(title, should_pass, model, feeds, **options):
    start = time.process_time()
    result = ge_emu.compare(model, feeds, **SETTINGS, **options)
    print(f"{title} ({time.process_time() - start:.0f} s): {result.verdict} {result.task}\n")
    return result.passed == should_pass


def one_at_a_time(model, recording):
    """Yield the frames, each with the state that the source model has reached."""
    session = ge_emu.Session(ge_emu.compile(model, soc="ideal"), threads=1)
    state = np.zeros((2, 1, 128), np.float32)
    for frame in recording["input"]:
        feeds = {"input": frame, "state": state, "sr": recording["sr"]}
        yield feeds
        state = session.run(feeds)["stateN"]


def stream(folder):
    source = folder / "silero_vad.onnx"
    recording = dict(np.load(folder / "frames.npz"))
    model = ge_emu.fix(source, next(one_at_a_time(source, recording)), **SETTINGS).model
    yield is_right("silero-vad", True, model, recording, task="stream", reference=source)
    leaky = scaled(source, "stateN", 0.99)
    frames = one_at_a_time(source, recording)
    yield is_right("A leak, frame by frame", True, leaky, frames, reference=source)
    yield is_right("A leak, as a stream", False, leaky, recording, task="stream", reference=source)


def generate(folder):
    files = folder / "whisper"
    speech = [{"input_features": np.load(f)} for f in sorted((folder / "speech").glob("*.npy"))]
    encoder = files / "encoder_model.onnx"
    merged = files / "decoder_model_merged.fixed.onnx"
    if not merged.exists():  # atc refuses the names that its two branches share
        options = {"encoder": encoder}
        source = files / "decoder_model_merged.onnx"
        mended = ge_emu.fix(source, speech, task="generate", task_options=options, **SETTINGS)
        onnx.save(mended.model, merged)
    # fp16 overflows between these two factors, and fp32 does not.
    faulty = files / "encoder_faulty.onnx"
    onnx.save(
        scaled(encoder, "/layers.1/final_layer_norm/LayerNormalization_output_0", 256, 256, 2**-16),
        faulty,
    )
    apart = {"with_past": files / "decoder_with_past_model.onnx"}
    decoders = {"merged": (merged, {}), "apart": (files / "decoder_model.onnx", apart)}
    for form, (decoder, others) in decoders.items():
        for file, is_sound in ((encoder, True), (faulty, False)):
            judging = {"task": "generate", "task_options": {"encoder": file, **others}}
            yield is_right(f"{form}, behind {file.name}", is_sound, decoder, speech, **judging)
    judging = {"task": "generate", "task_options": {"decoder": merged}}
    yield is_right(f"{faulty.name} itself", False, faulty, speech, **judging)


if __name__ == "__main__":
    warnings.simplefilter("ignore", ge_emu.GeWarning)
    parts = {"stream": stream, "generate": generate}
    verdicts = [right for name in sys.argv[2:] or parts for right in parts[name](Path(sys.argv[1]))]
    sys.exit(not all(verdicts))
