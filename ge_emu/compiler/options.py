"""The options of `compile`, checked and resolved."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

from ge_emu.compiler import atc_files
from ge_emu.compiler.boundary import Boundary
from ge_emu.compiler.shapes import GEAR_OPTIONS, Shapes, resolve_shapes
from ge_emu.compiler.switches import resolve_switches
from ge_emu.errors import GeError, unknown_name
from ge_emu.files import PathLike, numbered_lines, read_json
from ge_emu.passes.precision import (
    BF16_MIX,
    FORCE_FP16,
    MODES,
    MODES_V2,
    ORIGIN,
    TYPE_PREFIX,
    PortDtypes,
    Precision,
)
from ge_emu.schema.chips import DEFAULT_CHIP, Chip, find_chip, known_op_types
from ge_emu.schema.findings import WARNING, Finding
from ge_emu.schema.op import REGISTRY


class Options(TypedDict, total=False):
    """None, like leaving an option out, means ATC's default."""

    soc: str | None
    precision_mode: str | None
    precision_mode_v2: str | None
    input_shape: Mapping[str, Sequence[int | tuple[int, int | None]]] | str | None
    input_format: str | None
    dynamic_batch_size: Iterable[int] | str | None
    dynamic_image_size: Iterable[Sequence[int]] | str | None
    dynamic_dims: Iterable[Sequence[int]] | str | None
    out_nodes: Iterable[str] | None
    output_type: str | None
    input_fp16_nodes: Iterable[str] | None
    insert_op_conf: PathLike | None
    enable_small_channel: bool | None
    disable_reuse_memory: bool | None
    keep_dtype: Iterable[str] | PathLike | None
    customize_dtypes: Iterable[str] | PathLike | None
    modify_mixlist: Mapping[str, Any] | PathLike | None
    weight_clip: bool | None
    overflow_mode: str | None
    fusion_switch: Mapping[str, bool] | None
    fusion_switch_file: PathLike | None


_KINDS: dict[str, Any] = {
    "input_shape": Mapping | str,
    "keep_dtype": Iterable | os.PathLike,
    "customize_dtypes": Iterable | os.PathLike,
    "modify_mixlist": Mapping | str | os.PathLike,
    **dict.fromkeys(["weight_clip", "enable_small_channel", "disable_reuse_memory"], int),
    **dict.fromkeys([*GEAR_OPTIONS, "out_nodes", "input_fp16_nodes"], Iterable),
    **dict.fromkeys(["insert_op_conf", "fusion_switch_file"], str | os.PathLike),
    "fusion_switch": Mapping,
}


@dataclass
class Settings:
    chip: Chip
    precision: Precision
    switches: dict[str, bool]
    shapes: Shapes
    boundary: Boundary
    small_channel: bool
    reuse_memory: bool
    findings: list[Finding] = field(default_factory=list)
    # Each node or op type that an option names, and where it does.
    named: dict[str, str] = field(default_factory=dict)

    def check_names(self, nodes: Collection[str]) -> None:
        for name, place in self.named.items():
            if name.startswith(TYPE_PREFIX):
                _check_op_type(place, name.removeprefix(TYPE_PREFIX))
            elif name not in nodes:
                raise GeError(f"{place}: {unknown_name('node', name, nodes)} (E10016)")


def _check_op_type(place: str, op_type: str) -> None:
    if op_type not in (known := sorted({*REGISTRY, *known_op_types()})):
        raise GeError(f"{place}: {unknown_name('GE op type', op_type, known)}")


def resolve(options: Options) -> Settings:
    for name in options.keys() - Options.__annotations__.keys():
        raise unknown_name("option", name, Options.__annotations__)
    for name, value in options.items():
        if value is not None and not isinstance(value, _KINDS.get(name, str)):
            raise GeError(f"{name} cannot be {value!r}")
    chip = find_chip(DEFAULT_CHIP if options.get("soc") is None else options["soc"] or "")
    mode = _mode(chip, options.get("precision_mode"), options.get("precision_mode_v2"))
    overflow = options.get("overflow_mode") or chip.overflow_modes[0]
    if overflow not in chip.overflow_modes:
        raise unknown_name(f"overflow mode for {chip.name}:", overflow, chip.overflow_modes)

    keep = {atc_files.normal_key(entry): place for place, entry in _lines("keep_dtype", options)}
    # A line that starts with # keeps the node of that name, if there is one, or is a comment.
    named = {key: place for key, place in keep.items() if key[:1] != "#"}
    customized: dict[str, PortDtypes] = {}
    for place, line in _lines("customize_dtypes", options):
        if line.startswith("#"):
            continue
        key, ports = atc_files.parse_customized(place, line)
        if customized.setdefault(key, ports) != ports:
            raise GeError(f"{place}: {key!r} is given twice, with different dtypes")
        named[key] = place
    mix_lists, notes = _mix_lists(options.get("modify_mixlist"), chip, mode)
    if keep and mode == ORIGIN:
        notes.append(f"keep_dtype has no effect under {ORIGIN}")
    clip = options.get("weight_clip")
    precision = Precision(
        mode,
        overflow,
        clip is None or bool(clip),
        frozenset(keep),
        customized=customized,
        mix_lists=mix_lists,
    )
    switches, ignored = resolve_switches(
        options.get("fusion_switch") or {}, options.get("fusion_switch_file")
    )
    shapes = resolve_shapes(options)
    if shapes.ranges and chip.family == "310B":
        raise GeError(f"input_shape: {chip.name} takes no ranges; use gears (E10001)")
    return Settings(
        chip,
        precision,
        switches,
        shapes,
        Boundary.of(options, shapes),
        bool(options.get("enable_small_channel")),
        not options.get("disable_reuse_memory"),
        [Finding(None, WARNING, note, "option") for note in notes + ignored],
        named,
    )


def _mode(chip: Chip, first: str | None, second: str | None) -> str:
    if first and second:
        raise GeError("precision_mode and precision_mode_v2 exclude each other (E10056)")
    if not (stated := first or second):
        return ORIGIN if chip.is_ideal else FORCE_FP16
    option, modes = ("precision_mode", MODES) if first else ("precision_mode_v2", MODES_V2)
    if "hif8" in stated:
        raise GeError(f"{stated} is for the Ascend 950, which is not emulated")
    if stated not in modes:
        raise GeError(f"{unknown_name(option, stated, modes)} (E10001)")
    if modes[stated] == BF16_MIX and not chip.wide_cube:
        raise GeError(f"{chip.name} has no bfloat16: {stated} needs a 310B or a 910B")
    return modes[stated]


def _lines(option: str, options: Mapping[str, Any]) -> list[tuple[str, str]]:
    """An option that is a file in ATC's format, or that file's lines."""
    given = options.get(option)
    if isinstance(given, str | os.PathLike):
        return list(numbered_lines(given))
    lines = (str(entry).rstrip("\r\n") for entry in given or ())  # a name may end in a space
    return [(option, line) for line in lines if line.strip()]


def _mix_lists(given: Any, chip: Chip, mode: str) -> tuple[dict[str, str], list[str]]:
    if given is None:
        return {}, []
    is_file = isinstance(given, str | os.PathLike)
    place = str(given) if is_file else "modify_mixlist"
    lists, notes = atc_files.parse_mix_lists(place, read_json(given) if is_file else given, chip)
    if "mix" not in mode:
        return {}, [f"modify_mixlist has no effect under {mode}"]
    return lists, notes
