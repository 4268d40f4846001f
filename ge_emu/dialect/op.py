"""The base of every op definition, and the registry that subclassing fills."""

import enum
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import onnx_ir as ir

from ge_emu.base.errors import GeError, Unsupported, unknown_name
from ge_emu.dialect.signature import Attr, Input, Output, Signature
from ge_emu.graph.dtypes import FLOAT64, INF_NAN, SATURATE, DType, store
from ge_emu.graph.graphs import is_ge
from ge_emu.graph.tensor import Tensor, Unknown

if TYPE_CHECKING:
    from ge_emu.chips.catalogue import Chip
    from ge_emu.dialect.sampler import CaseSampler

REGISTRY: dict[str, type["Op"]] = {}
_listeners: list[Callable[[type["Op"]], None]] = []

# Attributes that passes put on any node. A `layouts` entry is a Layout as text, or "ND".
NODE_ATTRIBUTES: tuple[Attr[Any], ...] = (
    Attr(INF_NAN, choices=(INF_NAN, SATURATE), name="overflow"),
    Attr("", name="result_dtype"),
    Attr([], kind=list[str], name="input_layouts"),
    Attr([], kind=list[str], name="output_layouts"),
    Attr([], kind=list[int], name="list_lengths"),
    Attr([], kind=list[int], name="hf32_inputs"),  # those that the cube rounds as it reads them
)


class Role(enum.Enum):
    ARITHMETIC = "arithmetic"  # computes wide, then rounds under the chip's overflow rule
    MOVEMENT = "data movement"  # a kernel that only copies, and so never saturates
    VIEW = "view"  # no kernel at all: takes whatever dtype its producer gives


class Op:
    """One op: declare ports and attributes as class attributes, and define `reference`.

    An instance is the op with one node's attribute values. Methods get one argument for each
    input port: None for an absent one, and a list for a list port. They return the one output,
    or a sequence with an entry for each output port.
    """

    signature: ClassVar[Signature]
    declared: ClassVar[dict[str, Attr[Any]]]
    _defaults: ClassVar[dict[str, Any]]
    _required: ClassVar[list[str]]
    # Attributes that GE's op has besides, with the one value of each that is modelled.
    unmodelled: ClassVar[dict[str, Any]] = {}
    role: ClassVar[Role] = Role.ARITHMETIC
    # The ONNX op with the same ports and meaning, which gives both the import and `lower`.
    onnx: ClassVar[str] = ""
    # Whether it reads or changes something outside the graph. Its result is then never folded.
    stateful: ClassVar[bool] = False
    # The row of the chips' kernel table, for ops that GE rewrites before it looks for a kernel.
    kernel_name: ClassVar[str] = ""
    # Whether `reference` also works on object arrays of symbolic sizes.
    computes_shapes: ClassVar[bool] = False
    # Whether the chip's kernel exists in NC1HWC0 only.
    needs_blocks: ClassVar[bool] = False
    # Whether it writes NC1HWC0 though it reads no tensor in that format.
    writes_blocks: ClassVar[bool] = False
    # Whether its sums would run in another order in another format. The host then fixes one.
    sums_in_blocks: ClassVar[bool] = False
    # The ports that the cube multiplies, and that it can take in HF32.
    cube_ports: ClassVar[tuple[str, ...]] = ()
    # Whether a user's op may take its name. Users have had to define such ops themselves.
    is_replaceable: ClassVar[bool] = False
    # The error allowed to the fast kernel ahead of its rounding, in fp32 ULPs.
    ulps: ClassVar[int] = 4

    def __init_subclass__(cls, abstract: bool = False, name: str = "") -> None:
        members: dict[str, Any] = {}
        for base in reversed(cls.__mro__):
            members.update(vars(base))
        cls.signature = Signature(
            name or cls.__name__,
            tuple(m for m in members.values() if isinstance(m, Input)),
            tuple(m for m in members.values() if isinstance(m, Output)),
            tuple(m for m in members.values() if isinstance(m, Attr)),
        )
        cls.declared = {a.name: a for a in (*NODE_ATTRIBUTES, *cls.signature.attributes)}
        cls._defaults = {name: attr.default for name, attr in cls.declared.items()}
        cls._required = [name for name, default in cls._defaults.items() if default is None]
        if not abstract:
            _register(cls)

    def __init__(self, attrs: Mapping[str, Any]) -> None:
        declared = self.declared
        self.attrs: dict[str, Any] = self._defaults.copy()
        for name, value in attrs.items():
            if name in self.unmodelled:
                if value != self.unmodelled[name]:
                    raise Unsupported(
                        f"attribute {name} is modelled only as {self.unmodelled[name]}"
                    )
            elif name not in declared:
                raise unknown_name("attribute", name, (a.name for a in self.signature.attributes))
            elif value is not None:
                self.attrs[name] = declared[name].convert(value)
        for name in self._required:
            if self.attrs[name] is None:
                raise GeError(f"attribute {name} is required")
        # The dtype of the first output. Set once the op is bound to a node.
        self.result_dtype: DType = FLOAT64

    def reference(self, *args: Any, **kwargs: Any) -> Any:
        """Compute with numpy. Arithmetic gets its floats as float64, and its caller rounds."""
        raise NotImplementedError

    def infer(self, *args: Any, **kwargs: Any) -> Any:
        """Give the output shapes for the input Tensors. Raise GeError if they do not fit."""
        given = dict(zip(self.signature.inputs, args))
        shapes = []
        for port in self.signature.outputs:
            if port.like is None:
                raise Unknown
            like = given[port.like]
            shapes.append([t.shape for t in like] if port.many else flatten([like])[0].shape)
        return shapes[0] if len(shapes) == 1 else shapes

    def lower(self, *args: Any, **kwargs: Any) -> Any:
        """Write the op as standard ONNX nodes through an Emitter, the first argument.

        The caller rounds the results. An op with no such form runs through the Python bridge.
        """
        if not self.onnx:
            raise Unknown
        g, *inputs = args
        if inputs and isinstance(inputs[0], Tensor):
            g.require_dtype(self.onnx, inputs[0])
        attrs = {a.onnx or a.name: self.attrs[a.name] for a in self.signature.attributes}
        return g.node(self.onnx, flatten(inputs), attrs, len(self.signature.outputs))

    def is_native(self, *args: Any, **kwargs: Any) -> bool:
        """Whether a kernel of the native library can run on these inputs."""
        return False

    def native(self, *args: Any, **kwargs: Any) -> Any:
        """Like `lower`, but with native kernels, and the result is already rounded."""
        raise NotImplementedError

    def blocked_inputs(self, *args: Any, **kwargs: Any) -> list[Tensor]:
        """The inputs that are NC1HWC0 when the op runs in that format; none if it cannot."""
        return []

    def keeps_blocks(self, *args: Any, **kwargs: Any) -> bool:
        """Whether the host, too, can run the op in NC1HWC0."""
        return self.is_native(*args)

    def kernel_type(self, *args: Any, **kwargs: Any) -> str:
        """The type under which the chip launches it."""
        return self.signature.name

    def is_parameter(self, port: Input) -> bool:
        """Whether that input keeps its dtype, whatever the precision mode."""
        return port.parameter

    def chip_attributes(self, chip: "Chip") -> dict[str, Any]:
        """Attributes for the shortcuts that the chip's kernel takes."""
        return {}

    def mode_attributes(self, mode: str) -> dict[str, Any] | None:
        """The same for a mode of op_precision_mode. None if that is not modelled for this op."""
        return {} if mode == "high_precision" else None

    def error_scale(self, *args: Any, **kwargs: Any) -> Any:
        """The size of the terms that make up each output, where a sum can cancel."""
        return 0.0

    @classmethod
    def draw_case(cls, draw: "CaseSampler") -> dict[str, Any]:
        """Inputs and attributes, by name, for one conformance case."""
        return draw.from_signature(cls.signature)

    def narrow(self, values: Any) -> np.ndarray:
        """For a reference: round a step that the chip does not widen."""
        return store(values, self.result_dtype, self.attrs["overflow"]).astype(np.float64)


def flatten(ports: Any) -> list[Any]:
    return [item for port in ports for item in (port if isinstance(port, list) else [port])]


def is_builtin(op: type[Op]) -> bool:
    return op.__module__.startswith("ge_emu.op_defs")


def _register(op: type[Op]) -> None:
    name = op.signature.name
    if name in REGISTRY and is_builtin(REGISTRY[name]) and not REGISTRY[name].is_replaceable:
        raise GeError(f"{name} is the name of a built-in op")
    if op.reference is Op.reference or not op.signature.outputs:
        raise GeError(f"op {name} needs an Output and a reference method")
    REGISTRY[name] = op
    for listener in _listeners:
        listener(op)


def is_stateful(node: ir.Node) -> bool:
    return is_ge(node) and node.op_type in REGISTRY and REGISTRY[node.op_type].stateful


def for_every_op(listener: Callable[[type[Op]], None]) -> None:
    """Call `listener` with each op, those defined later too."""
    _listeners.append(listener)
    for op in REGISTRY.values():
        listener(op)


def find_op(name: str) -> type[Op]:
    if name not in REGISTRY:
        raise unknown_name("op", name, REGISTRY)
    return REGISTRY[name]


def all_ops() -> Iterator[type[Op]]:
    return (REGISTRY[name] for name in sorted(REGISTRY))
