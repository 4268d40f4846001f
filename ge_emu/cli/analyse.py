"""The commands `compare`, `tune`, `check` and `report`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import ge_emu
from ge_emu.base.errors import counted
from ge_emu.base.files import allow_update, is_same_file
from ge_emu.base.findings import ERROR, WARNING, grouped
from ge_emu.base.outputs import Destination, check_folder, disown
from ge_emu.cli import common
from ge_emu.cli.common import say, say_json, say_table
from ge_emu.cli.compile_flags import takes_compile_options
from ge_emu.options import Options

if TYPE_CHECKING:
    from ge_emu.analysis.result import Comparison
    from ge_emu.analysis.tune import Tuning
    from ge_emu.analysis.under_test import ModelUnderTest

_SHOWN = 8


def _study(
    model: Path, options: Options, inputs: Any, seed: int, threads: int | None
) -> tuple["ModelUnderTest", Any]:
    from ge_emu.analysis.under_test import ModelUnderTest

    tested = ModelUnderTest(model, options, threads)
    samples = common.samples(inputs, tested.compiled, seed)
    _first_shapes(samples)
    for path, shape in getattr(samples, "deduced_shapes", {}).items():
        common.tell(f"note: by its length, {path} has shape {list(shape)}")
    return tested, samples


def _first_shapes(samples: Any) -> dict[str, tuple[int, ...]]:
    return {name: getattr(array, "shape", ()) for name, array in next(iter(samples)).items()}


def _compare(tested: "ModelUnderTest", samples: Any, thresholds: Any) -> "Comparison":
    from ge_emu.analysis.compare import compare_model

    return compare_model(tested, common.progress(samples, "Comparing"), thresholds)


def _tune(
    tested: "ModelUnderTest", samples: Any, thresholds: Any, known: "Comparison | None" = None
) -> "Tuning":
    from rich.console import Console

    from ge_emu.analysis.tune import Search

    with Console(stderr=True).status("Searching") as status:
        return Search(
            tested, samples, thresholds, lambda count: status.update(f"Searching: trial {count}")
        ).run(known)


def describe(comparison: "Comparison", every_layer: bool = False) -> None:
    say(comparison.verdict)
    for row in comparison.outputs:
        figures = f"cosine {row.metrics.cosine:.6f}, relative distance {row.error:.3g}"
        say(f"Output {row.tensor}: {'; '.join(row.misses) or figures}")
    overflows = sorted(comparison.overflows, key=lambda overflow: not overflow.harmful)
    if overflows:
        say("Overflows:")
        say_table(
            [
                ("harmful" if o.harmful else "harmless", f"{o} ({counted(o.count, 'element')})")
                for o in overflows[:_SHOWN]
            ]
        )
        if len(overflows) > _SHOWN:
            say(f"  and {len(overflows) - _SHOWN} more")
    rows = (
        comparison.rows if every_layer else [] if comparison.accurate else comparison.suspects[:5]
    )
    if rows:
        say("Layers:" if every_layer else "Layers that add the most error:")
        figures_of = [
            (
                r.node,
                r.op_type,
                r.dtype,
                *(f"{n:.3g}" for n in (r.error, r.isolated_error, r.peak)),
                r.overflows,
                r.underflows,
            )
            for r in rows
        ]
        say_table(
            [
                ("node", "op", "dtype", "error", "added", "peak", "overflows", "underflows"),
                *figures_of,
            ]
        )
    common.say_findings(comparison.findings)


@takes_compile_options
def compare(
    options: Options,
    model: common.Model,
    inputs: common.Inputs = None,
    limits: common.Limits = None,
    layers: Annotated[bool, Option("--layers", help="Print every layer.")] = False,
    csv: Annotated[
        str | None, Option(metavar="FILE", help="Write every layer in msit's columns.")
    ] = None,
    seed: common.Seed = 0,
    threads: common.Threads = None,
    as_json: common.Json = False,
) -> None:
    """Compare the chip's results with fp32, layer by layer."""
    thresholds = common.thresholds(limits)
    table = common.optional_file(csv, f"{model.stem}.compare.csv")
    comparison = _compare(*_study(model, options, inputs, seed, threads), thresholds)
    if as_json:
        say_json(comparison.to_dict())
    else:
        describe(comparison, layers)
    if table:
        table.write(comparison.to_csv())
    common.finish(comparison.passed)


@takes_compile_options
def tune(
    options: Options,
    model: common.Model,
    inputs: common.Inputs = None,
    output: Annotated[
        str | None,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            help="The file to write.  [default: MODEL.keep_dtype.cfg]",
        ),
    ] = None,
    limits: common.Limits = None,
    seed: common.Seed = 0,
    threads: common.Threads = None,
    as_json: common.Json = False,
) -> None:
    """Find the nodes to keep in fp32, and write atc's keep_dtype file."""
    from ge_emu.compat.atc.command import atc_command

    thresholds = common.thresholds(limits)
    default, given = common.beside(model, ".keep_dtype.cfg"), options.get("keep_dtype")
    old = b""
    if isinstance(given, Path) and is_same_file(output or default, given):
        check_folder(given.parent)
        tested, samples = _study(model, options, inputs, seed, threads)
        allow_update(given)  # the user named it, and it only gains lines
        destination, old = Destination(given, default), given.read_bytes()
    else:
        destination = Destination(output, default)
        tested, samples = _study(model, options, inputs, seed, threads)
    tuning, written, command = _tune(tested, samples, thresholds), None, None
    try:
        if tuning.accurate and tuning.keep_dtype:
            written = destination.write(tuning.file_content(before=old))
            if old:
                disown(written)
            soc, shapes = tested.compiled.soc, _first_shapes(samples)
            command = atc_command(model, written, options, soc, shapes)
    finally:
        if as_json:
            say_json(tuning.to_dict() | {"file": written and str(written), "command": command})
        else:
            say(tuning.verdict)
            common.say_findings(tuning.findings)
            for name, metrics in tuning.outputs.items():
                say(
                    f"Output {name}: cosine {metrics.cosine:.6f}, "
                    f"relative distance {metrics.relative_distance:.3g}"
                )
            if written:
                say(f"Wrote {written}. Compile for the card with:\n  {command}")
            elif tuning.accurate and tuning.keep_dtype:
                say("\n  ".join(["Keep:", *tuning.keep_dtype]))
    common.finish(tuning.passed)


@takes_compile_options
def check(
    options: Options,
    model: common.Model,
    check_report: Annotated[
        str | None,
        Option(
            "--check-report",
            "--check_report",
            metavar="FILE",
            help="Also write ATC's check_result.json.",
        ),
    ] = None,
    verbose: Annotated[
        bool, Option("--verbose", "-v", help="Print every finding, and each one's source.")
    ] = False,
    as_json: common.Json = False,
) -> None:
    """List every blocker and hazard, with no input data."""
    report = common.optional_file(check_report, "check_result.json")
    findings = ge_emu.check(model, **options)
    if as_json:
        say_json({"passed": findings.passed, "findings": list(map(asdict, findings))})
    else:
        severities = [group.example.severity for group in grouped(findings)]
        errors, hazards = severities.count(ERROR), severities.count(WARNING)
        opening = (
            "No known blocker"
            if findings.passed
            else f"atc would likely refuse this model: {counted(errors, 'blocker')}"
        )
        say(f"{opening}, and {counted(hazards, 'hazard')}.")
        common.say_findings(findings, verbose)
    if report:
        report.write(json.dumps(findings.to_check_result(), indent=4) + "\n")
    common.finish(findings.passed)


@takes_compile_options
def report(
    options: Options,
    model: common.Model,
    inputs: common.Inputs = None,
    output: Annotated[
        str | None,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            help="The page to write.  [default: MODEL.report.html]",
        ),
    ] = None,
    with_fix: Annotated[
        bool, Option("--tune", help="If the model fails, also search for the fix.")
    ] = False,
    limits: common.Limits = None,
    seed: common.Seed = 0,
    threads: common.Threads = None,
    as_json: common.Json = False,
) -> None:
    """Write one self-contained HTML page about a model."""
    from ge_emu.analysis.report import MARK, render

    thresholds = common.thresholds(limits)
    page = Destination(output, common.beside(model, ".report.html"), MARK)
    tested, samples = _study(model, options, inputs, seed, threads)
    comparison = _compare(tested, samples, thresholds)
    tuning = (
        _tune(tested, samples, thresholds, comparison)
        if with_fix and not comparison.accurate
        else None
    )
    sized = tested.compiled.for_shapes(_first_shapes(samples))
    if not as_json:
        say(comparison.verdict)
        common.say_findings(comparison.findings)
    path = page.write(render(model.name, sized, comparison, tuning))
    if as_json:
        shown = ("verdict", "passed", "accurate", "findings")
        say_json(
            {k: v for k, v in comparison.to_dict().items() if k in shown} | {"output": str(path)}
        )
    else:
        say(f"Wrote {path}")
    common.finish(comparison.passed)
