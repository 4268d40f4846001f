"""The compiled model."""

import functools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import onnx
import onnx_ir as ir

import ge_emu.op_defs  # noqa: F401
from ge_emu.compiler import saved
from ge_emu.compiler.chip_view.kernels import Group, Kernel, list_kernels, op_summary
from ge_emu.compiler.chip_view.memory import MemoryPlan, plan_memory
from ge_emu.compiler.chip_view.steps import Schedule
from ge_emu.compiler.saved import Build
from ge_emu.errors import GeError, listing, unknown_name
from ge_emu.files import PathLike
from ge_emu.frontend.onnx_file import Source, write_model
from ge_emu.passes import pipeline
from ge_emu.passes.grouping import kernels_of
from ge_emu.passes.lowering import lower
from ge_emu.plugins import load_entry_points
from ge_emu.schema import graphs
from ge_emu.schema.dtypes import DType
from ge_emu.schema.findings import Finding, NearMiss
from ge_emu.schema.tensor import dtype_of

FORMS = ("ge", "executable", "portable")


@dataclass(frozen=True)
class TensorSpec:
    """An input or output of a model. A size that is not fixed is its name, or None."""

    name: str
    dtype: DType | None  # None for a sequence or an optional
    shape: tuple[int | str | None, ...] | None

    @classmethod
    def of(cls, *values: ir.Value) -> "TensorSpec":
        """From its value in each gear."""
        shapes = [value.shape for value in values if value.shape is not None]
        sizes = None
        if len(shapes) == len(values) and len(set(map(len, shapes))) == 1:
            axes = ({d if isinstance(d, int) else d.value for d in axis} for axis in zip(*shapes))
            sizes = tuple(axis.pop() if len(axis) == 1 else None for axis in axes)
        return cls(values[0].name or "", dtype_of(values[0]), sizes)

    def admits(self, shape: Sequence[int]) -> bool:
        return self.shape is None or (
            len(self.shape) == len(shape)
            and all(want == got for want, got in zip(self.shape, shape) if isinstance(want, int))
        )


class CompiledModel:
    """What `compile` and `load` give. With gears, what is not said of all is the largest's."""

    def __init__(self, *builds: Build) -> None:
        def input_elements(build: Build) -> int:
            shapes = (value.shape or () for value in build.graph.inputs)
            return sum(math.prod(n for n in shape if isinstance(n, int)) for shape in shapes)

        self._builds, self._build = builds, max(builds, key=input_elements)
        self._graph, self._context = self._build.graph, self._build.context

    @property
    def soc(self) -> str:
        return self._context.chip.name

    @property
    def precision_mode(self) -> str:
        return self._context.precision.mode

    @property
    def inputs(self) -> list[TensorSpec]:
        return list(map(TensorSpec.of, *(build.graph.inputs for build in self._builds)))

    @property
    def outputs(self) -> list[TensorSpec]:
        return list(map(TensorSpec.of, *(build.graph.outputs for build in self._builds)))

    @functools.cached_property
    def gears(self) -> tuple["CompiledModel", ...]:
        """A model of fixed shapes for each gear. None of them unless it was compiled with gears."""
        return tuple(map(CompiledModel, self._builds)) if len(self._builds) > 1 else ()

    @property
    def findings(self) -> list[Finding]:
        return list(dict.fromkeys(f for build in self._builds for f in build.context.findings))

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
    def groups(self) -> list[Group]:
        """The host's fused kernels: each convolution's, and any other of several source nodes."""
        scopes = graphs.all_graphs(self._host[0])
        kernels = (Group.of(members) for scope in scopes for members in kernels_of(scope))
        return [k for k in kernels if len(k.origin) > 1 or (k.origin and k.op_type == "Conv2D")]

    @functools.cached_property
    def _schedule(self) -> Schedule:
        ranges = self._build.ranges
        return Schedule(self._graph, {x: {a: r[1] for a, r in ranges[x].items()} for x in ranges})

    @functools.cached_property
    def _kernels(self) -> list[Kernel]:
        return list_kernels(self._schedule, self._context)

    @property
    def kernels(self) -> list[Kernel]:
        """What the chip would launch, in order."""
        return list(self._kernels)

    @functools.cached_property
    def memory(self) -> MemoryPlan:
        rates = self._context.chip.rates
        card_bytes = rates.memory_bytes if rates else None
        return plan_memory(self._schedule, card_bytes, self._context.reuse_memory)

    def op_summary(self) -> str:
        """The kernels as CSV, in the columns of a card's op_summary. The times are estimates."""
        return op_summary(self._kernels)

    def _example_inputs(self) -> list[TensorSpec]:
        """Those of the largest gear, at the low end of each range."""
        specs = []
        for spec in map(TensorSpec.of, self._graph.inputs):
            lows = {a: max(low, 1) for a, (low, _) in self._build.ranges.get(spec.name, {}).items()}
            sizes = (lows.get(axis, size) for axis, size in enumerate(spec.shape or ()))
            specs.append(replace(spec, shape=spec.shape and tuple(sizes)))
        return specs

    def _sized(self, shapes: Mapping[str, Sequence[int]]) -> "CompiledModel":
        """The same, but its kernels and memory are given for these inputs."""
        ranges = {name: {a: (n, n) for a, n in enumerate(shape)} for name, shape in shapes.items()}
        fitting = (g for g in self.gears if all(s.admits(shapes[s.name]) for s in g.inputs))
        return CompiledModel(replace(next(fitting, self)._build, ranges=ranges))  # type: ignore[arg-type]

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
        if form == "ge":
            model = saved.as_model(self._build, self._builds if self.gears else ())
        elif self.gears:
            raise GeError(f"the {form} form holds one gear: take it from `gears`, or fix the shape")
        else:
            self._refuse_live_tables()
            native = form == "executable"
            model = lower(
                self._host[0] if native else pipeline.plain_copy(self._graph), native=native
            )
            for value, source in zip(model.graph.inputs, self._graph.inputs):
                value.shape = source.shape
        ranks = self._build.output_ranks
        for value in model.graph.outputs:  # onnx.checker wants at least their ranks
            if value.shape is None and value.name in ranks:
                value.shape = ir.Shape([None] * ranks[value.name])
        return model


def load(path: Source) -> CompiledModel:
    """Open a model that `save` wrote."""
    load_entry_points()
    return CompiledModel(*saved.read_builds(path))
