"""What `atc` does in each of its modes. Each gives whether it passed."""

import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from google.protobuf import json_format

import ge_emu
from ge_emu.base import plugins
from ge_emu.base.errors import GeError, listing
from ge_emu.base.findings import report_lines
from ge_emu.base.outputs import Destination, check_folder, reserve
from ge_emu.compat.atc.flags import MODELLED, Flags, compile_options, required
from ge_emu.compat.atc.single_ops import compile_each
from ge_emu.compiler.dump import ge_graph
from ge_emu.compiler.model import CompiledModel
from ge_emu.compiler.stages import Job
from ge_emu.frontend.onnx_file import read_model
from ge_emu.options import TABLE
from ge_emu.runtime.feeds import shape_text

Printer = Callable[[str], None]

_FILES = (
    "model",
    "om",
    "singleop",
    "op_precision_mode",
    "plugin",
    *(o.name for o in TABLE.values() if o.is_file),
)
_WITH_SINGLEOP = {
    *("singleop", "output", "soc_version", "precision_mode", "precision_mode_v2", "plugin"),
    *("keep_dtype", "customize_dtypes", "modify_mixlist", "is_weight_clip", "mode"),
}


def run(flags: Flags, say: Printer, tell: Printer) -> bool:
    """`say` prints results, and `tell` all else."""
    for name in _FILES:
        if name in flags and not Path(flags[name]).is_file():
            raise GeError(f"--{name}: there is no file {flags[name]}", code="E10410")
    if "plugin" in flags:
        plugins.load_file(flags["plugin"])
    if flags.get("framework", "5") != "5":
        raise GeError("ge-emu reads ONNX alone, which is --framework=5", code="E10001")
    mode = flags.get("mode", "0")
    if mode in ("5", "30"):
        raise GeError(f"--mode={mode} is not emulated; 0, 1, 3 and 6 are", code="E10001")
    used = {"1": {"om", "json", "framework"}, "6": {"om"}}.get(mode, {*MODELLED} - {"om", "json"})
    if mode == "3":
        used -= {"output", "display_model_info", "export_compile_stat", "singleop"}
    for name in flags:
        if name in MODELLED and name not in (*used, "mode", "plugin"):
            tell(f"note: --{name} has no effect in mode {mode}")
    if mode == "1":
        return _to_json(flags)
    if mode == "6":
        required(flags, "om")
        say("\n".join(model_info(ge_emu.load(flags["om"]))))
        return True
    options, notes = compile_options(flags)
    for note in notes:
        tell(f"warning: --optimization_switch: {note}")
    if mode == "3":
        return _compiled(flags, options, tell, is_precheck=True) is not None
    required(flags, "output", "soc_version")
    if "singleop" in flags:
        return _single_ops(flags, options, say)
    if flags["output"].endswith("/"):
        raise GeError("--output must end in the model's name, not in a folder", code="E10001")
    reserve(path := f"{flags['output']}.om")
    if (model := _compiled(flags, options, tell, is_precheck=False)) is None:
        return False
    model.save(path)
    if flags.get("export_compile_stat") != "0" and (result := model.fusion_result()):
        root = os.environ.get("ASCEND_WORK_PATH")
        folder = Path(root, "FE", str(os.getpid())) if root else Path()
        try:
            Destination(None, folder / "fusion_result.json").write(
                json.dumps(result, indent=4) + "\n"
            )
        except GeError as error:  # nobody asked for it, and the model is saved
            tell(f"warning: {error}")
    if flags.get("display_model_info") == "1":
        say("\n".join(model_info(model)))
    say(f"Wrote {path}. It is in ge-emu's format, which no card can run.")
    return True


def _compiled(flags: Flags, options: Any, tell: Printer, is_precheck: bool) -> CompiledModel | None:
    """None if atc would refuse the model."""
    required(flags, "model", "framework")
    job = Job(flags["model"], options)
    for value in () if is_precheck else job.model.graph.inputs:
        is_fixed = value.shape is not None and value.shape.is_static()
        if not (is_fixed or value.name in job.settings.shapes.sizes):
            raise GeError(
                f"input {value.name!r} has shape {value.shape}: fix it with --input_shape, "
                "where -1 stands for any size",
                code="E10001",
            )
    outcome = job.run()
    for line in report_lines(outcome.findings):
        tell(line)
    if is_precheck or not outcome.findings.passed:
        report = json.dumps(outcome.findings.to_check_result(), indent=4) + "\n"
        Destination(flags.get("check_report"), "check_result.json").write(report)
    elif "check_report" in flags:
        tell("note: --check_report is written only in mode 3, or if the check fails")
    return outcome.model() if outcome.findings.passed else None


def _single_ops(flags: Flags, options: dict[str, Any], say: Printer) -> bool:
    if others := [f"--{n}" for n in flags if n in MODELLED and n not in _WITH_SINGLEOP]:
        raise GeError(f"--singleop cannot go with {listing(others)}", code="E10047")
    check_folder(flags["output"])
    for name, model in list(compile_each(flags["singleop"], options)):
        model.save(path := Path(flags["output"], f"{name}.om"))
        say(f"Wrote {path}")
    return True


def _to_json(flags: Flags) -> bool:
    required(flags, "om", "json")
    destination = Destination(flags["json"], f"{Path(flags['om']).stem}.json")
    if "framework" in flags:
        models = [read_model(flags["om"]).graph]
    else:
        model = ge_emu.load(flags["om"])
        models = [gear.graph for gear in model.gears or [model]]
    graphs = []
    for graph in models:
        ops = json_format.MessageToDict(ge_graph(graph), preserving_proto_field_name=True)["node"]
        for op in ops:
            op["type"] = op.pop("op_type").removeprefix("ge:")
        graphs.append({"name": graph.name, "op": ops})
    destination.write(json.dumps({"graph": graphs}, indent=4) + "\n")
    return True


def model_info(model: CompiledModel) -> Iterator[str]:
    yield f"soc_version[{model.soc}], precision_mode[{model.precision_mode}]"
    for side, specs in (("input", model.inputs), ("output", model.outputs)):
        yield from (f"{side}: {s.name} {s.dtype} {shape_text(s.shape)}" for s in specs)
    if model.gears:
        yield f"gears: {';'.join(gear.gear for gear in model.gears)}"
    memory = model.memory
    yield (
        f"memory_size[{memory.feature_bytes} B], weight_size[{memory.weight_bytes} B], "
        f"kernel_num[{len(model.kernels)}], by ge-emu's plan"
        + (", without the tensors of an open size" if memory.unsized else "")
    )
