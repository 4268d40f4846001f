"""Builds the C programs of `programs/`, and runs them under `exec`."""

import os
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import pytest

import ge_emu

PROGRAMS = Path(__file__).with_name("programs")
Ran = namedtuple("Ran", "code out reports")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    """Gives the path of a program that is built with these flags, as a user's would be."""
    built = {}

    def build(name, *flags):
        if (name, flags) not in built:
            built[name, flags] = tmp_path_factory.mktemp("built") / Path(name).stem
            compiler = "cc" if name.endswith(".c") else "c++"
            line = [compiler, "-Wall", "-Wextra", "-Werror", *flags, PROGRAMS / name]
            with ge_emu.VirtualCard():
                libraries = ["-lascendcl", "-lacl_dvpp", "-pthread"]
                subprocess.run([*line, *libraries, "-o", built[name, flags]], check=True)
        return built[name, flags]

    return build


@pytest.fixture
def on_card():
    """Runs a command on a new card, and gives its exit code, its lines and the card's reports."""

    def run(*command, **card_options):
        with ge_emu.VirtualCard(**card_options) as card:
            done = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=100)
        return Ran(done.returncode, done.stdout.splitlines(), card.reports)

    return run
