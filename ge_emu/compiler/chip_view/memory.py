"""Where each tensor would lie in the card's memory."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ge_emu.compiler.chip_view.steps import Schedule
from ge_emu.graph import dims, graphs


@dataclass(frozen=True)
class Block:
    """One tensor, with the views and parts that lie in it. `first` and `last` count steps."""

    tensor: str
    offset: int
    size: int
    first: int
    last: int


@dataclass(frozen=True)
class MemoryPlan:
    blocks: tuple[Block, ...]
    feature_bytes: int  # up to the end of the last block
    peak_live_bytes: int  # the least that any plan could take
    weight_bytes: int
    io_bytes: int  # the inputs and outputs, which are in the caller's buffers
    card_bytes: int | None  # None where the chip's files do not say
    unsized: tuple[str, ...]  # tensors of an open size, which are left out

    @property
    def total_bytes(self) -> int:
        return self.feature_bytes + self.weight_bytes + self.io_bytes

    @property
    def fits(self) -> bool | None:
        """None if that cannot be told."""
        if self.card_bytes is None:
            return None
        return False if self.total_bytes > self.card_bytes else None if self.unsized else True


def _aligned(size: int, block: int) -> int:
    """GE rounds a tensor up to 32 bytes and adds 32 more, and then rounds up its block."""
    return dims.ceil_div(dims.ceil_div(size, 32) * 32 + 32, block) * block


def plan_memory(schedule: Schedule, card_bytes: int | None, reuse: bool) -> MemoryPlan:
    graph = schedule.graph
    lives: dict[ir.Value, list[int]] = {}
    for place, step in enumerate(schedule.steps):
        for value in (*step.reads, *step.writes):
            lives.setdefault(schedule.root(value)[0], [place, place])[1] = place
    edge = {schedule.root(value)[0] for value in (*graph.inputs, *graph.outputs)}
    inner = [value for value in lives if value.const_value is None and value not in edge]
    unsized = [value for value in (*inner, *edge) if schedule.bytes(value) is None]
    inner = [value for value in inner if schedule.bytes(value) is not None]

    # Python's integers, since a model that is far too large is the very case to report.
    sizes = np.array([_aligned(schedule.bytes(value) or 0, 512) for value in inner], object)
    first, last = np.array([lives[value] for value in inner], int).reshape(-1, 2).T
    offsets = _packed(sizes, first, last) if reuse else np.cumsum(sizes) - sizes
    changes = np.zeros(len(schedule.steps) + 1, object)
    np.add.at(changes, first, sizes)
    np.subtract.at(changes, last + 1, sizes)
    weights = [v for scope in graphs.all_graphs(graph) for v in scope.initializers.values()]
    columns = offsets, sizes, first.tolist(), last.tolist()
    return MemoryPlan(
        tuple(Block(value.name or "", *rest) for value, *rest in zip(inner, *columns)),
        max(offsets + sizes, default=0),
        max(np.cumsum(changes)),
        sum(_aligned(schedule.bytes(value) or 0, 512) for value in weights),
        sum(_aligned(schedule.bytes(value) or 0, 32) for value in edge),
        card_bytes,
        tuple(sorted(value.name or "" for value in unsized)),
    )


def _packed(sizes: np.ndarray, first: np.ndarray, last: np.ndarray) -> np.ndarray:
    """From the largest down, each takes the lowest gap among those that live beside it."""
    offsets, is_placed = np.zeros(len(sizes), object), np.zeros(len(sizes), bool)
    for index in np.argsort(-sizes, kind="stable"):
        beside = np.flatnonzero(is_placed & (first <= last[index]) & (last >= first[index]))
        for start, size in sorted(zip(offsets[beside], sizes[beside])):
            if offsets[index] + sizes[index] <= start:
                break
            offsets[index] = max(offsets[index], start + size)
        is_placed[index] = True
    return offsets
