import re
import shlex
from pathlib import Path

from ge_emu.conformance import catalogue
from ge_emu.passes import pipeline

ROOT = Path(__file__).parents[1]


def test_the_table_of_ops_is_current():
    assert catalogue.markdown(catalogue.entries()) in (ROOT / "docs/ops.md").read_text()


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
    assert [cli(*shlex.split(line))[0] for line in lines] == [0, 0, 1, 0, 0, 0, 0]
