"""Has each node of an older saved model mean what it meant when it was saved."""

from typing import Any

import onnx_ir as ir

from ge_emu.graph import graphs

# By op, what an attribute that a node left out stood for. GE's own default differs.
_DEFAULTS_UP_TO_VERSION_2: dict[str, dict[str, Any]] = {"ClipByValue": {"crossed": "high"}}
_DEFAULTS_UP_TO_VERSION_3: dict[str, dict[str, Any]] = {
    "AvgPool3D": {"exclusive": 1},
    "DeformableConv2D": {"data_format": "NCHW"},
    "DepthToSpace": {"data_format": "NCHW"},
    "LpNormV2": {"epsilon": 0.0},
    "MaxPool3D": {"padding_mode": "CALCULATED"},
    "PromptFlashAttention": {"pre_tokens": 0},
    "ROIAlign": {"roi_end_mode": 0},
    "ReduceLogSumExp": {"noop_with_empty_axes": 1},
    "SpaceToDepth": {"data_format": "NCHW"},
    "Trilu": {"upper": 1},
}
_MAX_POOL_NAMES = {"padding_mode": "padding", "dilations": "dilation"}


def upgrade_nodes(graph: ir.Graph, version: int) -> None:
    """Rewrite the attributes of a graph of this format version, in place."""
    for node in filter(graphs.is_ge, graph.all_nodes()):
        if version <= 2:
            _state_defaults(node, _DEFAULTS_UP_TO_VERSION_2)
        if version <= 3:
            _state_defaults(node, _DEFAULTS_UP_TO_VERSION_3)
            _rename_pool_attributes(node)


def _state_defaults(node: ir.Node, defaults: dict[str, dict[str, Any]]) -> None:
    for name, value in defaults.get(node.op_type, {}).items():
        if name not in node.attributes:
            node.attributes.add(ir.convenience.convert_attribute(name, value))


def _rename_pool_attributes(node: ir.Node) -> None:
    """Give the 3-D pools' attributes GE's names."""
    attributes = node.attributes
    if node.op_type == "AvgPool3D":
        attributes.add(
            ir.AttrInt64("count_include_pad", int(not attributes.pop("exclusive").value))
        )
    elif node.op_type == "MaxPool3D":
        for old, new in _MAX_POOL_NAMES.items():
            if (attr := attributes.pop(old, None)) is not None:
                attributes.add(ir.Attr(new, attr.type, attr.value))
