"""Whether leaving the range matters: put what the chip made of it into an exact run, and see."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from ge_emu.analysis.metrics import relative_distance
from ge_emu.analysis.probe import Site
from ge_emu.analysis.under_test import ModelUnderTest
from ge_emu.base.errors import GeError
from ge_emu.chips.catalogue import IDEAL
from ge_emu.dialect.writer import Writer
from ge_emu.graph import edits, graphs
from ge_emu.graph.dtypes import FLOAT32, onnx_type
from ge_emu.graph.tensor import Tensor
from ge_emu.passes.dtypes.precision import ALL_FP32, Precision
from ge_emu.passes.pipeline import choose_dtypes

# About what rounding to fp16 costs a whole model anyway.
NOTICEABLE = 1e-3

# Which elements of a tensor left the range, and what the chip made of them.
Damage = tuple[Any, Any]


class HarmTest:
    """The fused graph in fp32, with a way to overwrite elements at each site."""

    def __init__(self, tested: ModelUnderTest, sites: Sequence[Site]) -> None:
        graph = tested.fused.graph.clone()
        nodes = {node.name: node for node in graph}
        self._inputs: dict[Site, tuple[ir.Value, ir.Value]] = {}
        for number, site in enumerate(sites):
            where = ir.val(f"ge_emu.where{number}", ir.DataType.BOOL)
            values = ir.val(f"ge_emu.values{number}", onnx_type(FLOAT32))
            graph.inputs.extend(self._inputs.setdefault(site, (where, values)))
            for name, side, index in site.ports:
                self._overwrite(nodes[name], side, index, where, values)
        exact = replace(
            tested.fused.context,
            chip=IDEAL,
            precision=Precision(ALL_FP32, edge_dtypes=tested.input_dtypes),
            findings=[],
        )
        choose_dtypes(graph, exact)
        self._backend = tested.runnable(graph)

    @staticmethod
    def _overwrite(node: ir.Node, side: str, index: int, where: ir.Value, values: ir.Value) -> None:
        exact = node.outputs[index] if side == "output" else node.inputs[index]
        assert exact is not None
        writer = Writer(graphs.graph_of(node), f"{node.name}_overwritten", before=node)
        typed = writer.add("Cast", values, dst_type=Tensor(exact).dtype)
        mixed = writer.add("SelectV2", where, typed, exact).source
        mixed.shape = exact.shape
        if side == "output":
            node.append(writer.written)
            edits.hand_over(exact, mixed)
        else:
            node.replace_input_with(index, mixed)

    def covers(self, sites: Sequence[Site]) -> bool:
        return self._inputs.keys() >= set(sites)

    def _run(self, feeds: Mapping[str, Any], damages: Mapping[Site, Damage]) -> dict[str, Any]:
        given = dict(feeds)
        for site, (where, values) in self._inputs.items():
            places, results = damages.get(site, (False, 0))
            given[where.name or ""] = np.asarray(places)
            given[values.name or ""] = np.asarray(results, FLOAT32)
        return self._backend.run_carried(given)

    def exact(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs of atc's graph with no rounding."""
        return self._run(feeds, {})

    def harmful(self, feeds: Mapping[str, Any], damages: Mapping[Site, Damage]) -> set[Site]:
        """Found by halving, so that many harmless overflows cost one run."""
        exact = self.exact(feeds)

        def search(sites: list[Site]) -> set[Site]:
            try:
                results = self._run(feeds, {site: damages[site] for site in sites})
                if all(
                    relative_distance(results[name], exact[name]) <= NOTICEABLE for name in exact
                ):
                    return set()
            except GeError:  # it changed a shape or an index, which is harm enough
                pass
            if len(sites) == 1:
                return set(sites)
            middle = len(sites) // 2
            # If neither half does harm alone, they do it together: blame the first.
            return search(sites[:middle]) | search(sites[middle:]) or {sites[0]}

        return search(list(damages))
