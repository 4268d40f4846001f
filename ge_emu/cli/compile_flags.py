"""The options of `compile`, as flags of every command that compiles."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from ge_emu.cli.common import Plugins, load_plugins

if TYPE_CHECKING:
    from ge_emu.compiler.options import Options


def _flag(name: str, metavar: str, help: str) -> Any:
    """ATC's spelling, with underscores, works too."""
    spellings = dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"])
    return Option(*spellings, metavar=metavar, help=help)


def compile_options(
    soc: Annotated[
        str | None,
        Option(
            "--soc",
            "--soc_version",
            metavar="CHIP",
            help="The chip, or 'ideal'.  [default: Ascend310P3]",
        ),
    ] = None,
    precision_mode: Annotated[
        str | None, _flag("precision_mode", "MODE", "As in ATC.  [default: force_fp16]")
    ] = None,
    precision_mode_v2: Annotated[
        str | None, _flag("precision_mode_v2", "MODE", "As in ATC.")
    ] = None,
    input_shape: Annotated[
        str | None, _flag("input_shape", "SHAPES", "Such as 'x:1~8,3,224,224;mask:1,-1'.")
    ] = None,
    input_format: Annotated[
        str | None, _flag("input_format", "FORMAT", "NHWC, for AIPP or size gears.")
    ] = None,
    dynamic_batch_size: Annotated[
        str | None, _flag("dynamic_batch_size", "GEARS", "Such as 1,2,4.")
    ] = None,
    dynamic_image_size: Annotated[
        str | None, _flag("dynamic_image_size", "GEARS", "Such as '224,224;320,480'.")
    ] = None,
    dynamic_dims: Annotated[
        str | None, _flag("dynamic_dims", "GEARS", "A value for each -1, such as '1,160;8,640'.")
    ] = None,
    out_nodes: Annotated[
        str | None, _flag("out_nodes", "OUTPUTS", "Such as 'conv1:0;conv2:0'.")
    ] = None,
    output_type: Annotated[str | None, _flag("output_type", "TYPE", "Such as FP16.")] = None,
    input_fp16_nodes: Annotated[
        str | None, _flag("input_fp16_nodes", "INPUTS", "Inputs to take in fp16.")
    ] = None,
    insert_op_conf: Annotated[
        Path | None, _flag("insert_op_conf", "FILE", "A static AIPP configuration.")
    ] = None,
    enable_small_channel: Annotated[
        bool, Option("--enable-small-channel", help="As in ATC.")
    ] = False,
    disable_reuse_memory: Annotated[
        bool, Option("--disable-reuse-memory", help="As in ATC.")
    ] = False,
    fusion_switch_file: Annotated[
        Path | None, _flag("fusion_switch_file", "FILE", "Passes to switch, as in ATC.")
    ] = None,
    keep_dtype: Annotated[
        Path | None, _flag("keep_dtype", "FILE", "Nodes to keep in their own dtype.")
    ] = None,
    customize_dtypes: Annotated[
        Path | None, _flag("customize_dtypes", "FILE", "Dtypes for single nodes.")
    ] = None,
    modify_mixlist: Annotated[
        Path | None, _flag("modify_mixlist", "FILE", "Changes to the mixed-precision lists.")
    ] = None,
    no_weight_clip: Annotated[
        bool, Option("--no-weight-clip", help="Let constants overflow to Inf.")
    ] = False,
    overflow_mode: Annotated[
        str | None, _flag("overflow_mode", "MODE", "saturate, or inf_nan on a 910B.")
    ] = None,
    disable: Annotated[
        list[str] | None,
        Option(metavar="PASS", help="Switch off a pass, or GraphFusion, UBFusion or ALL."),
    ] = None,
    plugin: Plugins = None,
) -> "Options":
    load_plugins(plugin)
    return {
        "soc": soc,
        "precision_mode": precision_mode,
        "precision_mode_v2": precision_mode_v2,
        "input_shape": input_shape,
        "input_format": input_format,
        "dynamic_batch_size": dynamic_batch_size,
        "dynamic_image_size": dynamic_image_size,
        "dynamic_dims": dynamic_dims,
        "out_nodes": out_nodes,
        "output_type": output_type,
        "input_fp16_nodes": input_fp16_nodes,
        "insert_op_conf": insert_op_conf,
        "fusion_switch_file": fusion_switch_file,
        "enable_small_channel": enable_small_channel or None,
        "disable_reuse_memory": disable_reuse_memory or None,
        "keep_dtype": keep_dtype,
        "customize_dtypes": customize_dtypes,
        "modify_mixlist": modify_mixlist,
        "weight_clip": False if no_weight_clip else None,
        "overflow_mode": overflow_mode,
        "fusion_switch": dict.fromkeys(disable, False) if disable else None,
    }


def takes_compile_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the flags above to a command, which gets them as its first argument."""
    shared = inspect.signature(compile_options).parameters
    _, *own = inspect.signature(command).parameters.values()

    def with_options(**flags: Any) -> None:
        command(compile_options(**{name: flags.pop(name) for name in shared}), **flags)

    functools.update_wrapper(with_options, command, assigned=("__name__", "__doc__"))
    with_options.__signature__ = inspect.Signature([*own, *shared.values()])  # type: ignore[attr-defined]
    with_options.__annotations__ = {p.name: p.annotation for p in [*own, *shared.values()]}
    return with_options
