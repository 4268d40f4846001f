"""Writes the manual's tables from the code. `make docs` runs it, and a test holds them current."""

import inspect
import re
from pathlib import Path

from ge_emu.chips.tables import TRAIT_RULES
from ge_emu.compat import pyacl
from ge_emu.compat.ascendcl import table as ascendcl_table
from ge_emu.conformance import catalogue
from ge_emu.fixes import choice
from ge_emu.options import TABLE
from ge_emu.passes import pipeline
from ge_emu.rules.engine import RULES


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    escaped = [[cell.replace("|", "\\|") for cell in cells] for cells in lines]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in escaped)


def options():
    rows = []
    for option in TABLE.values():
        meaning = f"{option.help} Default: `{option.default}`." if option.default else option.help
        rows.append((f"`{option.flags[0]}`", f"`{option.name}`", meaning))
    return table(["Flag", "Keyword", "Meaning"], rows)


def passes():
    first = {step.name: step for step in reversed(pipeline.all_passes())}
    names = dict.fromkeys(step.name for step in pipeline.all_passes())
    rows = [(f"`{name}`", inspect.getdoc(first[name]).splitlines()[0]) for name in names]
    return table(["Pass", "What it does"], rows)


def coverage(rule):
    chips = ", ".join(rule.chips)
    return f"{chips}; CANN {rule.cann}" if rule.cann else chips


def traits():
    rows = [(f"`{r.name}`", coverage(r), r.message, r.standing, r.source) for r in TRAIT_RULES]
    return table(["Rule", "Chips", "What it says", "Standing", "Source"], rows)


def rules():
    rows = []
    for rule in RULES.values():
        text = f"{rule.message}. Workaround: {rule.workaround}" if rule.workaround else rule.message
        text = re.sub("{.*?}", "…", text)
        fixes = dict.fromkeys(rule.fix.values()) if isinstance(rule.fix, dict) else [rule.fix]
        fix = ", ".join(f"`{name}`" for name in fixes if name)
        rows.append(
            (f"`{rule.name}`", coverage(rule), rule.effect, text, fix, rule.standing, rule.source)
        )
    return table(["Rule", "Chips", "Effect", "What it says", "Fix", "Standing", "Source"], rows)


def fixes():
    rows = [
        (f"`{fix.name}`", "Exact" if fix.exact else "Approximate", fix.reason)
        for fix in choice.catalogue()
    ]
    return table(["Fix", "Claim", "Why"], rows)


def ops():
    return catalogue.markdown(catalogue.entries())


def pyacl_calls():
    rows = [
        (f"`{module}`", ", ".join(f"`{name}`" for name in names))
        for module, names in pyacl.call_names().items()
    ]
    return table(["Module", "Calls"], rows)


def c_calls_not_modelled():
    rows = []
    for header in ascendcl_table.headers():
        functions = [function for group in header.groups for function in group.functions]
        names = sorted(function.name for function in functions if not function.twin)
        if names:
            rows.append((f"`{header.path}`", ", ".join(f"`{name}`" for name in names)))
    return table(["Header", "Functions"], rows)


def updated(text):
    """The page with each table rewritten. A table follows the comment that names its function."""
    pattern = r"(<!-- table: (\w+) -->\n)(?:\|.*\n)*"
    return re.sub(pattern, lambda match: f"{match[1]}{globals()[match[2]]()}\n", text)


if __name__ == "__main__":
    for page in Path(__file__).parent.glob("*.md"):
        page.write_text(updated(page.read_text()))
