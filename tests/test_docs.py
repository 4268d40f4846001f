import re
import runpy
import shlex
from pathlib import Path

from helpers import parse, run

import ge_emu
from ge_emu.passes import pipeline

ROOT = Path(__file__).parents[1]


def test_the_tables_are_current():
    updated = runpy.run_path(str(ROOT / "docs/tables.py"))["updated"]
    stale = [p.name for p in ROOT.glob("docs/*.md") if updated(p.read_text()) != p.read_text()]
    assert stale == [], "run `make docs`"


def test_the_fusion_of_the_manual():
    (code,) = re.findall(
        r"python\n(from ge_emu.extend import Fusion.*?)```",
        (ROOT / "docs/extending.md").read_text(),
        re.S,
    )
    exec(code, {"__name__": "plugin"})
    model = parse("(float[1] x) => (float[1] y) { s = Pow(x, two) y = Sqrt(s) }", two=2.0)
    assert run(model, {"x": [-300]})["y"] == 300


def test_the_fix_of_the_manual():
    (code,) = re.findall(r"python\n(.*?)```", (ROOT / "docs/fix.md").read_text(), re.S)
    exec(code, {"__name__": "plugin"})
    mended = ge_emu.fix(parse("(float[9] x) => (float[9] y) { y = Sinh(x) }"))
    assert mended.passed and [change.name for change in mended.changes] == ["no-sinh"]


def test_every_pass_is_in_the_manual():
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    assert [name for name in pipeline.switch_names() if f"`{name}`" not in manual] == []


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (file or page.name)
            assert target.exists(), (page, file)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
                assert anchor in [
                    re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles
                ]


def test_the_first_model(cli):
    assert cli("demo", "-o", ".")[0] == 0
    lines = re.findall(r"^ge-emu (.*)", (ROOT / "docs/first-model.md").read_text(), re.M)
    assert [cli(*shlex.split(line))[0] for line in lines] == [0, 0, 1, 0, 0, 0, 0, 0]
