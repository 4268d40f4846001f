"""`atc --singleop`: each entry of its JSON file becomes a model of one op, written as GE nodes."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from ge_emu.base.errors import GeError, GeWarning
from ge_emu.base.files import PathLike, read_json
from ge_emu.compat.atc.single_op_file import OpEntry, OpTensor, parse_entry
from ge_emu.compiler.model import CompiledModel
from ge_emu.compiler.shapes import OPEN
from ge_emu.compiler.stages import Compilation
from ge_emu.dialect.op import Op, find_op
from ge_emu.dialect.signature import Attr
from ge_emu.dialect.writer import Writer
from ge_emu.frontend.ge_graph import Edge, GeGraph, GeInput, GeNode
from ge_emu.frontend.ge_importer import import_ge_graph
from ge_emu.frontend.onnx_file import InMemory
from ge_emu.graph import dims
from ge_emu.graph.builder import replace_output
from ge_emu.graph.layouts import PLAIN, Blocked, FractalNz, FractalZ
from ge_emu.graph.tensor import Tensor

# Our ops take plain tensors. These are the plain formats that the chip's formats are made from.
_PLAIN_FORMATS = {Blocked.name: "NCHW", FractalZ.name: "NCHW", FractalNz.name: PLAIN}


def compile_each(
    path: PathLike, options: Mapping[str, object]
) -> Iterator[tuple[str, CompiledModel]]:
    """The name that atc gives each entry's file, and the entry's model."""
    entries = read_json(path)
    if not isinstance(entries, list) or not entries:
        raise GeError(f"{path}: expected an array of ops", code="E10001")
    for number, item in enumerate(entries):
        try:
            entry = parse_entry(item)
            source = _SingleOpGraph(entry)
            all_options = {**options, "input_shape": source.open_shapes}
            model = Compilation(InMemory(source.build()), all_options, is_single_op=True).compile()
        except GeError as error:
            raise error.at(f"{path}, op {number}") from error
        yield entry.file_name(number), model


class _SingleOpGraph:
    """The graph of one entry: its op, between conversions from and to the stated formats.

    The inputs are named input0, input1 and so on, and the outputs likewise.
    """

    def __init__(self, entry: OpEntry) -> None:
        self._entry = entry
        self._described = GeGraph("program")
        self.open_shapes: dict[str, list[Any]] = {}  # for the option input_shape
        self._attrs = _attributes(entry, _find_op(entry.op_type))
        inputs = [self._input(n, x) if x else None for n, x in enumerate(entry.inputs)]
        formats = [_PLAIN_FORMATS.get(x.format, x.format) if x else "" for x in entry.inputs]
        self._described.nodes.append(
            GeNode(entry.op_type, entry.op_type, inputs, self._attrs, formats, entry.input_names)
        )
        self._outputs = {f"output{n}": x for n, x in enumerate(entry.outputs) if x}
        for index, stated in enumerate(entry.outputs):
            if stated:
                self._described.outputs[f"output{index}"] = self._as_stated(index, stated)

    def build(self) -> ir.Graph:
        """Our graph. Its outputs must have the stated dtypes and shapes."""
        try:
            graph = import_ge_graph(self._described, keeps_forms=True)
        except GeError as error:
            inputs = enumerate(self._entry.inputs)
            given = ", ".join(f"input{n} {x.dtype} {x.shape}" for n, x in inputs if x)
            raise GeError(f"{self._entry.op_type}: {error.reason} (given {given})") from None
        for value in list(graph.outputs):
            if stated := self._outputs.get(value.name or ""):
                result = Tensor(value)
                if value.shape == () and stated.shape == [1]:  # how GE's files write a scalar
                    result = Writer(graph, f"{value.name}.Reshape").add("Reshape", result, (1,))
                    replace_output(value, result.source)
                _check_output(result, stated)
        return graph

    def _helper(self, op_type: str, *inputs: Edge, **attrs: object) -> Edge:
        name = f"{self._entry.op_type}.{op_type}_{len(self._described.nodes)}"
        self._described.nodes.append(GeNode(name, op_type, inputs, attrs))
        return Edge(name)

    def _constant(self, array: np.ndarray) -> Edge:
        name = f"{self._entry.op_type}.constant_{len(self._described.constants)}"
        self._described.constants[name] = array
        return Edge(name)

    def _plain_format(self, stated: OpTensor) -> str | None:
        """The format to convert this tensor from or to, or None if the op takes it as it is."""
        return None if self._entry.op_type == "TransData" else _PLAIN_FORMATS.get(stated.format)

    def _convert(
        self, tensor: Edge, source: str, target: str, origin_shape: list[int] | None = None
    ) -> Edge:
        groups = self._attrs.get("groups") if FractalZ.name in (source, target) else None
        formats = {"src_format": source, "dst_format": target}
        return self._helper(
            "TransData", tensor, origin_shape=origin_shape, groups=groups, **formats
        )

    def _input(self, index: int, stated: OpTensor) -> Edge:
        if stated.constant is not None:
            return self._constant(stated.constant)
        name = f"input{index}"
        if min(stated.shape, default=0) < OPEN:
            raise GeError(f"{name} has an unknown rank, which is not supported")
        self._described.inputs.append(GeInput(name, stated.dtype, stated.shape))
        if OPEN in stated.shape or stated.shape_range is not None:
            self.open_shapes[name] = stated.ranged_shape()
        plain_format = self._plain_format(stated)
        if plain_format:
            return self._convert(Edge(name), stated.format, plain_format, stated.origin_shape)
        return Edge(name)

    def _as_stated(self, index: int, stated: OpTensor) -> Edge:
        """An output of the op, in its stated format."""
        result = Edge(self._entry.op_type, index)
        plain_format = self._plain_format(stated)
        return self._convert(result, plain_format, stated.format) if plain_format else result


def _find_op(op_type: str) -> type[Op]:
    try:
        return find_op(op_type)
    except GeError as error:
        reason = f"--plugin can define an op that ge-emu lacks: {error.reason}"
        raise GeError(reason, code="E10501") from None


def _attributes(entry: OpEntry, op: type[Op]) -> dict[str, Any]:
    """The entry's attributes that `op` has, with those that GE takes from the tensors."""
    attrs = {}
    for name, value in entry.attrs.items():
        if name in op.declared or name in op.unmodelled:
            attrs[name] = value
        else:
            lack = f"{entry.op_type} has no attribute {name!r} here"
            warnings.warn(f"{lack}, so it is passed over, as in atc", GeWarning, stacklevel=1)
    for port, stated in zip(op.signature.outputs, entry.outputs):
        if isinstance(port.dtype, Attr) and stated:
            attrs.setdefault(port.dtype.name, stated.dtype)
    return attrs


def _check_output(result: Tensor, stated: OpTensor) -> None:
    """Refuse an output that has not the stated dtype and shape."""
    index = str(result.source.name).removeprefix("output")
    if result.source.shape is None:
        raise GeError(f"the shape of output {index} is not known: its op has no shape rule")
    found = [size if isinstance(size, int) else OPEN for size in result.shape]
    if result.dtype != stated.dtype or dims.conflict(_known(found), _known(stated.shape)):
        raise GeError(
            f"output {index} is {result.dtype} {found}, not {stated.dtype} {stated.shape}"
        )


def _known(sizes: list[int]) -> list[int | None]:
    return [None if size < 0 else size for size in sizes]
