"""Runs a planned graph as one onnxruntime session."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from ge_emu.base.errors import GeError
from ge_emu.dialect.node import OpNode
from ge_emu.graph import ort
from ge_emu.graph.dtypes import ALL_TYPES, BFLOAT16, HALVES, is_among
from ge_emu.graph.tensor import Tensor, dtype_of
from ge_emu.passes.host.lowering import lower
from ge_emu.runtime import bridge
from ge_emu.runtime.library import library, library_path

_LARGE_BYTES = 2**14


class OrtModel:
    """Any ONNX model. Large weights are fed as inputs, which copies nothing and has no limit."""

    def __init__(self, model: ir.Model, threads: int | None) -> None:
        graph = model.graph
        self._weights = {}
        for name, value in list(graph.initializers.items()):
            array = Tensor(value).value
            if (
                array.nbytes >= _LARGE_BYTES
                and array.dtype in ALL_TYPES
                and array.dtype != BFLOAT16
            ):
                self._weights[name] = np.require(array, requirements=["C", "A"])
                del graph.initializers[name]
                value.const_value = None
                graph.inputs.append(value)
        library()  # keeps the library loaded for good
        self._session = ort.Session(model, threads or len(os.sched_getaffinity(0)), library_path())

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        try:
            return self._session.run({**self._weights, **feeds})
        except GeError:
            bridge.raise_pending()
            raise


class OnnxruntimeBackend:
    def __init__(self, graph: ir.Graph, threads: int | None) -> None:
        self._python_nodes: list[OpNode] = []
        self._model = OrtModel(
            lower(graph, native=True, carried=True, bridge=self._bridge), threads
        )
        self._halves = {
            value.name: Tensor(value).dtype
            for value in (*graph.inputs, *graph.outputs)
            if is_among(dtype_of(value), HALVES)
        }

    def _bridge(self, node: OpNode) -> int:
        self._python_nodes.append(node)
        return bridge.register(node)

    def run_carried(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """fp16 and bf16 outputs stay in the float32 that carries them."""
        carried = {
            name: feeds[name].astype(np.float32) for name in feeds.keys() & self._halves.keys()
        }
        return self._model.run({**feeds, **carried})

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        results = self.run_carried(feeds)
        return {
            n: r.astype(self._halves[n]) if n in self._halves else r for n, r in results.items()
        }
