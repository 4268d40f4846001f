"""Runs a model with one keep_dtype list after another, and redoes only what each changes.

The fused graph is cut into chunks, which pass on float32. That is exact as long as a node's dtype
does not depend on its neighbours': rounding a rounded value again changes nothing.
"""

import math
from collections import OrderedDict
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir

from ge_emu.analysis.runnable import Run
from ge_emu.analysis.tags import expose_tagged
from ge_emu.analysis.variant import Variant
from ge_emu.graph import collector, graphs
from ge_emu.graph.dtypes import ALL_TYPES, is_among
from ge_emu.graph.tensor import dtype_of
from ge_emu.passes.dtypes.selection import note_foldable
from ge_emu.runtime.feeds import Feeds
from ge_emu.runtime.onnxruntime_backend import Outputs, every_core

_MOST_CHUNKS = 128
_LEAST_NODES = 12
_VERSIONS = 3  # of each chunk's session
_SPARE_BYTES = 2**27  # of the weights in sessions besides each chunk's last
_BYTES_BETWEEN_COLLECTIONS = 2**26  # of weights built into sessions, whose copies are in cycles
_BYTES_BETWEEN_TRIMS = 2**26  # of results, which leave gaps in the heap that nothing reuses
_MOST_THREADS = 4  # each session has its own
_SNAPSHOT_BYTES = 2**28
_RUN_COST = 0.05  # of a node, where building it costs 1
_FRAME_COST = 0.0025  # the same for a frame of a stream, whose tensors are small


class _Chunk:
    """Some consecutive nodes of the fused graph, with the sessions that were last built of them.

    `needed` holds the values that are read after it.
    """

    def __init__(
        self, nodes: list[ir.Node], needed: set[ir.Value], foldable: set[ir.Value]
    ) -> None:
        members = set(nodes)
        read = dict.fromkeys(value for node in nodes for value in graphs.values_read(node))
        outer = [value for value in read if value.producer() not in members]
        inner = [n for node in nodes for body in graphs.subgraphs(node) for n in body.all_nodes()]
        self.nodes = nodes
        self.inputs = [value for value in outer if value.const_value is None]
        self.outputs = [value for node in nodes for value in node.outputs if value in needed]
        self.names = frozenset(graphs.origin(*nodes, *inner))
        self.sessions: OrderedDict[frozenset[str], Run] = OrderedDict()  # by the kept names
        self._constants = [value for value in outer if value.const_value is not None]
        self.weight_bytes = sum(v.const_value.nbytes for v in outer if v.const_value is not None)
        self._foldable = foldable

    def graph(self, whole: ir.Graph) -> ir.Graph:
        """A copy of these nodes as a graph of their own."""
        graph = ir.GraphView(
            self.inputs,
            self.outputs,
            nodes=self.nodes,
            initializers=self._constants,
            opset_imports=whole.opset_imports,
        ).clone()
        for value, copied in zip(self.inputs, graph.inputs):
            if value in self._foldable:
                copied.metadata_props[graphs.COUNTS_SIZES] = ""
        return graph


def _cut(graph: ir.Graph, results: Collection[ir.Value], size: int) -> list[_Chunk]:
    """Cut a graph into chunks of at least `size` nodes, only where plain tensors cross."""
    nodes = list(graph)
    foldable = set[ir.Value]()
    for node in nodes:
        note_foldable(node, foldable)
    chunks = []
    needed = set(results)
    live = set(results)
    members = []
    for node in reversed(nodes):
        members.append(node)
        live.difference_update(node.outputs)
        live.update(value for value in graphs.values_read(node) if value.producer())
        can_cut = len(members) >= size and all(is_among(dtype_of(v), ALL_TYPES) for v in live)
        if can_cut or node is nodes[0]:
            chunks.append(_Chunk(members[::-1], needed, foldable))
            needed = set(live)
            members = []
    return [chunk for chunk in chunks[::-1] if chunk.outputs]


class _Snapshot(NamedTuple):
    """The tensors that are live after some chunks."""

    tensors: Outputs
    new_bytes: int  # those that no earlier snapshot holds


class Chunks:
    """Owns the chunks of one gear, their sessions, and a bounded cache of their results."""

    def __init__(self, variant: Variant, threads: int | None) -> None:
        self._variant = variant
        self._threads = min(threads or every_core(), _MOST_THREADS)
        graph = variant.fused.graph.clone()
        self._results = expose_tagged(graph, variant.parts)
        self._results |= {value.name or "": value for value in graph.outputs}
        # In a mixed mode, and in a narrow source, a node's dtype depends on its neighbours'.
        if "mix" in variant.compiled.precision_mode or variant.narrow_in_source:
            size = len(graph)
        else:
            size = max(_LEAST_NODES, math.ceil(len(graph) / _MOST_CHUNKS))
        self._chunks = _cut(graph, [v for v in self._results.values() if v.producer()], size)
        self._last_use = {v.name: i for i, chunk in enumerate(self._chunks) for v in chunk.inputs}
        self._last_use |= {value.name: len(self._chunks) for value in self._results.values()}
        # By the input, and by what each chunk so far keeps.
        self._snapshots: OrderedDict[object, _Snapshot] = OrderedDict()
        self._built_bytes = 0
        self._result_bytes = 0
        self.work = 0.0  # a measure of the time so far, which is the same on every machine

    def _session(self, chunk: _Chunk, kept: frozenset[str]) -> Run:
        if kept not in chunk.sessions:
            fused = self._variant.fused
            precision = replace(fused.context.precision, keep=self._variant.keep_dtype | kept)
            graph, _ = replace(fused, graph=chunk.graph(fused.graph)).typed(precision)
            runnable = self._variant.unfused_runnable(graph)
            chunk.sessions[kept] = runnable.start(self._threads, keeps_memory=False)
            self.work += len(chunk.nodes)
            if len(chunk.sessions) > _VERSIONS:
                chunk.sessions.popitem(last=False)
            self._bound_memory(chunk)
        chunk.sessions.move_to_end(kept)
        return chunk.sessions[kept]

    def _bound_memory(self, chunk: _Chunk) -> None:
        """Drop the older sessions of a chunk that has a new one, if too many weights are spare."""
        spare = sum(other.weight_bytes * max(len(other.sessions) - 1, 0) for other in self._chunks)
        while spare > _SPARE_BYTES and len(chunk.sessions) > 1:
            chunk.sessions.popitem(last=False)
            spare -= chunk.weight_bytes
        self._built_bytes += chunk.weight_bytes
        if self._built_bytes > _BYTES_BETWEEN_COLLECTIONS:
            self._built_bytes = 0
            collector.free_now()

    def run(self, identity: object, sample: Feeds, names: frozenset[str]) -> Outputs:
        """The outputs and their parts with these nodes kept. `identity` stands for the input."""
        kept = [chunk.names & names for chunk in self._chunks]
        keys = [(identity, *kept[: index + 1]) for index in range(len(kept))]
        done = max((i + 1 for i, key in enumerate(keys) if key in self._snapshots), default=0)
        live = self._snapshots[keys[done - 1]].tensors if done else dict(sample)
        for index in range(done, len(self._chunks)):
            chunk = self._chunks[index]
            results = self._session(chunk, kept[index])(live)
            self.work += _RUN_COST * len(chunk.nodes)
            live = {n: x for n, x in (live | results).items() if self._last_use.get(n, -1) > index}
            new_bytes = sum(getattr(x, "nbytes", 0) for x in results.values())
            self._remember(keys[index], _Snapshot(live, new_bytes))
        return self._results_among(live)

    def run_frame(self, frame: Feeds, names: frozenset[str]) -> Outputs:
        """The results for an input that will not come again, so that nothing is remembered."""
        live = dict(frame)
        for chunk in self._chunks:
            live |= self._session(chunk, chunk.names & names)(live)
            self.work += _FRAME_COST * len(chunk.nodes)
        return self._results_among(live)

    def _results_among(self, live: Outputs) -> Outputs:
        constants = {v.name: v.const_value.numpy() for v in self._results.values() if v.const_value}
        tensors = live | constants
        return {key: tensors[value.name] for key, value in self._results.items()}

    def _remember(self, key: object, snapshot: _Snapshot) -> None:
        self._snapshots[key] = snapshot
        while sum(held.new_bytes for held in self._snapshots.values()) > _SNAPSHOT_BYTES:
            self._snapshots.popitem(last=False)
        self._result_bytes += snapshot.new_bytes
        if self._result_bytes > _BYTES_BETWEEN_TRIMS:
            self._result_bytes = 0
            collector.return_freed_memory()
