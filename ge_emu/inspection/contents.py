"""What `inspect` finds in an .om, whoever wrote it."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ge_emu.base.json_results import json_result
from ge_emu.compiler.chip_view.kernels import Kernel, StoredTensor
from ge_emu.compiler.model import TensorSpec
from ge_emu.graph import standard
from ge_emu.graph.dtypes import GE_CODES

# Who wrote a file
ATC = "atc"
OMG = "omg"  # atc's forerunner
GE_EMU = "ge-emu"
AIR = "air"  # an exporter, whose file is not compiled
_DOMAIN = "ge_emu.kernels"


@dataclass(frozen=True)
class OmNode:
    """A node of the file's graph, with the names of its tensors."""

    name: str
    op_type: str
    inputs: list[str]
    outputs: list[str]
    kernel: Kernel | None = None  # None if it needs none, as a Reshape does not


@dataclass(frozen=True)
class OmWeight:
    """A constant of the file, which is read only when `load` is called."""

    name: str
    consumer: str  # the source node whose kernel reads it
    shape: tuple[int, ...]  # as in the source model
    load: Callable[[], np.ndarray]  # in that shape, or flat and padded if its format is unknown
    is_kept_by_atc: bool  # as it is: a filter, a matrix, or the bias of a convolution
    depth: int  # the most cube ops on a path from an input to its consumer


@dataclass(kw_only=True)
class Inspection:
    """The ports, kernels, memory and weights of one .om.

    What the file does not say is None. With gears, the kernels are the largest gear's.
    """

    written_by: str  # "atc", "omg", "ge-emu", or "air" for an AIR file
    soc: str | None
    toolkit: str | None
    command: str | None  # as recorded. It is never run, and none of its paths is opened.
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    gears: list[str]
    aipp: dict[str, dict[str, Any]]  # by input
    feature_bytes: int | None  # without the inputs and outputs
    io_bytes: int | None
    weight_bytes: int
    kernels: list[Kernel]
    refusal: str | None = None  # why ge-emu cannot run it
    # The rest are in neither its repr nor its JSON.
    nodes: list[OmNode] = field(repr=False)
    tensors: dict[str, StoredTensor] = field(repr=False)
    weights: list[OmWeight] = field(repr=False)
    options: dict[str, Any] | None = field(default=None, repr=False)  # of ge-emu's own files

    @property
    def can_run(self) -> bool:
        return self.refusal is None

    def to_dict(self) -> dict[str, Any]:
        result = {item.name: getattr(self, item.name) for item in fields(self) if item.repr}
        result["inputs"] = [_spec_dict(spec) for spec in self.inputs]
        result["outputs"] = [_spec_dict(spec) for spec in self.outputs]
        result["kernels"] = [asdict(kernel) for kernel in self.kernels]
        return json_result(result | {"can_run": self.can_run})

    def to_onnx(self) -> onnx.ModelProto:
        """A model to look at in Netron. It has the kernels and no weights, so it cannot run."""
        produced = dict.fromkeys(name for node in self.nodes for name in node.outputs)
        consumed = dict.fromkeys(name for node in self.nodes for name in node.inputs if name)
        graph = helper.make_graph(
            [_onnx_node(node) for node in self.nodes],
            "kernels",
            inputs=[self._value_info(name) for name in consumed if name not in produced],
            outputs=[self._value_info(name) for name in produced if name not in consumed],
            value_info=[self._value_info(name) for name in consumed if name in produced],
        )
        return helper.make_model(
            graph,
            ir_version=standard.IR_VERSION,
            opset_imports=[helper.make_opsetid(_DOMAIN, 1)],
            producer_name="ge-emu inspect",
            doc_string=self.command or "",
        )

    def _value_info(self, name: str) -> onnx.ValueInfoProto:
        tensor = self.tensors.get(name)
        if tensor is None or tensor.dtype not in GE_CODES:
            return helper.make_tensor_value_info(name, onnx.TensorProto.UNDEFINED, None)
        element = helper.np_dtype_to_tensor_dtype(np.dtype(tensor.dtype))
        return helper.make_tensor_value_info(name, element, tensor.shape, tensor.format)


def _spec_dict(spec: TensorSpec) -> dict[str, Any]:
    return vars(spec) | {"dtype": None if spec.dtype is None else str(spec.dtype)}


def _onnx_node(node: OmNode) -> onnx.NodeProto:
    kernel = node.kernel
    attrs: dict[str, Any] = {"task_type": "none"}
    if kernel:
        attrs = {
            "task_type": kernel.task_type,
            "members": " + ".join(kernel.op_types),
            "source_nodes": ", ".join(kernel.origin),
            "formats": ", ".join(tensor.format for tensor in kernel.outputs),
        }
    op_type = node.op_type or "unnamed"
    return helper.make_node(op_type, node.inputs, node.outputs, node.name, domain=_DOMAIN, **attrs)
