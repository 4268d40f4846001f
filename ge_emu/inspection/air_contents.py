"""The contents of an AIR file, which is a source model and so has no kernels."""

from pathlib import Path

from ge_emu.compiler.model import TensorSpec
from ge_emu.frontend.air_file import read_air
from ge_emu.graph import graphs
from ge_emu.inspection.contents import AIR, Inspection, OmNode


def describe_air_file(path: Path) -> Inspection:
    graph = read_air(path, is_streamed=True).graph
    weights = filter(None, (value.const_value for value in graph.initializers.values()))
    nodes = [
        OmNode(
            node.name or "",
            node.op_type,
            [value.name or "" for value in graphs.present_inputs(node)],
            [value.name or "" for value in node.outputs],
        )
        for node in graph
    ]
    return Inspection(
        written_by=AIR,
        soc=None,
        toolkit=None,
        command=None,
        inputs=[TensorSpec.of(value) for value in graph.inputs],
        outputs=[TensorSpec.of(value) for value in graph.outputs],
        gears=[],
        aipp={},
        feature_bytes=None,
        io_bytes=None,
        weight_bytes=sum(weight.nbytes for weight in weights),
        kernels=[],
        nodes=nodes,
        tensors={},
        weights=[],
    )
