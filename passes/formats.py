"""Put ops in NC1HWC0, each between a pair of TransData. transdata.py then cancels the pairs.

The chip and the host choose different ops, and share the rest.
"""

from collections.abc import Iterator

import onnx_ir as ir

from ge_emu.passes.base import Context, Pass
from ge_emu.schema import dims, graphs
from ge_emu.schema.bound import Bound
from ge_emu.schema.dtypes import CARRIED
from ge_emu.schema.layouts import PLAIN, Blocked
from ge_emu.schema.tensor import KNOWN, Tensor, holds
from ge_emu.schema.writer import Writer, set_attributes


def _layout(tensor: Tensor) -> Blocked:
    return Blocked(dims.aligned(tensor.shape, 4)[1])


class Formats(Pass, abstract=True):
    """Ops that need the format always get it. Switching the pass off stops it from spreading."""

    group = ""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._conversions = 0
        # For each node that could take the format, the layouts of its inputs by position.
        self._candidates: dict[ir.Node, dict[int, Blocked]] = {}

    def admits(self, node: Bound) -> bool:
        raise NotImplementedError

    def is_seed(self, node: Bound) -> bool:
        return node.op.needs_blocks

    def neighbours(self, node: ir.Node) -> Iterator[ir.Node]:
        for reader, index in node.outputs[0].uses():
            if index in self._candidates.get(reader, {}):
                yield reader

    def run(self, graph: ir.Graph) -> int:
        self._candidates, pending = {}, []
        for node in map(Bound, filter(graphs.is_ge, graph)):
            if holds(lambda: self._consider(node)) and (
                self.is_seed(node) or graphs.WANTS_BLOCKS in node.node.metadata_props
            ):
                pending.append(node.node)
        chosen, seeds = set(pending), len(pending)
        while pending and self.context.is_on(type(self)):
            found = [node for node in self.neighbours(pending.pop()) if node not in chosen]
            chosen.update(found)
            pending += found
        for member in [node for node in graph if node in chosen]:
            self._wrap(member, self._candidates[member])
        return len(chosen) - seeds

    def _consider(self, node: Bound) -> bool:
        inputs = node.op.blocked_inputs(*node.inputs)
        if not inputs or not self.admits(node):
            return False
        for tensor in [*inputs, *node.outputs]:
            channels = _layout(tensor).channels
            if tensor.dtype not in CARRIED or not dims.is_static(channels) or channels == 0:
                return False
        self._candidates[node.node] = {
            index: _layout(tensor)
            for index, tensor in enumerate(node.flat_inputs)
            if tensor and tensor in inputs
        }
        return True

    def _transdata(
        self, value: ir.Value, layout: Blocked, beside: ir.Node, packs: bool
    ) -> ir.Value:
        writer = Writer(
            graphs.graph_of(beside), f"trans_TransData_{self._conversions}", before=beside
        )
        self._conversions += 1
        source, target = ("NCHW", "NC1HWC0") if packs else ("NC1HWC0", "NCHW")
        result = writer.add(
            "TransData", value, src_format=source, dst_format=target, channels=layout.channels
        )
        if not packs:
            beside.append(writer.written)
        return result.source

    def _wrap(self, node: ir.Node, layouts: dict[int, Blocked]) -> None:
        stated = []
        for index, value in enumerate(node.inputs):
            layout = layouts.get(index)
            stated.append(str(layout or PLAIN))
            if value is None or layout is None:
                continue
            if value.const_value is None:
                node.replace_input_with(index, self._transdata(value, layout, node, packs=True))
            else:
                array = Tensor(value).value
                packed = layout.pack(array.reshape(dims.aligned(array.shape, 4)))
                constant = graphs.add_constant(
                    graphs.graph_of(node), packed, f"{value.name}:NC1HWC0"
                )
                node.replace_input_with(index, constant)
        (output,) = node.outputs
        layout, shape = _layout(Tensor(output)), Tensor(output).shape
        set_attributes(node, {"input_layouts": stated, "output_layouts": [str(layout)]})
        output.shape = dims.to_ir(layout.stored_shape(shape))
        output.meta.pop(KNOWN, None)
        graphs.hand_over(output, self._transdata(output, layout, node, packs=False))


class HeavyFormatPropagation(Formats):
    """The chip's: the format spreads both ways from the ops whose kernels have no other."""

    def admits(self, node: Bound) -> bool:
        # A conversion at the model's edge works on the fp16 side of the Cast there.
        at_edge = node.node.outputs[0].is_graph_output() or any(
            value.is_graph_input() for value in graphs.present_inputs(node.node)
        )
        on_ai_core = graphs.ENGINE not in node.node.metadata_props
        in_a_kernel = graphs.KERNEL in node.node.metadata_props
        return (
            on_ai_core
            and not in_a_kernel
            and not (at_edge and graphs.is_inserted(node.node, "Cast"))
        )

    def neighbours(self, node: ir.Node) -> Iterator[ir.Node]:
        if self._carries(node.outputs[0]):
            yield from super().neighbours(node)
        for value in map(node.inputs.__getitem__, self._candidates[node]):
            maker = value and value.producer()
            if value and maker is not None and maker in self._candidates and self._carries(value):
                yield maker

    def _carries(self, value: ir.Value) -> bool:
        return sum(index not in self._candidates.get(node, {}) for node, index in value.uses()) <= 1


class HostFormatPropagation(Formats):
    """The host's: only forward, since a few input channels would be padded to sixteen."""

    def admits(self, node: Bound) -> bool:
        return node.op.keeps_blocks(*node.inputs)

    def is_seed(self, node: Bound) -> bool:
        return node.op.needs_blocks or node.op.sums_in_blocks


def strip_formats(graph: ir.Graph) -> None:
    """Undo the above: every tensor is plain again."""
    for node in graphs.all_nodes(graph):
        if graphs.is_inserted(node, "TransData"):
            (source,), (output,) = graphs.present_inputs(node), node.outputs
            if output.is_graph_output():
                source.name = output.name
            output.replace_all_uses_with(source, replace_graph_outputs=True)
            graphs.remove(node)
        elif "output_layouts" in node.attributes:
            bound = Bound(node)
            for index, tensor in enumerate(bound.flat_inputs):
                if tensor and tensor.layout and tensor.is_constant:
                    constant = graphs.add_constant(
                        graphs.graph_of(node), tensor.value, f"{tensor.source.name}:NCHW"
                    )
                    node.replace_input_with(index, constant)
            for tensor in bound.outputs:
                tensor.source.shape = dims.to_ir(tensor.shape)
                tensor.source.meta.pop(KNOWN, None)
            del node.attributes["input_layouts"], node.attributes["output_layouts"]
