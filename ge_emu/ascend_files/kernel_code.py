"""Reads the constants that a kernel's machine code hands to the chip's units. It never runs it.

The encoding has no public specification. It is inferred from files for the Ascend310, the 310B and
the SS928. An instruction is a little-endian word of 32 bits:

    bits 31-24   23-22    21-17   16-12    11-7     6-2      1-0
    opcode       a mode   target  first    second   third    a variant

The four fields of 5 bits name registers. Opcode 7 puts bits 15-0 into one quarter of its target,
and clears the rest unless bit 16 is set.
"""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

# The constants that a register can hold at one place in the code, or None if it is computed there.
Values = frozenset[int] | None

# Generations of the AI Core, by the flags in the ELF header.
FIRST_CORE = 0
FIXPIPE_CORE = 0x950000

_ELF = b"\x7fELF\x02\x01"  # 64 bits, little-endian
_AI_CORE = 0x1029  # ELF's number of the machine
_MOST_WORDS = 2**18
_MOST_VALUES = 64
_MOST_SWEEPS = 12

# Opcodes
_SPECIAL = 0x02
_STORE = 0x04
_CONSTANT = 0x07
_PAIR = 0x09  # loads its target and its second register
_FIRST_OF_UNITS = 0x40  # from here on, an instruction writes no register
_WINDOW_LOADS = (0x63, 0x65)
_FIXPIPES = (0xC1, 0xC2)
# The upper halves of a jump, and of one with a condition. The lower half counts words.
_JUMP = 0x4000
_BRANCH = 0x4020
# The low 12 bits of opcode 2.
_COPY = 0x800
_SET_SPECIAL = 0x900
_COMPARE = 14  # the low 4 bits of opcode 0
# Special registers
_FEATURE_MAP = 10
_SLOPES = 61

# What the first core's vector unit does, by opcode and variant.
ADD = "add"
MULTIPLY = "multiply"
ADD_SCALAR = "add a scalar"
MULTIPLY_BY_SCALAR = "multiply by a scalar"
MAXIMUM = "maximum"
FILL = "fill"
RELU = "relu"
_BINARY = {(0x85, 0): ADD, (0x87, 0): MAXIMUM, (0x89, 0): MULTIPLY, (0x89, 1): MULTIPLY}
_WITH_SCALAR = {(0x97, 0): ADD_SCALAR, (0x97, 1): MULTIPLY_BY_SCALAR}
# These two have a number in the place of their second register.
_FILL = (0x82, 0)
_RELU = (0x83, 3)
_FLOATS: dict[int, np.dtype] = {1: np.dtype("<f2"), 3: np.dtype("<f4")}  # by mode


@dataclass
class KernelCode:
    """What one kernel's instructions are given. None stands for a value that the code computes."""

    core: int
    windows: set[int | None] = field(default_factory=set)  # of its loads of a convolution's input
    feature_maps: set[int | None] = field(default_factory=set)  # which those loads read
    fixpipes: set[int | None] = field(default_factory=set)  # the settings of the FixPipe unit
    slopes: set[int | None] = field(default_factory=set)  # that unit's two scalars
    # The rest are read on the first core alone. By kind of vector instruction, its scalars.
    vectors: dict[str, set[float | None]] = field(default_factory=dict)
    on_one_operand: set[str] = field(default_factory=set)  # kinds that read one tensor twice


def bits(value: int, first: int, count: int) -> int:
    return value >> first & (1 << count) - 1


def read_code(binary: bytes) -> KernelCode | None:
    """Read an ELF file. Returns None if it holds no code for a core that is known."""
    text = _text_section(binary)
    if not text or not any(text) or len(text) > 4 * _MOST_WORDS:
        return None
    (core,) = struct.unpack_from("<I", binary, 48)
    if core not in (FIRST_CORE, FIXPIPE_CORE):
        return None
    words = np.frombuffer(text, "<u4", len(text) // 4).tolist()
    at_targets: dict[int, list[Values]] = {}
    for _ in range(_MOST_SWEEPS):  # until the loops add no value
        code = KernelCode(core)
        before = dict(at_targets)
        for word, registers in _sweep(words, at_targets):
            _note(code, word, registers)
        if all(before.get(target) == at_targets.get(target) for target in _loop_starts(words)):
            return code
    return None


def _text_section(binary: bytes) -> bytes:
    try:
        (machine,) = struct.unpack_from("<H", binary, 18)
        (table,) = struct.unpack_from("<Q", binary, 40)
        row_size, count, of_names = struct.unpack_from("<HHH", binary, 58)
        if not binary.startswith(_ELF) or machine != _AI_CORE:
            return b""
        rows = [struct.unpack_from("<I20xQQ", binary, table + n * row_size) for n in range(count)]
        _, names, _ = rows[of_names]
        for name, start, size in rows:
            if binary.startswith(b".text\0", names + name) and start + size <= len(binary):
                return binary[start : start + size]
    except (struct.error, IndexError, OverflowError):
        pass
    return b""


def _jump_target(index: int, word: int) -> int | None:
    if word >> 16 not in (_JUMP, _BRANCH):
        return None
    return index + (bits(word, 0, 16) ^ 0x8000) - 0x8000


def _loop_starts(words: Sequence[int]) -> Iterator[int]:
    for index, word in enumerate(words):
        target = _jump_target(index, word)
        if target is not None and target <= index:
            yield target


def _joined(first: list[Values] | None, second: list[Values]) -> list[Values]:
    """The registers where two paths meet."""
    if first is None:
        return list(second)
    unions = (a if a is b else a and b and a | b for a, b in zip(first, second))
    return [values if values and len(values) <= _MOST_VALUES else None for values in unions]


def _sweep(
    words: Sequence[int], at_targets: dict[int, list[Values]]
) -> Iterator[tuple[int, list[Values]]]:
    """Yield each instruction that sets no plain register, with the constants that reach it.

    `at_targets` has the registers that jumps bring to each place, and gains what this sweep finds.
    """
    registers: list[Values] | None = [None] * 32
    for index, word in enumerate(words):
        if index in at_targets:
            registers = _joined(registers, at_targets[index])
        target = _jump_target(index, word)
        if registers is None:  # only a later jump can lead here
            continue
        if target is not None:
            at_targets[target] = _joined(at_targets.get(target), registers)
            if word >> 16 == _JUMP:
                registers = None
        elif word >> 24 >= _FIRST_OF_UNITS or _sets_special(word):
            yield word, registers
        else:
            _write_register(word, registers)


def _sets_special(word: int) -> bool:
    return word >> 24 == _SPECIAL and bits(word, 0, 12) == _SET_SPECIAL


def _write_register(word: int, registers: list[Values]) -> None:
    opcode = word >> 24
    mode = bits(word, 22, 2)
    target = bits(word, 17, 5)
    if opcode == _CONSTANT:
        kept = registers[target] if bits(word, 16, 1) else frozenset([0])
        mask = 0xFFFF << 16 * mode
        part = bits(word, 0, 16) << 16 * mode
        registers[target] = kept and frozenset(value & ~mask | part for value in kept)
    elif opcode == _SPECIAL and mode == 0 and bits(word, 0, 12) == _COPY:
        registers[target] = registers[bits(word, 12, 5)]
    elif opcode != _STORE and not (opcode == 0 and bits(word, 0, 4) == _COMPARE):
        registers[target] = None
        if opcode == _PAIR:
            registers[bits(word, 7, 5)] = None


def _note(code: KernelCode, word: int, registers: list[Values]) -> None:
    """Add what one instruction is given to `code`."""
    opcode = word >> 24
    first = registers[bits(word, 12, 5)] or [None]
    third = registers[bits(word, 2, 5)] or [None]
    if _sets_special(word):
        special = bits(word, 17, 7)
        if special == _FEATURE_MAP:
            code.feature_maps.update(first)
        elif special == _SLOPES:
            code.slopes.update(first)
    elif opcode in _WINDOW_LOADS:
        code.windows.update(third)
    elif code.core == FIRST_CORE:
        _note_vector(code, word, registers)
    elif opcode in _FIXPIPES and bits(word, 22, 2) == 0:
        code.fixpipes.update(third)


def _note_vector(code: KernelCode, word: int, registers: list[Values]) -> None:
    opcode = word >> 24
    first = bits(word, 12, 5)
    second = bits(word, 7, 5)
    dtype = _FLOATS.get(bits(word, 22, 2))
    if dtype is None:
        return
    if kind := _BINARY.get((opcode, bits(word, 0, 2))):
        code.vectors.setdefault(kind, set())
        if first == second or (registers[first] and registers[first] == registers[second]):
            code.on_one_operand.add(kind)
    elif kind := _WITH_SCALAR.get((opcode, bits(word, 0, 2))):
        code.vectors.setdefault(kind, set()).update(_floats(registers[second], dtype))
    elif (opcode, second) == _FILL:
        code.vectors.setdefault(FILL, set()).update(_floats(registers[first], dtype))
    elif (opcode, second) == _RELU:
        code.vectors.setdefault(RELU, set())


def _floats(values: Values, dtype: np.dtype) -> list[float | None]:
    if values is None:
        return [None]
    return [float(np.frombuffer(value.to_bytes(8, "little"), dtype)[0]) for value in values]
