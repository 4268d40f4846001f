"""The chips, each put together from the rows that cover it."""

import csv
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ge_emu.base.errors import GeError, unknown_name
from ge_emu.chips.rules import RULES, Rule, data_file
from ge_emu.graph.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOATS, INF_NAN, SATURATE, DType

CUBE_OPS = frozenset(
    {"Conv2D", "Conv3D", "Conv2DTranspose", "Conv3DTranspose", "MatMulV2", "BatchMatMulV2"}
)
WHITE, BLACK, GREY = "W", "B", "G"
LIST_NAMES = {WHITE: "white", BLACK: "black", GREY: "grey"}
_DTYPES = {"f16": FLOAT16, "bf16": BFLOAT16, "f32": FLOAT32}


def _table(name: str) -> list[dict[str, str]]:
    return list(csv.DictReader(data_file(name).splitlines()))


KERNELS = {row["op"]: row for row in _table("kernels.csv")}
PARSERS = frozenset(row["op"] for row in _table("parsers.csv"))


@dataclass(frozen=True)
class Support:
    """What a chip has for one op type."""

    dtypes: tuple[DType, ...]  # the float types of its AI Core kernel
    mix_list: str = GREY
    ai_core: bool = True
    ai_cpu: bool = True
    wide_output: bool = False  # a cube kernel that can give fp32 from fp16


@dataclass(frozen=True)
class Rates:
    """A rate is in bytes a cycle, for each cube core."""

    cube_cores: int
    vector_cores: int  # before the 910B, each cube core has the vector unit
    megahertz: int
    l2_bytes: int
    l2_rate: int
    ddr_rate: int
    memory_bytes: int | None = None
    # Fitted to the published times of the 310P. No other family has any.
    launch: float = 5.0  # microseconds
    cube_use: float = 0.8
    vector_use: float = 0.8


@dataclass(frozen=True, eq=False)
class Chip:
    """The fields after `rules` are what a row's `sets` can change. Their defaults are `ideal`'s."""

    name: str
    family: str  # its column in kernels.csv
    rates: Rates | None
    rules: Sequence[Rule]
    has_every_kernel: bool = True
    overflow_modes: Sequence[str] = (INF_NAN, SATURATE)  # the default first
    wide_cube: bool = True  # the cube takes fp32 and bf16
    vector_bfloat16: bool = True
    narrow_ops: Sequence[str] = ()  # kernels that stay fp16 inside
    tanh_gelu: bool = False
    fp16_aipp: bool = False
    skipped_passes: Sequence[str] = ()
    heavy_matmul: bool = False  # matrix products are in FRACTAL_NZ
    vector_task: str = "AI_CORE"
    longest_filter: int = 255
    takes_ranges: bool = True
    widest_aipp_padding: int = 4096

    @classmethod
    def of(cls, name: str, family: str, rates: Rates | None) -> "Chip":
        names = {name, family, "all" if rates else name}
        own = [rule for rule in RULES if names.intersection(rule.chips)]
        traits: dict[str, Any] = {}
        for key, value in (entry for rule in own for entry in rule.sets.items()):
            traits[key] = (*traits.get(key, ()), *value) if isinstance(value, list) else value
        return cls(name, family, rates, own, **traits)

    @property
    def is_ideal(self) -> bool:
        return self.name == "ideal"

    @functools.cache  # noqa: B019 - a chip lives as long as the process
    def rules_on(self, subject: str, op_type: str = "") -> list[Rule]:
        return [r for r in self.rules if r.on == subject and (not r.ops or op_type in r.ops)]

    def narrow_attributes(self, op_type: str, dtype: DType) -> dict[str, bool]:
        return {"narrow_inside": True} if op_type in self.narrow_ops and dtype == FLOAT16 else {}

    def support(self, op_type: str) -> Support:
        row, is_cube = KERNELS.get(op_type), op_type in CUBE_OPS
        if self.has_every_kernel:
            return Support(FLOATS, WHITE if is_cube else GREY, wide_output=True)
        dtypes, mix_list, *_ = *(row[self.family] if row else "?").split(), GREY
        ai_cpu = row is None or row["aicpu"] == "yes"
        if dtypes == "-":
            return Support((), GREY, ai_core=False, ai_cpu=ai_cpu)
        wide_output = dtypes == "?" or "f32" in dtypes
        # "?" is a kernel that decides when it is compiled; "int" is one listed by its indices.
        if dtypes in ("?", "int"):
            has_all = self.wide_cube if is_cube else self.vector_bfloat16
            dtypes = "f16+bf16+f32" if has_all else "f16" if is_cube else "f16+f32"
        return Support(
            tuple(_DTYPES[name] for name in dtypes.split("+")), mix_list, True, ai_cpu, wide_output
        )


def _chip(name: str, family: str, **figures: str) -> Chip:
    rates: Any = {key: int(value) for key, value in figures.items() if value}
    return Chip.of(name, family, Rates(**rates))


_REAL = [_chip(**row) for row in _table("chips.csv")]
IDEAL = Chip.of("ideal", "", None)
CHIPS = {chip.name: chip for chip in (*_REAL, IDEAL)}
FAMILIES = {chip.family: chip for chip in _REAL}  # one chip of each


def find_chip(name: str) -> Chip:
    by_spelling = {known.lower().removeprefix("ascend"): chip for known, chip in CHIPS.items()}
    spelling = str(name).lower().removeprefix("ascend")
    if spelling == "910b":
        raise GeError(
            f"{name} is a first-generation 910, not the 910B family: "
            "use Ascend910A, or one of Ascend910B1 to Ascend910B4"
        )
    if spelling not in by_spelling:
        raise unknown_name("chip", name, CHIPS, code="E10001")
    return by_spelling[spelling]
