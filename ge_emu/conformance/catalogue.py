"""What there is to say about each op, for `ge-emu ops` and the manual's table."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ge_emu.op_defs  # noqa: F401
from ge_emu.chips.catalogue import FAMILIES, LIST_NAMES, Support
from ge_emu.dialect.form import Form
from ge_emu.dialect.op import Op, Role, all_ops, find_op, is_cube_op
from ge_emu.dialect.signature import Attr
from ge_emu.dialect.vector import Elementwise
from ge_emu.graph.dtypes import ALL_TYPES


@dataclass(frozen=True)
class OpDescription:
    """One op, in the words that are printed."""

    name: str
    summary: str
    inputs: list[str]  # `?` marks an optional port, and `*` a list
    outputs: list[str]
    attributes: list[str]
    dtypes: list[str]  # of the port that has the most
    runs: str  # on float32, in the usual case
    chips: dict[str, str]


def _runs(op: type[Op]) -> str:
    """What usually computes the op: other ops, a native kernel, onnxruntime or its reference."""
    if issubclass(op, Form):
        return "other ops"
    has_native_kernel = op.is_native is not Op.is_native
    if issubclass(op, Elementwise):
        has_native_kernel = op.has_program()
    if has_native_kernel:
        return "native"
    return "onnxruntime" if op.onnx or op.lower is not Op.lower else "python"


def _port(name: str, is_list: bool, is_optional: bool = False) -> str:
    if is_optional:
        name = f"?{name}"
    return f"*{name}" if is_list else name


def _attribute(attr: Attr[Any]) -> str:
    default = f"{attr.default:g}" if isinstance(attr.default, float) else attr.default
    return attr.name if attr.required else f"{attr.name}={default}"


def _kernel(support: Support) -> str:
    if not support.ai_core:
        return "AI CPU" if support.ai_cpu else "no kernel"
    return f"{', '.join(map(str, support.dtypes))}; {LIST_NAMES[support.mix_list]} list"


def entry(name: str) -> OpDescription:
    op = find_op(name)
    signature = op.signature
    dtypes = max((port.dtypes for port in signature.inputs), key=len, default=ALL_TYPES)
    chips = {} if op.role is Role.VIEW or issubclass(op, Form) else FAMILIES
    kernel = op.kernel_name or name
    return OpDescription(
        name=name,
        summary=" ".join(inspect.cleandoc(op.__doc__ or "").split()),
        inputs=[_port(port.name, port.many, port.optional) for port in signature.inputs],
        outputs=[_port(port.name, port.many) for port in signature.outputs],
        attributes=list(map(_attribute, signature.attributes)),
        dtypes=list(map(str, dtypes)),
        runs=_runs(op),
        chips={
            family: _kernel(chip.support(kernel, is_cube=is_cube_op(kernel)))
            for family, chip in chips.items()
        },
    )


def entries() -> list[OpDescription]:
    return [entry(op.signature.name) for op in all_ops()]


def markdown(listed: Sequence[OpDescription]) -> str:
    def code(items: list[str]) -> str:
        return f"`{', '.join(items)}`" if items else ""

    rows = [
        (
            e.name,
            e.summary.replace("|", "\\|"),
            f"{code(e.inputs)} → {code(e.outputs)}",
            code(e.attributes),
            e.runs,
        )
        for e in listed
    ]
    header = [("Op", "Meaning", "Ports", "Attributes", "Runs as"), ("---",) * 5]
    return "\n".join(f"| {' | '.join(row)} |" for row in header + rows)
