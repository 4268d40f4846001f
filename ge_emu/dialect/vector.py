"""Element-wise ops, and the programs for the native vector kernel that they are written in."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import onnx_ir as ir

from ge_emu.dialect.op import Op, flatten
from ge_emu.graph import dims
from ge_emu.graph.dtypes import CARRIED, SATURATE
from ge_emu.graph.tensor import Tensor

UNROUNDED = "float32"
MAX_INPUTS = 64
# These give one of their operands, up to the sign, so what is rounded stays rounded.
_EXACT = {"copy", "relu", "neg", "abs", "max", "min", "clip"}


def rounding_of(op: Op) -> str:
    if op.result_dtype not in CARRIED:  # a float carries the integer
        return UNROUNDED
    return op.result_dtype.name + (".saturate" if op.attrs["overflow"] == SATURATE else "")


@dataclass(frozen=True)
class Register:
    text: str


class VectorProgram:
    """Call it with an opcode of native/vector/program.cc and operands to add an instruction.

    An operand is a Register, a number, a Tensor, or an array that broadcasts with the tensors.
    """

    def __init__(self, epilogue: bool = False) -> None:
        """In a cube kernel's `epilogue`, input 0 is the unrounded sum."""
        self.inputs: list[Any] = [None] if epilogue else []
        self._is_epilogue = epilogue
        self._lines: list[list[str]] = []
        self._registers: dict[ir.Value, Register] = {}
        self._roundings: dict[str, str] = {}

    def __call__(self, opcode: str, *operands: Any, rounding: str = UNROUNDED) -> Register:
        self._lines.append([opcode, rounding, *(self.operand(item).text for item in operands)])
        return Register(f"r{len(self._lines) - 1}")

    def __str__(self) -> str:
        return "\n".join(map(" ".join, self._lines))

    @property
    def does_nothing(self) -> bool:
        return self._lines == [["copy", UNROUNDED, "i0"]]

    def operand(self, item: Any) -> Register:
        if isinstance(item, Register):
            return item
        if isinstance(item, int | float):
            return Register(f"c{np.float32(item).view(np.uint32)}")
        if isinstance(item, Tensor) and item.source in self._registers:
            return self._registers[item.source]
        # Alone, a program needs its scalars as inputs: they may be what gives the output a rank.
        if isinstance(item, Tensor) and self._is_epilogue and item.is_scalar_constant:
            return self.operand(float(item.value.item()))
        self.inputs.append(item)
        register = Register(f"i{len(self.inputs) - 1}")
        if isinstance(item, Tensor):
            self._registers[item.source] = register
        return register

    def alias(self, output: ir.Value, register: Register) -> None:
        self._registers[output] = register

    def end_op(self, result: Any, rounding: str, output: ir.Value) -> None:
        """Round an op's result, and make it the operand that stands for `output` from now on."""
        register = self.operand(result)
        if register.text != f"r{len(self._lines) - 1}" or register.text in self._roundings:
            register = self("copy", register)
        opcode, _, *operands = line = self._lines[-1]
        if opcode not in _EXACT or any(self._roundings.get(text) != rounding for text in operands):
            line[1] = rounding
        self._roundings[register.text] = rounding
        self._registers[output] = register


class Elementwise(Op, abstract=True):
    """An op whose inputs broadcast. On floats it runs as a VectorProgram, alone or fused."""

    opcode: ClassVar[str] = ""

    def infer(self, *args: Any, **kwargs: Any) -> dims.Shape:
        return dims.broadcast(*(tensor.shape for tensor in flatten(args) if tensor))

    def vectorize(self, *args: Any, **kwargs: Any) -> Any:
        """Write the op into a VectorProgram, the first argument. Nothing is rounded in between."""
        program, *inputs = args
        return program(self.opcode, *inputs)

    @classmethod
    def has_program(cls) -> bool:
        return bool(cls.opcode) or cls.vectorize is not Elementwise.vectorize

    def is_native(self, *args: Any, **kwargs: Any) -> bool:
        tensors = [tensor for tensor in flatten(args) if tensor]
        return (
            self.has_program()
            and all(tensor.dtype in CARRIED for tensor in tensors)
            and len(tensors) <= MAX_INPUTS
        )

    def blocked_inputs(self, *args: Any, **kwargs: Any) -> list[Tensor]:
        shape = self.infer(*args)
        tensors = [t for t in flatten(args) if t and not (t.size == 1 and t.rank < 4)]

        def has_every_channel(tensor: Tensor) -> bool:
            # A constant can be given more axes when it is converted.
            return (tensor.rank == 4 or tensor.is_constant) and (
                dims.aligned(tensor.shape, 4)[1] == shape[1]
            )

        if len(shape) != 4 or self.result_dtype not in CARRIED:
            return []
        tensors = [t for t in tensors if has_every_channel(t) or not t.is_scalar_constant]
        return tensors if all(map(has_every_channel, tensors)) else []
