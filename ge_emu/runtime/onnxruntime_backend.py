"""Runs a planned graph as one onnxruntime session."""

import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime

from ge_emu import interruption
from ge_emu.errors import GeError
from ge_emu.passes.lowering import lower
from ge_emu.runtime import bridge
from ge_emu.runtime.library import library, library_path
from ge_emu.schema import standard
from ge_emu.schema.bound import Bound
from ge_emu.schema.dtypes import ALL_TYPES, BFLOAT16, HALVES, is_among
from ge_emu.schema.tensor import Tensor, dtype_of

_LARGE_BYTES = 2**14
_FAILED_NODE = re.compile(r".*Name:'(.*)#\d+' Status Message: (.*)")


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
        options = standard.session_options(threads or len(os.sched_getaffinity(0)))
        # Idle workers spin, and would take the cores from whatever runs next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        library()  # keeps the library loaded for good
        options.register_custom_ops_library(library_path())
        with standard.ort_errors("onnxruntime cannot load the model"):
            self._session = standard.open_session(standard.serialized(model), options)
        self._outputs = [output.name for output in self._session.get_outputs()]

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        interruption.running.add(options := onnxruntime.RunOptions())
        try:
            results = self._session.run(self._outputs, {**self._weights, **feeds}, options)
        except standard.ORT_ERRORS as error:
            bridge.raise_pending()
            reason = standard.ort_reason(error)
            failed = _FAILED_NODE.search(reason)
            raise GeError(
                f"node {failed[1]!r} failed: {failed[2]}" if failed else reason
            ) from error
        finally:
            interruption.running.discard(options)
        return dict(zip(self._outputs, results))


class OnnxruntimeBackend:
    def __init__(self, graph: ir.Graph, threads: int | None) -> None:
        self._python_nodes: list[Bound] = []
        self._model = OrtModel(
            lower(graph, native=True, carried=True, bridge=self._bridge), threads
        )
        self._halves = {
            value.name: Tensor(value).dtype
            for value in (*graph.inputs, *graph.outputs)
            if is_among(dtype_of(value), HALVES)
        }

    def _bridge(self, node: Bound) -> int:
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
