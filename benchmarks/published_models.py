"""Write the models that have a published time on the 310P, with random weights.

pip install torch torchvision transformers
python benchmarks/published_models.py FOLDER
"""

import sys
from pathlib import Path

import torch
import torchvision.models as vision
import transformers


class Bert(torch.nn.Module):
    def __init__(self):
        super().__init__()
        config = transformers.BertConfig(attn_implementation="eager")
        self.model = transformers.BertForQuestionAnswering(config)

    def forward(self, ids, mask, types):
        return self.model(ids, mask, types, return_dict=False)


def main(folder):
    image, tokens = torch.zeros(1, 3, 224, 224), torch.ones(1, 512, dtype=torch.int64)
    models = {
        "resnet50": (vision.resnet50(), {"x": image}),
        "vgg16": (vision.vgg16(), {"x": image}),
        "mobilenet_v2": (vision.mobilenet_v2(), {"x": image}),
        "inception_v3": (
            vision.inception_v3(init_weights=False),
            {"x": torch.zeros(1, 3, 299, 299)},
        ),
        "bert_base": (Bert(), {"ids": tokens, "mask": tokens, "types": tokens}),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, (model, inputs) in models.items():
        torch.onnx.export(
            model.eval(),
            tuple(inputs.values()),
            folder / f"{name}.onnx",
            input_names=list(inputs),
            dynamic_axes={key: {0: "batch"} for key in inputs},
            opset_version=17,
            dynamo=False,
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
