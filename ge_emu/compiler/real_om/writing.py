"""The nodes that stand for one kernel of the file, while they are being written."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ge_emu.ascend_files.kernel_code import KernelCode, read_code
from ge_emu.ascend_files.om_file import OmFile, Operator
from ge_emu.compiler.real_om.ports import NCHW, NHWC, OmPort, Unreadable, require
from ge_emu.frontend.ge_graph import Edge, GeNode


@dataclass(frozen=True)
class Made:
    """A tensor that an input or an earlier kernel gives."""

    edge: Edge
    port: OmPort
    is_from_aipp: bool = False  # its consumer's own descriptor is that of the image before AIPP


@dataclass(frozen=True)
class Held:
    """A tensor within a kernel: an edge of the new graph, or a constant that is none yet."""

    source: Edge | np.ndarray
    shape: tuple[int, ...]


class KernelWriter:
    """Gives one op's inputs as plain arrays, and collects the nodes and constants that replace it.

    `sources` has what each input reads: a tensor, a Const op, or None. `core` is the generation of
    machine code that the file's chip is known to have, if any.
    """

    def __init__(
        self, file: OmFile, op: Operator, sources: list[Made | Operator | None], core: int | None
    ) -> None:
        self.file = file
        self.op = op
        self.sources = sources
        self.nodes: list[GeNode] = []
        self.constants: dict[str, np.ndarray] = {}
        self._core = core

    def trial(self) -> "KernelWriter":
        """A writer for the same op, whose nodes are thrown away."""
        return KernelWriter(self.file, self.op, self.sources, self._core)

    @property
    def used(self) -> list[int]:
        """The positions of the inputs that are there."""
        return [index for index, source in enumerate(self.sources) if source]

    def port(self, index: int) -> OmPort:
        require(index in self.used and index < len(self.op.inputs), f"it lacks input {index}")
        source = self.sources[index]
        if isinstance(source, Made) and source.is_from_aipp:
            return source.port
        return OmPort.of(self.op.inputs[index])

    @functools.cached_property
    def output(self) -> OmPort:
        require(self.op.outputs, "it has no output")
        return OmPort.of(self.op.outputs[0])

    @functools.cached_property
    def code_if_readable(self) -> KernelCode | None:
        code = None if self._core is None else read_code(self.file.binary(self.op))
        return code if code and code.core == self._core else None

    def code(self, wanted: str) -> KernelCode:
        """The kernel's code, which alone holds what is `wanted`."""
        if self.code_if_readable:
            return self.code_if_readable
        reason = "is missing, blank or of another kind than its chip's"
        if self._core is None:
            reason = "is not read for this chip"
        raise Unreadable(f"only its machine code has {wanted}, and that {reason}")

    def input(self, index: int, groups: int = 1) -> Held:
        """An input as its plain array. `groups` is a filter's."""
        port = self.port(index)
        source = self.sources[index]
        if isinstance(source, Operator):
            return Held(port.unpack(self.file.data(source), groups), port.shape)
        assert source is not None
        unknown = f"its input {index} reads its producer's memory in another way"
        require(port.is_view_of(source.port), unknown)
        return self.reshape(Held(source.edge, source.port.shape), port.shape)

    def input_as_in_source(self, index: int) -> Held:
        """An input with the axes that the op's attributes count: those of the source model."""
        port = self.port(index)
        held = self.input(index)
        if port.is_blocked and _source_axes(port) == NHWC:
            return self.transpose(held, NCHW, NHWC)
        return held if port.is_plain else self.reshape(held, port.desc.origin_shape)

    def as_output(self, result: Edge, port: OmPort) -> Held:
        """The plain array of an output, from a result that has the source model's axes."""
        if port.is_plain:
            return Held(result, port.shape)
        held = Held(result, port.desc.origin_shape)
        if port.is_blocked and _source_axes(port) == NHWC:
            return self.transpose(held, NHWC, NCHW)
        return self.reshape(held, port.shape)

    def operand(self, index: int) -> Held:
        """An input of an element-wise op, which broadcasts against the kernel's output."""
        port = self.port(index)
        held = self.input(index)
        if port.size == 1:
            return held if len(held.shape) <= len(self.output.shape) else self.reshape(held, ())
        mixed = f"its input {index} is in {port.format}, and its output in {self.output.format}"
        require(port.is_blocked == self.output.is_blocked, mixed)
        return held

    def per_channel(self, index: int) -> Held:
        """An input that has one value, or one for each channel of the kernel's output."""
        port = self.port(index)
        output = self.output
        if port.size == 1 or port.is_blocked:
            return self.operand(index)
        is_second = output.is_blocked or output.desc.origin_format != NHWC or len(output.shape) == 2
        unknown = f"its input {index} has no value for each channel"
        require(is_second and output.shape[1:2] == (port.size,), unknown)
        shape = (port.size, *[1] * (len(output.shape) - 2))
        require(port.shape in (shape[:1], shape, (1, *shape)), unknown)
        return self.reshape(self.input(index), shape)

    def add(
        self,
        op_type: str,
        *inputs: Held | Edge | np.ndarray | None,
        formats: Sequence[str] = (),
        **attrs: Any,
    ) -> Edge:
        """Add a node, and return its first output. `formats` are those of its first inputs."""
        name = f"{self.op.name}#{len(self.nodes)}"
        edges = [None if given is None else self.edge(given) for given in inputs]
        self.nodes.append(GeNode(name, op_type, edges, attrs, formats))
        return Edge(name)

    def edge(self, given: Held | Edge | np.ndarray) -> Edge:
        source = given.source if isinstance(given, Held) else given
        if isinstance(source, Edge):
            return source
        name = f"{self.op.name}#constant {len(self.constants)}"
        self.constants[name] = source
        return Edge(name)

    def reshape(self, held: Held, shape: tuple[int, ...]) -> Held:
        if held.shape == shape:
            return held
        counts = {math.prod(sizes) for sizes in (held.shape, shape)}
        require(len(counts) == 1, f"{list(held.shape)} cannot become {list(shape)}")
        if isinstance(held.source, np.ndarray):
            return Held(held.source.reshape(shape), shape)
        return Held(self.add("Reshape", held, np.array(shape, np.int64)), shape)

    def transpose(self, held: Held, axes: str, wanted: str) -> Held:
        if axes == wanted:
            return held
        order = [axes.index(axis) for axis in wanted]
        shape = tuple(held.shape[axis] for axis in order)
        return Held(self.add("Transpose", held, np.array(order, np.int64)), shape)


def _source_axes(port: OmPort) -> str:
    desc = port.desc
    is_nhwc = desc.origin_format == NHWC and len(desc.origin_shape) == 4
    unknown = f"the axes of {desc.origin_format} {list(desc.origin_shape)} are not known"
    require(desc.origin_format == NCHW or is_nhwc, unknown)
    return desc.origin_format
