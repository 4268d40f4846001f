"""One self-contained HTML page about a model."""

from importlib import resources

import jinja2

from ge_emu.analysis.result import Comparison
from ge_emu.analysis.tuning.tune import Tuning
from ge_emu.analysis.verdict.checks import MSIT_THRESHOLDS
from ge_emu.base.findings import grouped
from ge_emu.compiler.chip_view.wording import memory_sentence, time_sentence
from ge_emu.compiler.model import CompiledModel

MARK = b'<footer class="quiet">Made by ge-emu'  # on every page

_SHOWN = (
    *("node", "op_type", "dtype", "shape", "origin", "overflows", "underflows"),
    *("error", "isolated_error", "peak", "headroom"),
)


def render(
    title: str,
    model: CompiledModel,
    comparison: Comparison,
    tuning: Tuning | None = None,
) -> str:
    folder = resources.files(__package__) / "page"
    page, style, script = (
        (folder / f"report.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    near_misses: dict[tuple[str, str], list[str]] = {}
    for miss in model.near_misses:
        near_misses.setdefault((miss.pass_name, miss.reason), []).append(miss.node)
    harmful = {e.node for e in (*comparison.overflows, *comparison.underflows) if e.harmful}
    layers = [
        {
            **{key: row[key] for key in _SHOWN},
            "cosine": row["metrics"]["cosine"],
            "broken": row["error"] is None,
            "harmful": row["node"] in harmful,
        }
        for row in comparison.to_dict()["rows"]
    ]
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    return environment.from_string(page).render(
        title=title,
        comparison=comparison,
        tuning=tuning,
        findings=grouped(comparison.findings),
        fusions=model.fusions,
        kernels=model.kernels,
        time=time_sentence(model.kernels, model.soc),
        memory=memory_sentence(model.memory),
        near_misses=near_misses,
        layers=layers,
        threshold=MSIT_THRESHOLDS["relative_distance"],
        style=style,
        script=script,
    )
