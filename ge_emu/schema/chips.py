"""The chips as data. op_support.csv lists their kernels, from the CANN 8.1 op info files."""

import csv
import functools
from dataclasses import dataclass, replace
from importlib import resources

from ge_emu.errors import GeError, unknown_name
from ge_emu.schema.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOATS, INF_NAN, SATURATE, DType

CUBE_OPS = frozenset(
    {"Conv2D", "Conv3D", "Conv2DTranspose", "Conv3DTranspose", "MatMulV2", "BatchMatMulV2"}
)
WHITE, BLACK, GREY = "W", "B", "G"
LIST_NAMES = {WHITE: "white", BLACK: "black", GREY: "grey"}
_DTYPES = {"f16": FLOAT16, "bf16": BFLOAT16, "f32": FLOAT32}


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
    """From CANN's platform files. A rate is in bytes a cycle, for each cube core."""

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


@dataclass(frozen=True)
class Chip:
    name: str
    family: str  # its column in op_support.csv
    overflow_modes: tuple[str, ...] = (SATURATE,)  # the default first
    wide_cube: bool = False  # the cube takes fp32 and bf16
    narrow_ops: frozenset[str] = frozenset()  # kernels that stay fp16 inside
    skipped_passes: frozenset[str] = frozenset({"GeluFusionPass"})
    rates: Rates | None = None

    @property
    def heavy_matmul(self) -> bool:
        """Whether matrix products are in FRACTAL_NZ."""
        return self.family not in ("", "910B")

    @property
    def is_ideal(self) -> bool:
        return self.name == "ideal"

    def narrow_attributes(self, op_type: str, dtype: DType) -> dict[str, bool]:
        return {"narrow_inside": True} if op_type in self.narrow_ops and dtype == FLOAT16 else {}

    def support(self, op_type: str) -> Support:
        row = _table().get(op_type)
        if self.is_ideal:
            return Support(FLOATS, WHITE if op_type in CUBE_OPS else GREY, wide_output=True)
        dtypes, mix_list, *_ = *(row[self.family] if row else "?").split(), GREY
        ai_cpu = row is None or row["aicpu"] == "yes"
        if dtypes == "-":
            return Support((), GREY, ai_core=False, ai_cpu=ai_cpu)
        wide_output = dtypes == "?" or "f32" in dtypes
        # "?" is a kernel that decides when it is compiled; "int" is one listed by its indices.
        if dtypes in ("?", "int"):
            dtypes = "f16+bf16+f32" if self.family == "910B" else "f16+f32"
            if op_type in CUBE_OPS:
                dtypes = "f16+bf16+f32" if self.wide_cube else "f16"
        return Support(
            tuple(_DTYPES[name] for name in dtypes.split("+")), mix_list, True, ai_cpu, wide_output
        )


@functools.cache
def _table() -> dict[str, dict[str, str]]:
    text = (resources.files(__package__) / "op_support.csv").read_text(encoding="utf-8")
    return {row["op"]: row for row in csv.DictReader(text.splitlines())}


def known_op_types() -> set[str]:
    return set(_table())


_310B = Chip("", "310B", wide_cube=True, narrow_ops=frozenset({"ReduceMean"}))
_910B = Chip(
    "",
    "910B",
    (INF_NAN, SATURATE),
    wide_cube=True,
    skipped_passes=frozenset(
        {"ConvBatchnormFusionPass", "TbeFullyconnectionElemwiseDequantFusionPass"}
    ),
)
_310 = Chip("", "310", narrow_ops=frozenset({"ReduceMean", "LayerNorm", "SoftmaxV2"}))
_MIB, _GIB = 2**20, 2**30
CHIPS = {
    name: replace(family, name=name, rates=rates)
    for name, family, rates in (
        ("Ascend310", _310, Rates(2, 2, 680, 8 * _MIB, 128, 67)),
        ("Ascend310P3", Chip("", "310P"), Rates(8, 8, 1060, 16 * _MIB, 114, 17, 24 * 10**9)),
        ("Ascend310B1", _310B, Rates(1, 1, 1224, 4 * _MIB, 256, 17, 32 * _GIB)),
        ("Ascend310B4", _310B, Rates(1, 1, 500, 4 * _MIB, 256, 8)),
        ("Ascend910A", Chip("", "910A"), Rates(32, 32, 1000, 32 * _MIB, 110, 32)),
        ("Ascend910B1", _910B, Rates(24, 48, 1850, 192 * _MIB, 110, 32, 64 * _GIB)),
        ("Ascend910B2", _910B, Rates(24, 48, 1800, 192 * _MIB, 110, 32, 64 * _GIB)),
        ("Ascend910B3", _910B, Rates(20, 40, 1800, 192 * _MIB, 110, 32, 64 * _GIB)),
        ("Ascend910B4", _910B, Rates(20, 40, 1500, 96 * _MIB, 110, 32, 32 * _GIB)),
        ("ideal", Chip("", "", (INF_NAN, SATURATE), True, skipped_passes=frozenset()), None),
    )
}
DEFAULT_CHIP = "Ascend310P3"


def find_chip(name: str) -> Chip:
    by_spelling = {known.lower().removeprefix("ascend"): chip for known, chip in CHIPS.items()}
    spelling = str(name).lower().removeprefix("ascend")
    if spelling == "910b":
        raise GeError(
            f"{name} is a first-generation 910, not the 910B family: "
            "use Ascend910A, or one of Ascend910B1 to Ascend910B4"
        )
    if spelling not in by_spelling:
        raise GeError(f"{unknown_name('chip', name, CHIPS)} (E10001)")
    return by_spelling[spelling]
