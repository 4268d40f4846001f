"""Which ONNX ops and opsets ATC is known to read."""

from collections.abc import Iterator

import onnx_ir as ir

from ge_emu.schema.findings import ERROR, Finding
from ge_emu.schema.op import DOMAIN, REGISTRY, is_builtin
from ge_emu.schema.source import IMPORTERS

OPSETS = range(11, 19)
SOURCE = "the ATC manual, and the ONNX plugins in Huawei's ops-nn, ops-math and ops-cv"

# These have a parser, but no GE definition here. onnxruntime's CANN provider hands most to ATC.
_ALSO_PARSED = {
    *("Acosh", "Asinh", "Atanh", "BitShift", "Compress", "Constant", "Det", "EyeLike", "If"),
    *("GlobalLpPool", "LpNormalization", "LpPool", "MaxRoiPool", "MaxUnpool", "Multinomial"),
    *("MeanVarianceNormalization", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
    *("ReduceLogSum", "SoftmaxCrossEntropyLoss", "TfIdfVectorizer", "ThresholdedRelu"),
}
# These have a GE definition here, but no known parser.
_NOT_PARSED = {"Gelu", "CastLike", "BitwiseXor"}


def parser_findings(model: ir.Model) -> Iterator[Finding]:
    opset = model.opset_imports.get("", OPSETS[-1])
    if opset not in OPSETS:
        message = (
            f"the model has opset {opset}, and ATC promises only {OPSETS[0]} to {OPSETS[-1]} "
            "(E19010): export it again with one of those"
        )
        yield Finding(None, ERROR, message, "opset", SOURCE)
    parsed = (IMPORTERS.keys() | _ALSO_PARSED) - _NOT_PARSED
    for node in model.graph.all_nodes():
        if (
            node.domain == DOMAIN
            and node.op_type in REGISTRY
            and not REGISTRY[node.op_type].on_ascend
        ):
            message = (
                f"Ascend has no op {node.op_type}: give atc the portable export, "
                'from `ge-emu export` or to_onnx("portable")'
            )
            yield Finding(node.name, ERROR, message, "no-parser", "the op headers of CANN 8.1")
        is_users = node.op_type in REGISTRY and not is_builtin(REGISTRY[node.op_type])
        if not (
            node.domain == DOMAIN or is_users or (node.domain == "" and node.op_type in parsed)
        ):
            name = f"{node.domain}::{node.op_type}" if node.domain else node.op_type
            message = f"ATC has no known parser for {name} (E19010)"
            yield Finding(node.name, ERROR, message, "no-parser", SOURCE)
