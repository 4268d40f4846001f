"""Whether the verdict finds faults that are planted in the chip's outputs.

    python benchmarks/planted_faults.py FOLDER [MODEL...]

FOLDER has what benchmarks/fault_models.py writes. Each part of each output is spoilt in turn, in
five ways, and judged with the model's task and with none. Whether a fault matters is decided here,
from what an application would read, with no code of ge-emu's. It exits with 1 if such a fault
passes, or if a sound model fails. With no task, it may say that only the order of boxes differs.
"""

import itertools
import sys
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import numpy as np
from scipy.special import expit, log_softmax, softmax

import ge_emu
from ge_emu.analysis.evaluation import Evaluation
from ge_emu.analysis.inputs import Inputs
from ge_emu.analysis.sample_runner import SampleRunner
from ge_emu.analysis.variant import Variant
from ge_emu.analysis.verdict.criteria import Criteria
from ge_emu.base.findings import departures

CONFIDENT = 0.3  # a little above the usual threshold, so that a box at it decides nothing


def clipped(x, axis):
    return np.clip(x, x.mean() + (x.min() - x.mean()) / 4, x.mean() + (x.max() - x.mean()) / 4)


FAULTS = {
    "clipped": clipped,
    "zeroed": lambda x, axis: 0 * x,
    "shifted": lambda x, axis: x + (x.max() - x.min()) / 8,
    "columns permuted": lambda x, axis: np.roll(x, 1, axis),
    "rows permuted": lambda x, axis: np.moveaxis(rolled_rows(np.moveaxis(x, axis, 0)), 0, axis),
}


def rolled_rows(x):
    rows = x.reshape(len(x), -1)
    return np.roll(rows, rows.shape[1] // 3, 1).reshape(x.shape)


@dataclass
class Part:
    """Some columns of an output, along an axis."""

    output: str
    axis: int = -1
    columns: slice = field(default_factory=lambda: slice(None))

    def spoilt(self, outputs, fault):
        result = outputs[self.output].copy()
        place = (slice(None),) * (self.axis % result.ndim) + (self.columns,)
        result[place] = fault(result[place], self.axis)
        return {**outputs, self.output: result}

    def __str__(self):
        return f"{self.output}[{self.columns.start or ''}:{self.columns.stop or ''}]"


def parts(output, axis, *borders):
    return [Part(output, axis, slice(*pair)) for pair in itertools.pairwise([0, *borders, None])]


# Each of these takes the sound and the spoilt outputs of all inputs, and says if a user would mind.


def numbers(name):
    def matters(want, got):
        gaps = (
            np.linalg.norm(a[name] - b[name]) / np.linalg.norm(a[name]) for a, b in zip(want, got)
        )
        return max(gaps) > 0.15

    return matters


def classes(name, axis):
    def matters(want, got):
        changed = [a[name].argmax(axis) != b[name].argmax(axis) for a, b in zip(want, got)]
        return np.mean(changed) > 0.05

    return matters


def texts(name, axis, blank):
    def text(scores):
        steps = itertools.groupby(scores.argmax(axis).ravel())
        return [step for step, _ in steps if step != blank % scores.shape[axis]]

    return lambda want, got: any(text(a[name]) != text(b[name]) for a, b in zip(want, got))


def directions(name):
    def cosine(a, b):
        a, b = (x[0].mean(0) if x.ndim == 3 else x.ravel() for x in (a, b))
        return a @ b / (np.linalg.norm(a) * np.linalg.norm(b) + 1e-30)

    return lambda want, got: any(cosine(a[name], b[name]) < 0.97 for a, b in zip(want, got))


def boxes(read):
    """`read` gives the scores [row, class], the boxes [row, 4], their sizes and the rest."""

    def matters(want, got):
        found = changed = 0
        for a, b in zip(map(read, want), map(read, got)):
            rows = np.maximum(a[0].max(1), b[0].max(1)) > CONFIDENT
            (scores, own, sizes, others), theirs = ([x[rows] for x in side] for side in (a, b))
            is_other = np.abs(scores - theirs[0]).max(1, initial=0) > 0.15
            is_other |= (np.abs(own - theirs[1]) > 0.2 * np.tile(sizes, 2)).any(1)
            for mine, spoilt in zip(others.swapaxes(0, 1), theirs[3].swapaxes(0, 1)):
                is_other |= np.linalg.norm(mine - spoilt, axis=1) > 0.2 * np.linalg.norm(
                    mine, axis=1
                )
            found = found + rows.sum()
            changed = changed + is_other.sum()
        return changed > 0.3 * found

    return matters


def yolo(count, groups=lambda rest: rest[:, None]):
    def read(outputs):
        rows = outputs["rows"][0].T
        return rows[:, 4 : 4 + count], rows[:, :4], rows[:, 2:4], groups(rows[:, 4 + count :])

    return boxes(read)


def end_to_end(outputs):
    rows = outputs["rows"][0]
    scores = rows[:, 4:5] * (rows[:, 5:].round() == np.arange(-100, 200))
    return scores, rows[:, :4], rows[:, 2:4] - rows[:, :2], rows[:, :0, None]


def queries(outputs):
    centred = outputs["pred_boxes"][0]
    return expit(outputs["logits"][0]), centred, centred[:, 2:], centred[:, :0, None]


def anchors(outputs):
    offsets = outputs["boxes"][0] / (10, 10, 5, 5)  # torchvision's weights, in an anchor's size
    return (
        softmax(outputs["scores"][0], 1)[:, 1:],
        offsets,
        np.ones((len(offsets), 2)),
        offsets[:, :0, None],
    )


def next_token(want, got):
    pairs = ((log_softmax(x["logits"][0, -1]) for x in pair) for pair in zip(want, got))
    return np.mean([np.exp(p) @ (p - q) for p, q in pairs]) > 0.05


@dataclass
class Model:
    task: str
    parts: list
    readers: list
    options: dict = field(default_factory=dict)


def decoder(*states):
    return Model(
        "generate", [Part(name) for name in ("logits", *states)], [next_token], {"tokens": 8}
    )


POINTS = [Part("rows", 1, slice(first, None, 3)) for first in (5, 6, 7)]  # x, y and visibility
MODELS = {
    "yolo11_seg": Model(
        "detect",
        [*parts("rows", 1, 2, 4, 84), Part("prototypes", 1)],
        [yolo(80), numbers("prototypes")],
    ),
    "yolo11_pose": Model(
        "detect",
        [*parts("rows", 1, 2, 4)[:2], Part("rows", 1, slice(4, 5)), *POINTS],
        [yolo(1, lambda rest: rest.reshape(-1, 17, 3).swapaxes(1, 2))],
    ),
    "yolo11_obb": Model("detect", parts("rows", 1, 2, 4, 84), [yolo(80)]),
    "yolo26": Model("detect", parts("rows", 2, 4, 5), [boxes(end_to_end)]),
    "rtdetr": Model("detect", [Part("logits"), *parts("pred_boxes", 2, 2)], [boxes(queries)]),
    "ssdlite": Model("detect", [*parts("scores", 2, 1), *parts("boxes", 2, 2)], [boxes(anchors)]),
    "segformer": Model(
        "segment", [Part("logits", 1), *parts("logits", 1, 3)], [classes("logits", 1)]
    ),
    "deeplabv3": Model(
        "segment", [Part("out", 1), Part("aux", 1)], [classes("out", 1), numbers("aux")]
    ),
    "efficientnet": Model(
        "classify",
        [Part("probabilities"), Part("features")],
        [classes("probabilities", 1), numbers("features")],
    ),
    "distilbert": Model(
        "classify", [Part("logits"), *parts("logits", 1, 1)], [classes("logits", 1)]
    ),
    "bert_ner": Model("classify", [Part("logits"), *parts("logits", 2, 1)], [classes("logits", 2)]),
    "lprnet": Model(
        "ctc", [Part("logits", 1), *parts("logits", 1, 67)], [texts("logits", 1, -1)], {"blank": -1}
    ),
    "crnn": Model("ctc", [Part("steps"), *parts("steps", 2, 1)], [texts("steps", 2, 0)]),
    "clip": Model(
        "embed",
        [Part("image_embeds"), Part("text_embeds"), Part("logits_per_image")],
        [directions("image_embeds"), directions("text_embeds"), numbers("logits_per_image")],
    ),
    "mpnet": Model(
        "embed",
        [Part("last_hidden_state"), Part("pooler_output")],
        [directions("last_hidden_state"), directions("pooler_output")],
    ),
    "qwen3": decoder(*(f"present.{n}.{kind}" for n in (0, 1) for kind in ("key", "value"))),
    "hybrid": decoder("present_conv.0", "present.1.key", "present.1.value"),
}


class Spoiler:
    """Stands in for the chip's session. It runs each input once, and then spoils a part."""

    def __init__(self, run):
        self.run = run
        self.session = run.session
        self.results = {}
        self.part = self.fault = None

    def __call__(self, feeds):
        key = hash(tuple(x.tobytes() for x in feeds.values()))
        if key not in self.results:
            self.results[key] = self.run(feeds)
        return self.part.spoilt(self.results[key], self.fault) if self.part else self.results[key]


def what_the_user_gets(chip, feeds, task):
    """For a language model, that is the step after the prompt, which reads the states too."""
    outputs = chip(feeds)
    if task != "generate":
        return outputs
    following = {
        name: outputs[name.replace("past_key_values", "past").replace("past", "present")]
        for name in feeds
        if name.startswith("past")
    }
    return chip(
        {
            "input_ids": feeds["input_ids"][:, :1],
            "attention_mask": np.ones((1, feeds["input_ids"].shape[1] + 1), np.int64),
            "position_ids": feeds["position_ids"][:, -1:] + 1,
            **following,
        }
    )


def measure(folder, name):
    """A row of the table, and what went wrong."""
    model = MODELS[name]
    path = folder / f"{name}.onnx"
    inputs = [dict(np.load(file)) for file in sorted((folder / name).iterdir())]
    variant = Variant.compile(path, {})
    if departures(variant.findings):
        variant = Variant.compile(ge_emu.fix(path, inputs[:1]).model, {})
    chip = Spoiler(variant.start_chip(None))
    criteria = {"its task": Criteria.of(None, model.task, model.options), "default": Criteria()}
    runners = {key: SampleRunner(variant, criteria[key], None) for key in criteria}
    samples = list(Inputs(inputs, variant.compiled))

    def verdict(key):
        """As the Evaluator gives it, but on sessions that stay for the hundreds of faults."""
        evaluation = Evaluation(variant, criteria[key], "none")
        with mock.patch.object(Variant, "start_chip", return_value=chip):
            for sample in samples:
                evaluation.add(sample, runners[key].run(sample))
        evaluation.finish()
        return evaluation.comparison()

    def verdicts():
        return {key: verdict(key) for key in criteria}

    sound = verdicts()
    wrong = [
        f"{name}, sound, by {key}: {comparison.verdict}"
        for key, comparison in sound.items()
        if not (comparison.accurate or (key == "default" and comparison.reordered))
    ]
    want = [what_the_user_gets(chip, feeds, model.task) for feeds in inputs]
    mattering = 0
    passes = dict.fromkeys(criteria, 0)
    for chip.part, (kind, chip.fault) in itertools.product(model.parts, FAULTS.items()):
        got = [what_the_user_gets(chip, feeds, model.task) for feeds in inputs]
        if any(matters(want, got) for matters in model.readers):
            mattering += 1
            for key, comparison in verdicts().items():
                if comparison.accurate:
                    passes[key] += 1
                    wrong.append(f"{name}, {chip.part} {kind}, by {key}: {comparison.verdict}")
    said = ", ".join(
        "pass" if c.accurate else "other order" if c.reordered else "fail" for c in sound.values()
    )
    planted = len(model.parts) * len(FAULTS)
    return [name, model.task, said, planted, mattering, *passes.values()], wrong


def main():
    warnings.simplefilter("ignore", ge_emu.GeWarning)
    folder, *chosen = sys.argv[1:]
    print("| Model | Task | Sound | Faults | That matter | Pass its task | Pass by default |")
    print("| --- " * 7 + "|")
    all_wrong = []
    for name in chosen or MODELS:
        row, wrong = measure(Path(folder), name)
        print(f"| {' | '.join(map(str, row))} |", flush=True)
        all_wrong += wrong
    print(*all_wrong, sep="\n")
    sys.exit(bool(all_wrong))


if __name__ == "__main__":
    main()
