"""Nothing of the user's is lost: neither a file, nor a result that took long."""

import errno
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import SQUARE_ROOT, normal, parse

import ge_emu
from ge_emu.base import outputs
from ge_emu.extend import Pass
from ge_emu.frontend import onnx_file

ATC = "atc --model=net.onnx --framework=5 --output=net --soc_version=Ascend310P3 --input_shape=x:2"
PRODUCT = parse("(float[1,64] x) => (float[1,64] y) { y = MatMul(x, w) }", w=normal(64, 64))


@pytest.fixture(autouse=True)
def files(cli):
    onnx.save(parse(SQUARE_ROOT), "net.onnx")
    np.save("x.npy", np.float32([300, 400]))
    Path("train.txt").write_text("1 1:1\n-1 2:1\n")


@pytest.mark.parametrize(
    ("line", "name", "other"),
    [
        ("tune net.onnx -i x.npy", "net.keep_dtype.cfg", "net.keep_dtype.1.cfg"),
        ("tune net.onnx -i x.npy -o .", "net.keep_dtype.cfg", "net.keep_dtype.1.cfg"),
        ("compile net.onnx", "net.om.onnx", "net.om.1.onnx"),
        ("report net.onnx -i x.npy", "net.report.html", "net.report.1.html"),
        ("run net.onnx -i x.npy -o .", "x.out.npz", "x.out.1.npz"),
        ("bench -m m.om -i x.npy -o . -od r", "r_summary.json", "r_summary.1.json"),
        (ATC, "fusion_result.json", "fusion_result.1.json"),
        (ATC + " --mode=3", "check_result.json", "check_result.1.json"),
    ],
)
def test_a_default_name_spares_the_users_file(cli, line, name, other):
    ge_emu.compile("net.onnx", input_shape="x:2").save("m.om")
    Path(name).write_text("mine")
    for _ in range(2):
        assert other in cli(*line.split())[2]
    assert Path(name).read_text() == "mine"
    assert [path.name for path in Path().glob("*.[0-9].*")] == [other]


def test_our_own_list_is_replaced_until_the_user_edits_it(cli):
    path = Path("net.keep_dtype.cfg")
    outputs.write_text(path, "an earlier result\n")
    if not outputs.is_ours(path):
        pytest.skip("this file system has no extended attributes")
    assert cli("tune", "net.onnx", "-i", "x.npy")[0] == 0
    assert path.read_text() == "square\ny\n"
    path.write_text("square\ny\nOpType::Exp\n")
    cli("tune", "net.onnx", "-i", "x.npy")
    assert "Exp" in path.read_text()


def test_a_list_that_tune_extends_keeps_its_comments(cli):
    Path("net.keep_dtype.cfg").write_bytes(old := b"# seen on the card \xb0\xa1\r\ny")
    assert cli("tune", "net.onnx", "-i", "x.npy", "--keep-dtype", "net.keep_dtype.cfg")[0] == 0
    assert Path("net.keep_dtype.cfg").read_bytes() == old + b"\nsquare\n"
    cli("tune", "net.onnx", "-i", "x.npy")
    assert Path("net.keep_dtype.cfg").read_bytes().startswith(old)


def test_bench_spares_a_cards_results(cli):
    cli(*ATC.split())
    line = ["bench", "-m", "net.om", "-i", "x.npy", "-o", ".", "-od"]
    assert [cli(*line, "own")[0] for _ in range(2)] == [0, 0]
    Path("card").mkdir()
    Path("card/x_0.bin").write_text("from the card")
    assert cli(*line, "card")[0] == 2 and Path("card/x_0.bin").read_text() == "from the card"


def test_the_demo_spares_an_edited_file(cli):
    cli("demo")
    files = [Path("ge-emu-demo", name) for name in ("net.fixed.onnx", "input.npz", "report.html")]
    for file in files:
        file.write_text("mine")
    assert cli("demo")[0] == 0 and [file.read_text() for file in files] == ["mine"] * 3


WRITERS = {
    "compile net.onnx -o": "net.om.onnx",
    "compile net.onnx --op-summary": "net.op_summary.csv",
    "run net.onnx -i x.npy -o": "x.out.npz",
    "compare net.onnx -i x.npy --csv": "net.compare.csv",
    "tune net.onnx -i x.npy -o": "net.keep_dtype.cfg",
    "check net.onnx --check-report": "check_result.json",
    "report net.onnx -i x.npy -o": "net.report.html",
    "export net.onnx -o": "net.portable.onnx",
    "conform Abs --cases 1 --junit": "junit.xml",
    "sdca train.txt -o": "train.onnx",
    "sdca train.txt --checkpoint": "train.checkpoint.npz",
}


@pytest.mark.parametrize("line", WRITERS)
def test_a_slash_means_a_folder(cli, line):
    assert cli(*line.split(), "new/")[0] != 2
    assert [path.name for path in Path("new").iterdir()] == [WRITERS[line]]


@pytest.mark.parametrize("line", [*WRITERS, ATC.replace("--output=net", "") + " --output"])
def test_an_output_is_tried_before_the_work(cli, line):
    compiles = []

    class Spy(Pass):
        def run(self, graph):
            compiles.append(graph)

    code, out, err = cli(*line.split(), "x.npy/out.npz")
    failed, shown = (255, out) if line.startswith("atc") else (2, err)
    assert (code, err.count("\n"), "cannot write x.npy" in shown) == (failed, 1, True)
    assert len(compiles) <= line.startswith("run")  # it needs the model's outputs to judge the name


def test_save_takes_no_folder():
    with pytest.raises(ge_emu.GeError, match="is a folder"):
        ge_emu.compile("net.onnx").save("new/")
    assert not Path("new").exists()


def test_a_result_outlives_a_disk_that_fills_up(cli, monkeypatch, tmp_path):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    code, out, err = cli("tune", "net.onnx", "-i", "x.npy")
    assert (code, err.count("\n"), "Keep:\n  square" in out) == (2, 1, True)
    assert Path(err.split()[-2]).read_text() == "square\ny\n"


def test_no_result_takes_the_place_of_an_input_that_is_not_yet_read(cli):
    cli(*ATC.split())
    Path("data").mkdir()
    for name in ("a", "a_0"):
        np.float32([-1, -2]).tofile(f"data/{name}.bin")
    assert (
        "would be overwritten"
        in cli(*["bench", "-m", "net.om", "-i", "data", "-o", ".", "-od", "data"])[2]
    )
    assert np.fromfile("data/a_0.bin", np.float32).tolist() == [-1, -2]


@pytest.mark.parametrize("is_full", [True, False])
def test_a_stdout_that_takes_nothing(is_full):
    reader, writer = os.pipe()
    os.close(reader)
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-u", "-m", "ge_emu", *ATC.split()]
        done = subprocess.run(command, stdout=full if is_full else writer, stderr=subprocess.PIPE)
    os.close(writer)
    lines = [line for line in done.stderr.splitlines() if not line.startswith(b"note:")]
    error = b"error: cannot write to stdout: No space left on device"
    assert (done.returncode, lines) == ((255, [error]) if is_full else (0, []))
    assert ge_emu.load("net.om").soc == "Ascend310P3"


def test_a_save_deletes_no_weights_but_those_of_the_file_it_replaces(monkeypatch):
    monkeypatch.setattr(onnx_file, "MAX_INLINE_BYTES", 1000)
    neighbours = ["m.om.weights", "m.om.original.weights", "m.om.20240101.weights", "m.weights"]
    for name in neighbours:
        Path(name).write_text("mine")
    compiled = ge_emu.compile(PRODUCT)
    compiled.save("m.om")
    Path("m.om").rename("earlier.om")
    compiled.save("m.om")
    compiled.save("m.om")
    assert len(list(Path().glob("*.weights"))) == len(neighbours) + 2
    assert ge_emu.load("earlier.om").kernels == ge_emu.load("m.om").kernels


KILLED = """
import os, sys, ge_emu
from ge_emu.frontend import onnx_file
onnx_file.MAX_INLINE_BYTES, replace, left = 1000, os.replace, int(sys.argv[1])
def dying(*paths):
    global left
    for step in (lambda: replace(*paths), lambda: None):
        left -= 1
        left or os.kill(os.getpid(), 9)
        step()
os.replace = dying
ge_emu.compile("product.onnx").save("out/m.om")
"""


@pytest.mark.parametrize("step", [1, 2, 4])
def test_a_later_save_clears_up_after_a_killed_one(monkeypatch, step):
    monkeypatch.setattr(onnx_file, "MAX_INLINE_BYTES", 1000)
    onnx.save(PRODUCT, "product.onnx")
    ge_emu.compile(PRODUCT).save("out/m.om")
    assert subprocess.run([sys.executable, "-c", KILLED, str(step)]).returncode == -signal.SIGKILL
    assert ge_emu.load("out/m.om").kernels and len(list(Path("out").iterdir())) > 2
    ge_emu.compile("net.onnx").save("out/m.om")
    assert [path.name for path in Path("out").iterdir()] == ["m.om"]


def test_a_save_leaves_the_draft_of_one_that_is_under_way():
    with outputs.writing("first.json") as file:
        file.write(b"[1]")
        outputs.write_text("second.json", "[2]")
    assert json.loads(Path("first.json").read_text()) == [1]
