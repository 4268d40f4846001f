"""Measures how far each layer alone moves the outputs when it is quantised."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ge_emu.analysis.verdict.metrics import relative_distance
from ge_emu.base.progress import ProgressLog
from ge_emu.graph import edits, graphs
from ge_emu.quantization.calibration import FloatModel, Plan, started_in_float
from ge_emu.quantization.deploy import FakeQuantWriter, take_over
from ge_emu.runtime.feeds import Feeds
from ge_emu.runtime.onnxruntime_backend import Outputs


def _switch(name: str) -> str:
    return f"{name}.is_quantized"


def _switched(model: ir.Model, plan: Plan) -> ir.Model:
    """Make each layer an If between its two forms, so that one session serves them all."""
    graph = model.graph
    for node in [node for node in graphs.nodes_through_ifs(graph) if node.name in plan]:
        branches = {}
        for side in ("then_branch", "else_branch"):
            result = ir.Value(name=f"{node.name}.{side}")
            twin = ir.node(
                node.op_type, node.inputs, node.attributes, outputs=[result], name=node.name
            )
            body = ir.Graph([], [result], nodes=[twin], name=side)
            branches[side] = body
            if side == "then_branch":
                FakeQuantWriter(model).write(twin, plan[node.name or ""])
            for value in list(body.initializers.values()):  # so that they are fed, not copied
                del body.initializers[value.name or ""]
                value.name = f"{value.name}.{len(graph.initializers)}"
                graph.register_initializer(value)
        switch = ir.val(_switch(node.name or ""), ir.DataType.BOOL, [])
        graph.inputs.append(switch)
        choice = ir.node("If", [switch], branches, name=f"{node.name}.choice")
        node.prepend(choice)
        take_over(node, choice.outputs[0])
    edits.make_names_unique(graph)
    return model


def squared_error(got: Outputs, want: Outputs) -> float:
    """The mean over the tensors of the squared relative error. A ruined tensor counts as 1."""
    return float(np.mean([np.fmin(relative_distance(got[n], want[n]), 1) ** 2 for n in want]))


def harms(
    model: FloatModel, plan: Plan, samples: Sequence[Feeds], tensors: set[str]
) -> dict[str, float]:
    """The relative error that each layer alone gives these tensors, the most harmful first."""
    switched = _switched(model.as_model(), plan)
    progress = ProgressLog()
    shown = [v for node in switched.graph for v in node.outputs if v.name in tensors]
    switched.graph.outputs[:] = shown or list(switched.graph.outputs)
    reference, _ = started_in_float(switched, model.threads)

    def run(feeds: Feeds, chosen: str | None) -> Outputs:
        return reference.run(
            {**feeds, **{_switch(name): np.array(name == chosen) for name in plan}}
        )

    exact = [run(feeds, None) for feeds in samples]
    errors = {}
    for number, name in enumerate(plan, 1):
        progress(f"Trying layer {number} of {len(plan)} alone")
        squares = [squared_error(run(feeds, name), want) for feeds, want in zip(samples, exact)]
        errors[name] = float(np.sqrt(np.mean(squares)))
    return dict(sorted(errors.items(), key=lambda item: -item[1]))
