"""The compiled model, and the file that it is saved as."""

import functools
import json
from collections import Counter
from dataclasses import asdict, dataclass, replace

import onnx
import onnx_ir as ir

import ge_emu.op_defs  # noqa: F401
from ge_emu.errors import GeError, listing, unknown_name
from ge_emu.files import PathLike
from ge_emu.frontend.onnx_file import Source, read_model, sort, write_model
from ge_emu.passes import pipeline
from ge_emu.passes.base import Context
from ge_emu.passes.grouping import kernels_of
from ge_emu.passes.lowering import lower
from ge_emu.passes.precision import Precision
from ge_emu.plugins import load_entry_points
from ge_emu.schema import graphs, standard
from ge_emu.schema.chips import find_chip
from ge_emu.schema.dtypes import DType
from ge_emu.schema.findings import Finding, NearMiss
from ge_emu.schema.inference import infer_graph
from ge_emu.schema.op import REGISTRY, Role
from ge_emu.schema.tensor import dtype_of

FORMAT_KEY, FORMAT_VERSION = "ge_emu.format_version", 1
_RECORD_KEY = "ge_emu.compile"
FORMS = ("ge", "executable", "portable")


@dataclass(frozen=True)
class TensorSpec:
    """An input or output of a model. A size that is not fixed is its name, or None."""

    name: str
    dtype: DType | None  # None for a sequence or an optional
    shape: tuple[int | str | None, ...] | None

    @classmethod
    def of(cls, value: ir.Value) -> "TensorSpec":
        shape = value.shape
        sizes = (
            None if shape is None else tuple(d if isinstance(d, int) else d.value for d in shape)
        )
        return cls(value.name or "", dtype_of(value), sizes)


@dataclass(frozen=True)
class Kernel:
    """Ops that run as one. As in a card's profile, it has all their names and the first's type."""

    name: str
    op_type: str
    op_types: tuple[str, ...]
    origin: tuple[str, ...]  # the source nodes' names

    @classmethod
    def of(cls, members: list[ir.Node]) -> "Kernel":
        # A standard node's kernel also holds the Casts that round for it.
        shown = [node for node in members if not graphs.is_ge(node)] or members
        op_types = tuple(node.op_type for node in shown)
        return cls(
            "".join(node.name or "" for node in shown),
            op_types[0],
            op_types,
            tuple(graphs.origin(*shown)),
        )


class CompiledModel:
    """What `compile` and `load` give."""

    def __init__(self, graph: ir.Graph, context: Context, output_ranks: dict[str, int]) -> None:
        self._graph, self._context, self._output_ranks = graph, context, output_ranks

    @property
    def soc(self) -> str:
        return self._context.chip.name

    @property
    def precision_mode(self) -> str:
        return self._context.precision.mode

    @property
    def inputs(self) -> list[TensorSpec]:
        return list(map(TensorSpec.of, self._graph.inputs))

    @property
    def outputs(self) -> list[TensorSpec]:
        return list(map(TensorSpec.of, self._graph.outputs))

    @property
    def findings(self) -> list[Finding]:
        return list(self._context.findings)

    @property
    def near_misses(self) -> list[NearMiss]:
        return list(self._context.near_misses)

    @functools.cached_property
    def _host(self) -> tuple[ir.Graph, Counter[str]]:
        context = replace(self._context, fusions=Counter())
        return pipeline.plan_host_kernels(self._graph, context), context.fusions

    @property
    def fusions(self) -> dict[str, int]:
        """How often each pass applied. For a pass in both pipelines, the chip's count."""
        chip = self._context.fusions
        return dict(chip) | {
            name: n for name, n in self._host[1].items() if name.startswith("Host")
        }

    @property
    def kernels(self) -> list[Kernel]:
        """What the chip would launch, in order."""

        def costs_a_kernel(node: ir.Node) -> bool:
            is_view = graphs.is_ge(node) and REGISTRY[node.op_type].role is Role.VIEW
            return not is_view and not graphs.is_control_flow(node)

        return [
            Kernel.of(members)
            for members in _all_kernels(self._graph)
            if costs_a_kernel(members[0])
        ]

    @property
    def groups(self) -> list[Kernel]:
        """The host's fused kernels: each convolution's, and any other of several source nodes."""
        kernels = map(Kernel.of, _all_kernels(self._host[0]))
        return [k for k in kernels if len(k.origin) > 1 or (k.origin and k.op_type == "Conv2D")]

    def to_onnx(self, form: str = "ge") -> onnx.ModelProto:
        """`ge`: GE's ops. `executable`: for onnxruntime with our library. `portable`: standard."""
        return ir.serde.serialize_model(self._as_model(form))

    def save(self, path: PathLike) -> None:
        self._refuse_live_tables()
        write_model(self._as_model("ge"), path)

    def _refuse_live_tables(self) -> None:
        if live := [n.name or "" for n in graphs.all_nodes(self._graph) if graphs.is_stateful(n)]:
            raise GeError(
                f"these nodes read a live embedding table: {listing(live)}; "
                "compile `program.freeze()` for a model that holds the rows itself"
            )

    def _as_model(self, form: str) -> ir.Model:
        if form not in FORMS:
            raise unknown_name("form", form, FORMS)
        if form != "ge":
            self._refuse_live_tables()
        if form == "ge":
            model = ir.Model(
                self._graph.clone(), ir_version=standard.IR_VERSION, producer_name="ge-emu"
            )
            model.metadata_props.update(
                {FORMAT_KEY: str(FORMAT_VERSION), _RECORD_KEY: self._record()}
            )
        else:
            native = form == "executable"
            model = lower(
                self._host[0] if native else pipeline.plain_copy(self._graph), native=native
            )
            for value, source in zip(model.graph.inputs, self._graph.inputs):
                value.shape = source.shape
        for value in model.graph.outputs:  # onnx.checker wants at least their ranks
            if value.shape is None and value.name in self._output_ranks:
                value.shape = ir.Shape([None] * self._output_ranks[value.name])
        return model

    def _record(self) -> str:
        context = self._context
        record = {
            "soc": self.soc,
            "precision_mode": self.precision_mode,
            "overflow_mode": context.precision.overflow,
            "fusion_switch": dict(context.switches),
            "fusions": dict(context.fusions),
            "findings": list(map(asdict, context.findings)),
            "near_misses": list(map(asdict, context.near_misses)),
        }
        return json.dumps(record)


def _all_kernels(graph: ir.Graph) -> list[list[ir.Node]]:
    return [members for scope in graphs.all_graphs(graph) for members in kernels_of(scope)]


def load(path: Source) -> CompiledModel:
    """Open a model that `save` wrote."""
    load_entry_points()
    model = read_model(path)
    name = "the model" if isinstance(path, onnx.ModelProto) else path
    version = model.metadata_props.get(FORMAT_KEY)
    if version is None:
        raise GeError(f"{name} is not a compiled model: compile it first")
    if version != str(FORMAT_VERSION):
        raise GeError(f"{name} has format version {version}, not {FORMAT_VERSION}: upgrade ge-emu")
    try:
        record = json.loads(model.metadata_props[_RECORD_KEY])
        context = Context(
            find_chip(record["soc"]),
            Precision(record["precision_mode"], record["overflow_mode"]),
            dict(record["fusion_switch"]),
            Counter(record["fusions"]),
            [Finding(**finding) for finding in record["findings"]],
            [NearMiss(**miss) for miss in record["near_misses"]],
            model.opset_imports,
        )
    except (KeyError, TypeError, ValueError) as error:
        raise GeError(f"{name} is damaged: its compile record cannot be read") from error
    ranks = {v.name or "": len(v.shape) for v in model.graph.outputs if v.shape is not None}
    sort(model.graph)
    infer_graph(model.graph, model.opset_imports)
    return CompiledModel(model.graph, context, ranks)
