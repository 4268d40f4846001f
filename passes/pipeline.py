"""The order of the passes. The chip's follows GE: fold, graph fusion, dtypes, formats, kernels."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import onnx_ir as ir

from ge_emu.errors import GeError
from ge_emu.passes import base, host_fusion, ub_fusion
from ge_emu.passes.base import Context, Pass
from ge_emu.passes.canonical_forms import BatchNormBnInferFusionPass, Globalavgpoolpass
from ge_emu.passes.constant_folding import ConstantFoldingPass
from ge_emu.passes.conv_add import TBEConvAddFusion
from ge_emu.passes.conv_batchnorm import Conv2DTransposeBatchnormFusionPass, ConvBatchnormFusionPass
from ge_emu.passes.dead_code import PrunePass
from ge_emu.passes.formats import (
    Formats,
    FractalFormatPropagation,
    HeavyFormatPropagation,
    HostFormatPropagation,
    strip_formats,
)
from ge_emu.passes.gelu import GeluFusionPass, GeluONNXFusionPass
from ge_emu.passes.layer_norm import LayerNormONNXFusionPass
from ge_emu.passes.matmul_bias import MatMulBiasAddFusionPass
from ge_emu.passes.pad_conv import PadConv2dFusionPass
from ge_emu.passes.select_dtypes import select_dtypes
from ge_emu.passes.transdata import (
    SameTransdataBreadthFusionPass,
    TransOpSymmetryEliminationPass,
    number_transdata,
)
from ge_emu.schema import graphs

GRAPH_PASSES: list[type[Pass]] = [
    PrunePass,
    ConstantFoldingPass,
    PrunePass,
    TBEConvAddFusion,
    ConvBatchnormFusionPass,
    Conv2DTransposeBatchnormFusionPass,
    Globalavgpoolpass,
    PadConv2dFusionPass,
    LayerNormONNXFusionPass,
    GeluONNXFusionPass,
    GeluFusionPass,
    MatMulBiasAddFusionPass,
    BatchNormBnInferFusionPass,
]
_TRANSDATA_PASSES: list[type[Pass]] = [
    TransOpSymmetryEliminationPass,
    SameTransdataBreadthFusionPass,
]
FORMAT_PASSES: list[type[Pass]] = [
    HeavyFormatPropagation,
    FractalFormatPropagation,
    *_TRANSDATA_PASSES,
]
UB_PASSES: list[type[Pass]] = [
    ub_fusion.TbeAippConvReluMaxpoolingFusion,
    ub_fusion.TbeFullyconnectionElemwiseDequantFusionPass,
    ub_fusion.TbeConvSigmoidMulQuantFusionPass,
    ub_fusion.TbeConvDoubleInFusionPass,
    ub_fusion.TbeConvFixPipeFusionPass,
    ub_fusion.TbeConvCommonRules0FusionPass,
    ub_fusion.AutomaticUbFusion,
]
HOST_PASSES: list[type[Pass]] = [
    HostFormatPropagation,
    *_TRANSDATA_PASSES,
    host_fusion.HostConvGroupFusionPass,
    host_fusion.HostMatMulFusionPass,
    host_fusion.HostElementwiseFusionPass,
]


def all_passes() -> list[type[Pass]]:
    return [*GRAPH_PASSES, *base.USER_PASSES.values(), *FORMAT_PASSES, *UB_PASSES, *HOST_PASSES]


def switch_names() -> list[str]:
    groups = [base.GRAPH_FUSION, base.UB_FUSION, base.ALL_FUSION]
    return list(dict.fromkeys([*(step.name for step in all_passes()), *groups]))


def _run(passes: Iterable[type[Pass]], graph: ir.Graph, context: Context) -> None:
    for kind in passes:
        if context.is_on(kind) or issubclass(kind, Formats):
            step = kind(context)
            if applied := sum(step.run(scope) or 0 for scope in graphs.all_graphs(graph)):
                context.fusions[kind.name] += applied
            graphs.remove_unused_constants(graph)


def fuse_graph(graph: ir.Graph, context: Context) -> None:
    """Everything ahead of the choice of dtypes."""
    _run(GRAPH_PASSES, graph, context)
    for step in base.USER_PASSES.values():
        try:
            _run([step, PrunePass], graph, context)
        except Exception as error:
            raise GeError(f"pass {step.name} failed (E20007): {error}") from error
    graphs.make_names_unique(graph)
    context.dump("OptimizeOriginalGraph_FeGraphFusionAfter", graph)


def choose_dtypes(graph: ir.Graph, context: Context) -> None:
    select_dtypes(graph, context)
    graphs.remove_unused_constants(graph)
    graphs.make_names_unique(graph)
    context.dump("OptimizeOriginalGraph_FeOpDtypeJudgeAfter", graph)


def plan_chip_kernels(graph: ir.Graph, context: Context) -> None:
    _run(FORMAT_PASSES, graph, context)
    number_transdata(graph)
    graphs.make_names_unique(graph)
    context.dump("PreRunAfterOptimizeOriginalGraph", graph)
    _run(UB_PASSES, graph, context)
    context.dump("PreRunAfterOptimizeSubgraph", graph)


def plain_copy(graph: ir.Graph) -> ir.Graph:
    """A compiled graph without the chip's formats and kernels. It computes the same bits."""
    copy = graph.clone()
    strip_formats(copy)
    for node in graphs.all_nodes(copy):
        node.metadata_props.pop(graphs.KERNEL, None)
    return copy


def plan_host_formats(graph: ir.Graph, context: Context) -> ir.Graph:
    """The least that makes a plain graph runnable, in place. Fusing it would change no bits."""
    _run([HostFormatPropagation, *_TRANSDATA_PASSES], graph, replace(context, fusions=Counter()))
    for node in graphs.all_nodes(graph):
        node.metadata_props.pop(graphs.KERNEL, None)
    return graph


def plan_host_kernels(graph: ir.Graph, context: Context) -> ir.Graph:
    copy = plain_copy(graph)
    _run(HOST_PASSES, copy, context)
    return copy
