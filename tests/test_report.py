"""The page, in headless Chromium."""

import os
import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest
from helpers import parse
from playwright.sync_api import sync_playwright

import ge_emu
from ge_emu.analysis.report import render
from ge_emu.models.demo import demo_feeds, demo_model

HOSTILE = '</script><img src=x onerror="window.hacked=1"> {{7*7}} &amp;'


@pytest.fixture
def open_page():
    chromium = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    if chromium is None and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        problems = []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: problems.append(message.text))
        page.on(
            "request",
            lambda request: request.is_navigation_request() or problems.append(request.url),
        )

        def visit(path):
            page.goto(path.resolve().as_uri())
            return page

        yield visit
        assert problems == []


def column(page, number):
    return page.locator(f"#layers tbody td:nth-child({number})").all_text_contents()


def test_the_demo_tells_the_story(cli, open_page, tmp_path):
    code, out, _ = cli("demo", "-o", "out")
    assert code == 0
    assert (
        "Conv2D + Relu + MaxPoolV3" in out
        and "Keep: norm.square, norm.mean, norm.shift, norm.root" in out
    )
    page = open_page(tmp_path / "out/report.html")
    assert page.inner_text("body").startswith(
        "The model fails on Ascend310P3 because Pow 'norm.square'"
    )
    assert "with 4 nodes kept" in page.inner_text("#fix")
    assert "RMS norm" in page.inner_text("#near-misses")
    assert page.locator("#range-plot path.bad").get_attribute("d").count("M") == 1

    page.get_by_role("button", name="Peak").click()
    assert column(page, 2)[:2] == ["norm.square", "norm.mean"]
    page.get_by_role("button", name="Peak").click()
    assert column(page, 2)[-1] == "norm.square"
    page.fill("#search", "BN2")
    assert column(page, 2) == ["conv2"]
    page.locator("#error-plot").click(position={"x": 1, "y": 50})
    assert column(page, 2) == ["conv1"]


def test_names_are_text(cli, open_page, tmp_path):
    model = parse("(float[2] x) => (float[2] y) { s = Mul(x, big) y = Sqrt(s) }", big=1e9)
    model.graph.node[0].name = HOSTILE
    model.graph.node[1].output[0] = model.graph.output[0].name = HOSTILE
    onnx.save(model, "<b>.onnx")
    np.save("x.npy", np.float32([1, 2]))
    assert cli("report", "<b>.onnx", "-i", "x.npy", "--tune", "--soc", "Ascend910B3")[0] == 1
    page = open_page(tmp_path / "<b>.report.html")
    assert HOSTILE in page.inner_text("#verdict")
    assert column(page, 2)[0] == HOSTILE
    assert page.locator("img, b").count() == 0 and page.evaluate("window.hacked") is None


def test_five_thousand_layers_stay_one_page_of_rows(open_page, tmp_path):
    comparison = ge_emu.compare(demo_model(), demo_feeds())
    first = comparison.rows[0]
    comparison.rows[:0] = [
        replace(first, node=f"layer{i}", peak=1e7 * (i == 4321)) for i in range(5000)
    ]
    (tmp_path / "page.html").write_text(render("big", ge_emu.compile(demo_model()), comparison, []))
    page = open_page(tmp_path / "page.html")
    assert page.locator("*").count() < 2000
    page.click("#next")
    assert column(page, 2)[0] == "layer100"
    page.get_by_role("button", name="Peak").click()
    assert column(page, 2)[0] == "layer4321"
    page.fill("#search", "layer499")
    assert len(column(page, 2)) == 11
