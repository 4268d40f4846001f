"""One op as a model of its own."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from ge_emu.base.errors import GeError, unknown_name
from ge_emu.base.plugins import load_entry_points
from ge_emu.chips.catalogue import IDEAL
from ge_emu.compiler.model import CompiledModel
from ge_emu.compiler.saved import CompiledGear
from ge_emu.compiler.settings import resolve
from ge_emu.dialect.node import OpNode
from ge_emu.dialect.op import find_op
from ge_emu.dialect.writer import Writer
from ge_emu.frontend.ge_ports import refuse_unmodelled_inputs, write_node
from ge_emu.graph import graphs, standard
from ge_emu.graph.dtypes import ALL_TYPES, onnx_type
from ge_emu.graph.graphs import DOMAIN
from ge_emu.graph.tensor import Tensor
from ge_emu.passes import pipeline
from ge_emu.passes.base import Context
from ge_emu.runtime.session import Session

_OPSET = 21


class SingleOp:
    """A model of one GE node. No graph pass runs, so that op's own kernel computes the result.

    With `is_as_in_ge`, it takes all that GE's op takes, through helping nodes where ours does not.
    """

    def __init__(
        self,
        op_type: str,
        inputs: Mapping[str, Any],
        attrs: Mapping[str, Any] | None = None,
        *,
        constant_weights: bool = True,
        fixed_shapes: bool = True,
        blocked: bool = False,
        is_as_in_ge: bool = False,
    ) -> None:
        load_entry_points()
        op = find_op(op_type)
        signature = op.signature
        ports = [port.name for port in signature.inputs]
        refuse_unmodelled_inputs(op, inputs)
        if unknown := sorted(inputs.keys() - {*ports, *op.unmodelled_inputs}):
            raise unknown_name(f"input of {op_type}:", unknown[0], ports)
        opsets = {"": standard.runnable_opset(_OPSET), DOMAIN: 1}
        self._graph = ir.Graph([], [], nodes=[], name=op_type, opset_imports=opsets)
        self.feeds: dict[str, np.ndarray] = {}
        writer = Writer(self._graph, op_type, [op_type])

        def value(given: Any, name: str, is_constant: bool) -> Tensor:
            array = np.asarray(given)
            if array.dtype not in ALL_TYPES:
                raise GeError(f"input {name} of {op_type} cannot be {array.dtype}")
            if is_constant:
                return writer.constant(array)
            shape = array.shape if fixed_shapes else [f"{name}[{i}]" for i in range(array.ndim)]
            self._graph.inputs.append(ir.val(name, onnx_type(array.dtype), shape))
            self.feeds[name] = array
            return Tensor(self._graph.inputs[-1])

        arguments: list[Any] = []
        for port in signature.inputs:
            given = inputs.get(port.name)
            is_constant = port.weight and constant_weights
            if port.many:
                members = enumerate([] if given is None else given)
                arguments.append([value(x, f"{port.name}.{i}", is_constant) for i, x in members])
            else:
                arguments.append(None if given is None else value(given, port.name, is_constant))
        if is_as_in_ge:
            write_node(writer, op, dict(zip(ports, arguments)), attrs or {})
        else:
            writer.add(op, *arguments, **(attrs or {}))
        self.node = OpNode(writer.written[-1])
        self._graph.outputs.extend(self.node.node.outputs)
        if blocked:
            self.node.node.metadata_props[graphs.WANTS_BLOCKS] = "1"

    def compiled(self) -> CompiledModel:
        graph = self._graph.clone()
        context = Context(IDEAL, resolve({"soc": "ideal"}).options)
        pipeline.plan_chip_kernels(graph, context)
        return CompiledModel(CompiledGear(graph, context))

    def run(self, backend: str) -> list[np.ndarray]:
        return list(Session(self.compiled(), backend, threads=1).run(self.feeds).values())

    def by_port(self, results: list[np.ndarray]) -> dict[str, Any]:
        """The results by the names of the op's outputs. A list port gets a list."""
        ports = self.node.output_ports
        return {
            port.name: [r for r, p in zip(results, ports) if p is port]
            if port.many
            else results[ports.index(port)]
            for port in self.node.signature.outputs
        }


def run_op(
    op_type: str,
    inputs: Mapping[str, Any],
    attrs: Mapping[str, Any] | None = None,
    backend: str = "onnxruntime",
) -> dict[str, Any]:
    """Run one GE op on `ideal`. Inputs and outputs go by port name; a list port has a list."""
    if not isinstance(inputs, Mapping) or not isinstance(attrs, Mapping | None):
        raise GeError("run_op takes its inputs and its attributes as dicts, by name")
    op = SingleOp(op_type, inputs, attrs, is_as_in_ge=True)
    repeated = {name: np.array(inputs[port]) for name, port in op.node.op.repeated_inputs.items()}
    return op.by_port(op.run(backend)) | repeated
