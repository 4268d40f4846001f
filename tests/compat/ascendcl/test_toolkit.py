"""How builds find the toolkit, under `exec` and under a prefix."""

import os
import subprocess
from pathlib import Path

import pytest

import ge_emu

PROGRAMS = Path(__file__).with_name("programs")


def shell(script):
    done = subprocess.run(["sh", "-euc", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def files_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


@pytest.mark.parametrize(
    "flags",
    [
        "-I/no/Ascend/include -L/no/Ascend/lib64/stub",
        "-I$DDK_PATH/runtime/include -L$NPU_HOST_LIB",
        "-I$INSTALL_DIR/acllib/include -L$ASCEND_TOOLKIT_HOME/aarch64-linux/devlib",
    ],
)
def test_a_build_finds_it(flags):
    Path("a.c").write_text('#include "acl/acl.h"\nint main() { return aclFloatToFloat16(0); }')
    unset = "" if "/no/" in flags else "unset CPATH LIBRARY_PATH;"
    with ge_emu.VirtualCard():
        shell(f"{unset} cc a.c {flags} -lascendcl -lacl_dvpp -lacl_cblas -lruntime && ./a.out")


def test_it_outlives_a_run_and_keeps_the_users_values(monkeypatch):
    monkeypatch.setenv("THIRDPART_PATH", "/mine")
    monkeypatch.setenv("LD_LIBRARY_PATH", "/old")
    with ge_emu.VirtualCard():
        root = Path(os.environ["DDK_PATH"])
        assert os.environ["LD_LIBRARY_PATH"] == f"{root}/lib64:/mine/lib:/old"
    (root / "include/acl/acl.h").unlink()
    with ge_emu.VirtualCard("Ascend310"):
        assert (os.environ["DDK_PATH"], (root / "include/acl/acl.h").exists()) == (str(root), True)


@pytest.mark.parametrize("cache", ["file", "a:b", "a;b"])
def test_with_no_usable_cache_it_lasts_for_the_run(monkeypatch, cache):
    Path("file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", cache)
    with ge_emu.VirtualCard():
        header = Path(os.environ["DDK_PATH"], "include/acl/acl.h")
        assert header.exists()
    assert not header.exists()


def test_a_prefix_serves_builds_and_programs(cli):
    for _ in range(2):
        assert cli("toolkit", "my $Ascend", "--soc", "310B4", "--devices", 2).code == 0
    root = "'my $Ascend'/ascend-toolkit/latest"
    done = shell(
        f"""cc {PROGRAMS}/lives.c -I{root}/runtime/include -L{root}/lib64/stub -lascendcl -pthread
        . ./'my $Ascend'/ascend-toolkit/set_env.sh
        ./a.out leak
        npu-smi info -l"""
    )
    assert "aclrtMalloc: 1 block, 8 bytes in all, was never freed." in done.stderr
    assert done.stdout.count("NPU ID") == 2
    assert sorted(path.name for path in Path().iterdir()) == ["a.out", "my $Ascend"]


@pytest.mark.parametrize("is_over_ours", [False, True])
@pytest.mark.parametrize("name", ["set_env.sh", "lib64/libascendcl.so", "cann/include"])
def test_a_real_cann_is_never_overwritten(cli, name, is_over_ours):
    real = Path("Ascend", name)
    if is_over_ours:
        cli("toolkit", "Ascend")
        real.unlink()
    real.parent.mkdir(parents=True, exist_ok=True)
    real.write_text("Huawei's")
    before = files_in("Ascend")
    code, _, err = cli("toolkit", "Ascend")
    assert (code, files_in("Ascend")) == (2, before) and "nothing was written" in err


@pytest.mark.parametrize("prefix", ["a:b", "a;b"])
def test_a_prefix_must_fit_in_a_search_path(cli, prefix):
    assert (cli("toolkit", prefix).code, files_in(".")) == (2, {})


def test_nothing_is_written_into_a_real_canns_folders(cli):
    Path("Ascend/ascend-toolkit/8.0.0").mkdir(parents=True)
    assert (cli("toolkit", "Ascend").code, len(files_in("Ascend"))) == (2, 2)
