"""The commands `compare`, `tune`, `check` and `report`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import ge_emu
from ge_emu.cli import common
from ge_emu.cli.common import say, say_json, say_table
from ge_emu.cli.compile_flags import takes_compile_options
from ge_emu.errors import counted
from ge_emu.files import allow_update, is_same_file, write_text

if TYPE_CHECKING:
    from ge_emu.analysis.result import Comparison
    from ge_emu.analysis.subject import Subject
    from ge_emu.analysis.tune import Tuning
    from ge_emu.compiler.options import Options

_SHOWN = 8


def _study(
    model: Path, options: "Options", inputs: Any, seed: int, threads: int | None
) -> tuple["Subject", Any]:
    from ge_emu.analysis.subject import Subject

    subject = Subject(model, options, threads)
    return subject, common.samples(inputs, subject.compiled, seed)


def _first_shapes(samples: Any) -> dict[str, tuple[int, ...]]:
    return {name: getattr(array, "shape", ()) for name, array in next(iter(samples)).items()}


def _compare(subject: "Subject", samples: Any, thresholds: Any) -> "Comparison":
    from ge_emu.analysis.compare import compare_subject

    return compare_subject(subject, common.progress(samples, "Comparing"), thresholds)


def _tune(
    subject: "Subject", samples: Any, thresholds: Any, known: "Comparison | None" = None
) -> "Tuning":
    from rich.console import Console

    from ge_emu.analysis.tune import Search

    with Console(stderr=True).status("Searching") as status:
        return Search(
            subject, samples, thresholds, lambda count: status.update(f"Searching: trial {count}")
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
    rows = comparison.rows if every_layer else [] if comparison.passed else comparison.suspects[:5]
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


@takes_compile_options
def compare(
    options: "Options",
    model: common.Model,
    inputs: common.Inputs = None,
    limits: common.Limits = None,
    layers: Annotated[bool, Option("--layers", help="Print every layer.")] = False,
    csv: Annotated[
        Path | None, Option(metavar="FILE", help="Write every layer in msit's columns.")
    ] = None,
    seed: common.Seed = 0,
    threads: common.Threads = None,
    as_json: common.Json = False,
) -> None:
    """Compare the chip's results with fp32, layer by layer."""
    thresholds = common.thresholds(limits)
    comparison = _compare(*_study(model, options, inputs, seed, threads), thresholds)
    if csv:
        write_text(csv, comparison.to_csv())
    if as_json:
        say_json(comparison.to_dict())
    else:
        describe(comparison, layers)
    common.finish(comparison.passed)


@takes_compile_options
def tune(
    options: "Options",
    model: common.Model,
    inputs: common.Inputs = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="The file to write.  [default: MODEL.keep_dtype.cfg]"),
    ] = None,
    limits: common.Limits = None,
    seed: common.Seed = 0,
    threads: common.Threads = None,
    as_json: common.Json = False,
) -> None:
    """Find the nodes to keep in fp32, and write atc's keep_dtype file."""
    from ge_emu.compat.atc.command import atc_command

    thresholds = common.thresholds(limits)
    subject, samples = _study(model, options, inputs, seed, threads)
    tuning, written, command = _tune(subject, samples, thresholds), None, None
    if tuning.passed and tuning.keep_dtype:
        written = output or model.with_suffix(".keep_dtype.cfg")
        given: Any = options.get("keep_dtype")
        if is_same_file(written, given):  # the new list has all of the old one
            allow_update(written)
        tuning.save(written)
        command = atc_command(model, written, options, subject.compiled.soc, _first_shapes(samples))
    if as_json:
        say_json(tuning.to_dict() | {"file": written and str(written), "command": command})
    else:
        say(tuning.verdict)
        for name, metrics in tuning.outputs.items():
            say(
                f"Output {name}: cosine {metrics.cosine:.6f}, "
                f"relative distance {metrics.relative_distance:.3g}"
            )
        if written:
            say(f"Wrote {written}. Compile for the card with:\n  {command}")
    common.finish(tuning.passed)


@takes_compile_options
def check(
    options: "Options",
    model: common.Model,
    check_report: Annotated[
        Path | None,
        Option(
            "--check-report",
            "--check_report",
            metavar="FILE",
            help="Also write ATC's check_result.json.",
        ),
    ] = None,
    as_json: common.Json = False,
) -> None:
    """List every blocker and hazard, with no input data."""
    from ge_emu.compiler.stages import by_message, summary

    findings = ge_emu.check(model, **options)
    if check_report:
        write_text(check_report, json.dumps(findings.to_check_result(), indent=4) + "\n")
    if as_json:
        say_json({"passed": findings.passed, "findings": list(map(asdict, findings))})
    else:
        errors, hazards = (
            sum(f.severity == severity for f in findings) for severity in ("error", "warning")
        )
        opening = (
            "No known blocker"
            if findings.passed
            else f"atc would likely refuse this model: {counted(errors, 'blocker')}"
        )
        say(f"{opening}, and {counted(hazards, 'hazard')}.")
        for finding, nodes in by_message(findings):
            say(
                f"{finding.severity}: {summary(finding, nodes)}"
                + (f"\n  source: {finding.source}" if finding.source else "")
            )
    common.finish(findings.passed)


@takes_compile_options
def report(
    options: "Options",
    model: common.Model,
    inputs: common.Inputs = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="The page to write.  [default: MODEL.report.html]"),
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
    from ge_emu.analysis.report import render

    thresholds = common.thresholds(limits)
    subject, samples = _study(model, options, inputs, seed, threads)
    comparison = _compare(subject, samples, thresholds)
    tuning = (
        _tune(subject, samples, thresholds, comparison)
        if with_fix and not comparison.passed
        else None
    )
    output = output or model.with_suffix(".report.html")
    sized = subject.compiled._sized(_first_shapes(samples))
    write_text(
        output, render(model.name, sized, comparison, ge_emu.check(model, **options), tuning)
    )
    if as_json:
        say_json(
            {"verdict": comparison.verdict, "passed": comparison.passed, "output": str(output)}
        )
    else:
        say(f"{comparison.verdict}\nWrote {output}")
    common.finish(comparison.passed)
