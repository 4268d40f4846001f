"""Rebuilds a kernel of several ops. Only the name of its code lists them.

An example is te_fused_op_conv2d_clip_by_value_<hash>.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ge_emu.ascend_files import kernel_code
from ge_emu.ascend_files.om_file import Operator
from ge_emu.compiler.real_om import cube, fixpipe, scalars
from ge_emu.compiler.real_om.ports import Unreadable, require
from ge_emu.compiler.real_om.wiring import (
    CUBE,
    Link,
    Sockets,
    Wiring,
    meaning,
    reads_a_result_twice,
    shares_a_result,
    wirings,
)
from ge_emu.compiler.real_om.writing import Held, KernelWriter
from ge_emu.frontend.ge_graph import Edge

AIPP = "aipp"
_TRANSDATA = "trans_data"
_FIXPIPE = "fix_pipe"
_IN_PLACE = "strided_write"  # puts its result into a Concat's memory, and changes no value
_CUBE_INPUTS = 4  # in newer files, where an absent input keeps its place
_LONGEST_NAME = 100  # of the members. A longer one may have been cut.
# The passes that fuse a tensor together with two of its consumers.
_SHARING_PASSES = ("TbeMultiOutputFusionPass", "TbeConvSigmoidMulQuantFusionPass")
_INSTRUCTIONS = {"Add": kernel_code.ADD, "Mul": kernel_code.MULTIPLY}


@dataclass(frozen=True)
class _Member:
    """An element-wise op that can be fused."""

    op_type: str
    sockets: Sockets
    # Reads its attributes, given the kernel and the words of all its members.
    attributes: Callable[[KernelWriter, Sequence[str]], dict[str, Any]] | None = None


_UNARY = Sockets(1)
_COMMUTING = Sockets(2, commutes=True)
_MEMBERS = {
    "abs": _Member("Abs", _UNARY),
    "add": _Member("Add", _COMMUTING),
    "bninference_d": _Member("BNInferenceD", Sockets(1, parameters=2)),
    "clip_by_value": _Member("ClipByValue", Sockets(1, parameters=2)),
    "eltwise": _Member("Add", _COMMUTING, scalars.eltwise),
    "exp": _Member("Exp", _UNARY, scalars.exp),
    "hard_sigmoid": _Member("HardSigmoid", _UNARY, scalars.hard_sigmoid),
    "hard_swish": _Member("HardSwish", _UNARY),
    "leaky_relu": _Member("LeakyRelu", _UNARY, scalars.leaky_relu),
    "maximum": _Member("Maximum", _COMMUTING),
    "minimum": _Member("Minimum", _COMMUTING),
    "mish": _Member("Mish", _UNARY),
    "mul": _Member("Mul", _COMMUTING),
    "neg": _Member("Neg", _UNARY),
    "prelu": _Member("PRelu", Sockets(1, parameters=1)),
    "real_div": _Member("RealDiv", Sockets(2)),
    "relu": _Member("Relu", _UNARY),
    "relu6": _Member("Relu6", _UNARY),
    "sigmoid": _Member("Sigmoid", _UNARY),
    "softplus": _Member("Softplus", _UNARY),
    "sqrt": _Member("Sqrt", _UNARY),
    "sub": _Member("Sub", Sockets(2)),
    "swish": _Member("Swish", _UNARY, scalars.swish),
    "tanh": _Member("Tanh", _UNARY),
}
_WORDS = {*_MEMBERS, *cube.BY_WORD, *cube.PRODUCT_WORDS, AIPP, _TRANSDATA, _FIXPIPE, _IN_PLACE}
# The longest word that is known, or else any.
_WORD = re.compile(f"({'|'.join(sorted(_WORDS, key=len, reverse=True))}|[^_]+)(?:_|$)")


def member_words(op: Operator) -> list[str]:
    """The words for a fused op's members, in order. An op that stands alone has none."""
    match = re.match(r"te_fused_op_(\w{1,2000}?)_[0-9a-f]{16}", op.kernel_name)
    return _WORD.findall(match[1]) if match else []


def write_elementwise(
    kernel: KernelWriter, op_type: str, inputs: Sequence[Held | Edge], attrs: dict[str, Any]
) -> Edge:
    """Write an element-wise op, and spell out those that only atc has."""
    if op_type == "Relu6":
        bounds = (np.array(bound, kernel.output.dtype) for bound in (0, 6))
        return kernel.add("ClipByValue", *inputs, *bounds)
    if op_type == "BNInferenceD":
        x, shift, scale = inputs
        return kernel.add("Mul", kernel.add("Add", x, shift), scale)
    return kernel.add(op_type, *inputs, **attrs)


def write_fused(kernel: KernelWriter, words: Sequence[str]) -> Edge:
    """Write the members of a kernel. AIPP, if it leads them, has been put on the graph's input."""
    unknown = [word for word in words if word not in _WORDS]
    require(not unknown, f"there is no rule for its fused {'_'.join(unknown)}")
    require(len("_".join(words)) < _LONGEST_NAME, "the name of its code may lack some members")
    require(len(kernel.op.outputs) == 1, "it does not say which member gives which output")
    start = 1 if words[0] in (AIPP, _TRANSDATA) else 0
    lead = words[start] if start < len(words) else ""
    has_cube = lead in (*cube.BY_WORD, *cube.PRODUCT_WORDS)
    tail = list(words[start + 1 :] if has_cube else words)
    has_fixpipe = has_cube and tail[:1] == [_FIXPIPE]
    if has_fixpipe:
        del tail[0]
    if tail[-1:] == [_IN_PLACE] or (lead in cube.PRODUCT_WORDS and tail[-1:] == [_TRANSDATA]):
        del tail[-1]
    misplaced = [word for word in tail if word not in _MEMBERS]
    if words[0] == _TRANSDATA and lead not in cube.PRODUCT_WORDS:
        misplaced.append(_TRANSDATA)
    require(not misplaced, f"there is no rule for {'_'.join(misplaced)} at that place in a kernel")
    require(has_cube or tail, "it has no member that computes")
    members = [_MEMBERS[word] for word in tail]
    has_bias, wiring = _the_wiring(kernel, members, has_cube, has_fixpipe)

    results: dict[Link, Edge] = {}
    if lead in cube.PRODUCT_WORDS:
        results[CUBE] = cube.fused_product(kernel, has_bias, words[0] == _TRANSDATA)
    elif has_cube:
        results[CUBE] = cube.BY_WORD[lead](kernel, has_bias, True)
    if has_fixpipe:
        results[CUBE] = fixpipe.write_fixpipe(kernel, results[CUBE])
    for number, (member, links) in enumerate(zip(members, wiring)):
        inputs = [
            _input(kernel, member, place, link.number) if link.is_input else results[link]
            for place, link in enumerate(links)
        ]
        attrs = member.attributes(kernel, words) if member.attributes else {}
        results[Link(number, False)] = write_elementwise(kernel, member.op_type, inputs, attrs)
    return results[Link(len(members) - 1, False)]


def _input(kernel: KernelWriter, member: _Member, place: int, index: int) -> Held:
    is_per_channel = place >= member.sockets.operands and member.op_type != "ClipByValue"
    return kernel.per_channel(index) if is_per_channel else kernel.operand(index)


def _bias_readings(kernel: KernelWriter, has_fixpipe: bool) -> list[tuple[bool, int]]:
    """Each way to read a cube op's inputs: whether it has a bias, and where its tail's begin."""
    has_third = cube.BIAS in kernel.used
    if has_fixpipe:
        return [(has_third, fixpipe.END_OF_INPUTS)]
    if not all(kernel.sources[:_CUBE_INPUTS]):
        require(_CUBE_INPUTS - 1 not in kernel.used, "its cube op has a fourth input")
        return [(has_third, _CUBE_INPUTS)]
    readings = [(False, cube.BIAS)]
    if has_third and len(kernel.port(cube.BIAS).desc.origin_shape) == 1:
        readings.append((True, cube.BIAS + 1))
    return readings


def _the_wiring(
    kernel: KernelWriter, members: list[_Member], has_cube: bool, has_fixpipe: bool
) -> tuple[bool, Wiring]:
    """Whether the cube op has a bias, and the one wiring of the members that is possible."""
    sockets = [member.sockets for member in members]
    readings = _bias_readings(kernel, has_fixpipe) if has_cube else [(False, 0)]
    possible = {}
    for has_bias, start in readings:
        inputs = [index for index in kernel.used if index >= start]
        for wiring in wirings(sockets, inputs, has_cube):
            if _is_possible(kernel, members, wiring):
                key = meaning(sockets, wiring, kernel.op.reads.__getitem__)
                possible[has_bias, key] = has_bias, wiring
    require(possible, "its inputs do not fit its members")
    require(len(possible) == 1, f"its members can be wired in {len(possible)} ways that differ")
    ((has_bias, wiring),) = possible.values()
    # If a newer atc listed an input only once, a second use of it would look like this too.
    is_shown = _is_from_sharing_pass(kernel.op) or _has_vector_code(kernel)
    require(is_shown or not shares_a_result(wiring), "it does not show which tensor it reads twice")
    require(not any(map(reads_a_result_twice, wiring)), "its inputs do not fit its members")
    return has_bias, wiring


def _is_from_sharing_pass(op: Operator) -> bool:
    passes = [op.attrs.one("pass_name_ub", ""), op.attrs.one("pass_name", "")]
    return any(name in _SHARING_PASSES for name in (*passes, *op.attrs.many("pass_name", str)))


def _has_vector_code(kernel: KernelWriter) -> bool:
    return bool(kernel.code_if_readable and kernel.code_if_readable.vectors)


def _is_possible(kernel: KernelWriter, members: list[_Member], wiring: Wiring) -> bool:
    """Whether nothing in the file rules a wiring out."""
    for member, links in zip(members, wiring):
        if reads_a_result_twice(links) and _rules_out_one_operand(kernel, member.op_type):
            return False
        for place, link in enumerate(links):
            if link.is_input and not _fits(kernel, member, place, link.number):
                return False
    return True


def _rules_out_one_operand(kernel: KernelWriter, op_type: str) -> bool:
    """Whether the file shows that no member of this type has one tensor on both sides."""
    code = kernel.code_if_readable
    if code and _INSTRUCTIONS.get(op_type) in code.vectors:
        return _INSTRUCTIONS[op_type] not in code.on_one_operand
    return _is_from_sharing_pass(kernel.op)


def _fits(kernel: KernelWriter, member: _Member, place: int, index: int) -> bool:
    """Whether an input has a format and a shape that this socket can take."""
    try:
        _input(kernel.trial(), member, place, index)
    except Unreadable:
        return False
    return True
