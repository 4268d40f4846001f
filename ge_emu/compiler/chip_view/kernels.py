"""The list of kernels, as a card's profile would have it."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ge_emu.base.files import csv_text
from ge_emu.chips.catalogue import CUBE_OPS
from ge_emu.compiler.chip_view.steps import Schedule
from ge_emu.compiler.chip_view.timing import Estimator
from ge_emu.graph import graphs
from ge_emu.graph.dtypes import ge_name
from ge_emu.graph.tensor import dtype_of
from ge_emu.passes.base import Context


@dataclass(frozen=True)
class StoredTensor:
    shape: tuple[int, ...] | None  # in its format; None if a size is open
    dtype: str
    format: str


@dataclass(frozen=True)
class Group:
    """Ops that run as one. As in a card's profile, it has all their names and the first's type."""

    name: str
    op_type: str
    op_types: tuple[str, ...]
    origin: tuple[str, ...]  # the source nodes' names

    @classmethod
    def of(cls, members: list[ir.Node]) -> "Group":
        # A standard node's kernel also holds the Casts that round for it.
        shown = [node for node in members if not graphs.is_ge(node)] or members
        op_types = tuple(node.op_type for node in shown)
        name = "".join(node.name or "" for node in shown)
        return cls(name, op_types[0], op_types, tuple(graphs.origin(*shown)))


@dataclass(frozen=True)
class Kernel(Group):
    """A group on the chip."""

    task_type: str
    inputs: tuple[StoredTensor, ...]
    outputs: tuple[StoredTensor, ...]
    microseconds: float | None  # an estimate
    bound: str | None


def list_kernels(schedule: Schedule, context: Context) -> list[Kernel]:
    rates = context.chip.rates
    estimator = rates and Estimator(schedule, rates, context.options["enable_small_channel"])

    def stored(values: Sequence[ir.Value]) -> tuple[StoredTensor, ...]:
        return tuple(
            StoredTensor(schedule.shape(v), str(dtype_of(v) or "sequence"), schedule.format(v))
            for v in values
        )

    kernels = []
    for step in schedule.steps:
        if step.is_kernel:
            group = Group.of(step.members)
            unit = graphs.AI_CORE if CUBE_OPS & {*group.op_types} else context.chip.vector_task
            microseconds, bound = (estimator and estimator.estimate(step)) or (None, None)
            kernels.append(
                Kernel(
                    **vars(group),
                    task_type=step.members[0].metadata_props.get(graphs.ENGINE, unit),
                    inputs=stored(step.reads),
                    outputs=stored(step.writes),
                    microseconds=microseconds,
                    bound=bound,
                )
            )
    return kernels


def op_summary(kernels: Sequence[Kernel]) -> str:
    def described(tensors: Sequence[StoredTensor]) -> list[str]:
        shapes = ("?" if t.shape is None else ",".join(map(str, t.shape)) for t in tensors)
        dtypes = (ge_name(tensor.dtype) for tensor in tensors)
        return [";".join(cells) for cells in (shapes, dtypes, (t.format for t in tensors))]

    header = ["Op Name", "OP Type", "Task Type", "Task Duration(us)"]
    for side in ("Input", "Output"):
        header += [f"{side} Shapes", f"{side} Data Types", f"{side} Formats"]
    rows = [
        [
            *(kernel.name, kernel.op_type, kernel.task_type),
            "" if kernel.microseconds is None else f"{kernel.microseconds:.3f}",
            *described(kernel.inputs),
            *described(kernel.outputs),
            kernel.bound or "",
            "estimate by ge-emu",
        ]
        for kernel in kernels
    ]
    return csv_text([[*header, "Bound By", "Duration Source"], *rows], text_columns=(0, 1))
