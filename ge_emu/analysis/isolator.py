"""The error that each node adds by itself."""

import contextlib
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from ge_emu.analysis.probe import name_outputs
from ge_emu.analysis.under_test import ModelUnderTest
from ge_emu.base.errors import GeError
from ge_emu.dialect.writer import Writer
from ge_emu.graph import edits, graphs
from ge_emu.graph.dtypes import ALL_TYPES, HALVES, carrier, is_among, onnx_type
from ge_emu.graph.tensor import Tensor, dtype_of


class Isolator:
    """Runs every node on the reference's tensors, so each shows only the error that it adds."""

    def __init__(self, tested: ModelUnderTest, tensors: set[str]) -> None:
        graph, context = tested.fused.typed()
        name_outputs(graph)
        tagged = {
            v: v.metadata_props.get(graphs.SOURCE_TENSOR, "")
            for node in graph
            for v in node.outputs
        }
        self._tensors = {
            v: tag
            for v, tag in tagged.items()
            if tag in tensors and is_among(dtype_of(v), ALL_TYPES)
        }
        self._exact = {
            self._cut(graph, value, context.precision.overflow): tag
            for value, tag in self._tensors.items()
        }
        edits.expose(graph, self._tensors)
        edits.make_names_unique(graph)
        self._outputs = {value.name or "": tag for value, tag in self._tensors.items()}
        self._backend = tested.runnable(graph, context)

    @staticmethod
    def _cut(graph: ir.Graph, value: ir.Value, overflow: str) -> ir.Value:
        dtype, maker, readers = Tensor(value).dtype, value.producer(), value.uses()
        exact = ir.val(f"{value.name}:exact", onnx_type(carrier(dtype)), value.shape)
        exact.meta.update(value.meta)
        graph.inputs.append(exact)
        stored = exact
        if dtype in HALVES:
            writer = Writer(graph, f"{value.name}:stored", before=maker)
            stored = writer.add("Cast", exact, dst_type=dtype, overflow=overflow).source
        for reader, index in readers:
            reader.replace_input_with(
                index, exact if graphs.is_inserted(reader, "Cast") else stored
            )
        return exact

    def run(self, feeds: Mapping[str, Any], reference: Mapping[str, Any]) -> dict[str, Any]:
        """Empty if the graph cannot run this way: rounding may change a data-dependent shape."""
        exact = {
            v.name or "": reference[tag].astype(dtype_of(v), copy=False)
            for v, tag in self._exact.items()
        }
        with contextlib.suppress(GeError):
            results = self._backend.run_carried({**feeds, **exact})
            return {tag: results[name] for name, tag in self._outputs.items()}
        return {}
