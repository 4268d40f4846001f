"""The toolkit's folder and variables, through which programs find headers, libraries and tools."""

import contextlib
import hashlib
import json
import os
import platform
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ge_emu.base.built_files import built_file
from ge_emu.base.errors import GeError
from ge_emu.base.outputs import write_errors
from ge_emu.base.scratch import Scratch, remove_abandoned
from ge_emu.card.settings import VARIABLE, CardSettings

SHIMS = str(Path(__file__).with_name("shims"))
SET_ENV = "set_env.sh"
_PROGRAMS = {
    "amct_onnx": "ge_emu amct_onnx",
    "atc": "ge_emu atc",
    "npu-smi": "ge_emu.compat.npu_smi",
}
_SERVER = "libexec/ge-emu-server"
_BENCH = "libexec/ge-emu-bench"  # for `-m ais_bench` in a Python that lacks ge-emu
SERVER_MODULE = "ge_emu.compat.server"
_LIBRARY = "libascendcl.so"  # it has every function
_OTHER_LIBRARIES = ("acl_dvpp", "acl_cblas", "acl_op_compiler", "runtime")
# The folders under which CANN's releases have had `include` and `lib64`, and the names of `lib64`.
_PARTS = ("runtime", "acllib", "fwkacllib", "x86_64-linux", "aarch64-linux", "arm64-linux")
_LIBRARY_FOLDERS = ("lib", "devlib")
# Where CANN has its root under /usr/local/Ascend.
_ROOTS = ("ascend-toolkit/latest", "nnrt/latest", "cann")
_SEPARATORS = frozenset(":;")  # the loader and CMake split a search path at either
_RECORD = ".ge-emu-toolkit.json"
# The program may set these for itself, so the server gets them back as ge-emu had them.
_SERVERS_OWN = ("LD_LIBRARY_PATH", "PYTHONPATH", "PYTHONHOME")


class ToolkitEntry(NamedTuple):
    """A file's bytes, or else a symbolic link's target."""

    data: bytes = b""
    link: str = ""

    @classmethod
    def at(cls, path: Path) -> "ToolkitEntry":
        return cls(link=str(path.readlink())) if path.is_symlink() else cls(path.read_bytes())

    @property
    def digest(self) -> str:
        return hashlib.sha256(os.fsencode(self.link) + b"\0" + self.data).hexdigest()

    def write(self, path: Path) -> None:
        """Write a new file, so that a program that has the old one open is not harmed."""
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        if self.link:
            path.symlink_to(self.link)
        else:
            is_program = self.data.startswith((b"#!", b"\x7fELF"))
            path.touch(0o777 if is_program else 0o666)
            path.write_bytes(self.data)


Entries = dict[str, ToolkitEntry]  # by their paths in the toolkit


def _link(path: str, target: str) -> Entries:
    """A link between two paths of the toolkit, which holds wherever that lies."""
    return {path: ToolkitEntry(link=os.path.relpath(target, Path(path).parent))}


def _script(*lines: str) -> ToolkitEntry:
    return ToolkitEntry(os.fsencode("\n".join(["#!/bin/sh", *lines, ""])))


def _root_entries() -> Entries:
    """The headers, libraries and tools, under each name that projects know them by."""
    headers = built_file("include")
    entries = {
        f"include/{path.relative_to(headers)}": ToolkitEntry(path.read_bytes())
        for path in sorted(headers.rglob("*.h"))
    }
    entries[f"lib64/{_LIBRARY}"] = ToolkitEntry(built_file(_LIBRARY).read_bytes())
    entries |= _link(f"lib64/stub/{_LIBRARY}", f"lib64/{_LIBRARY}")
    for name in _OTHER_LIBRARIES:
        for folder in ("lib64", "lib64/stub"):
            entries |= _link(f"{folder}/lib{name}.so", f"lib64/{_LIBRARY}")
    # -P, since a recipe's folder may well hold one named onnx.
    python = f"{shlex.quote(sys.executable)} -P -m"
    for name, module in _PROGRAMS.items():
        entries[f"bin/{name}"] = _script(f'exec {python} {module} "$@"')
    own = " ".join(f'{name}="$GE_EMU_{name}"' for name in _SERVERS_OWN)
    entries[_SERVER] = _script("unset LD_PRELOAD", f'{own} {python} {SERVER_MODULE} "$@" &')
    entries[_BENCH] = _script(f'{own} exec {python} ge_emu bench "$@"')
    for name in _LIBRARY_FOLDERS:
        entries |= _link(name, "lib64")
    for part in _PARTS:
        for name in ("include", "bin", "lib64", *_LIBRARY_FOLDERS):
            entries |= _link(f"{part}/{name}", name)
    return entries | _link("atc/bin", "bin") | _link("compiler/bin", "bin")


# Variables


class ToolkitVariables(NamedTuple):
    """The environment in which programs find a toolkit and a card."""

    values: dict[str, str]
    defaults: dict[str, str]  # for those that the user has not set
    search_paths: dict[str, list[str]]  # folders that go before the user's

    def applied_to(self, environment: Mapping[str, str]) -> dict[str, str]:
        """The new value of each variable."""
        applied = dict(self.values)
        for name, default in self.defaults.items():
            applied[name] = environment.get(name) or default
        own_libraries = applied["THIRDPART_PATH"]
        for name, folders in self.search_paths.items():
            folders = [folder.replace("$THIRDPART_PATH", own_libraries) for folder in folders]
            applied[name] = os.pathsep.join(filter(None, [*folders, environment.get(name)]))
        return applied

    def shell_lines(self) -> list[str]:
        """The commands with which a shell does what `applied_to` does."""
        lines = [f"export {name}={shlex.quote(value)}" for name, value in self.values.items()]
        for name, default in self.defaults.items():
            lines.append(f'[ -n "${{{name}:-}}" ] || export {name}={shlex.quote(default)}')
        for name, folders in self.search_paths.items():
            quoted = [
                f'"{folder}"' if folder[0] == "$" else shlex.quote(folder) for folder in folders
            ]
            lines.append(f'export {name}={":".join(quoted)}"${{{name}:+:${name}}}"')
        return lines


def variables(root: Path, own_libraries: Path, settings: CardSettings) -> ToolkitVariables:
    """The variables for this toolkit. ACLLite installs itself into `own_libraries` by default."""
    values = {
        VARIABLE: settings.to_json(),
        "GE_EMU_SERVER": str(root / _SERVER),
        "NPU_HOST_LIB": str(root / "runtime/lib64/stub"),
    }
    for name in ("ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME", "DDK_PATH", "CANN_PATH"):
        values[name] = str(root)
    for name in _SERVERS_OWN:
        folders = filter(None, os.environ.get(name, "").split(os.pathsep))
        values[f"GE_EMU_{name}"] = os.pathsep.join(
            str(Path(folder).absolute()) for folder in folders
        )
    defaults = {
        "INSTALL_DIR": str(root),
        "THIRDPART_PATH": str(own_libraries),
        "CPU_ARCH": platform.machine(),
    }
    libraries = [str(root / "lib64"), "$THIRDPART_PATH/lib"]
    search_paths = {
        "PATH": [str(root / "bin")],
        "PYTHONPATH": [SHIMS],
        "CPATH": [str(root / "include"), "$THIRDPART_PATH/include/acllite"],
        "LIBRARY_PATH": libraries,
        "LD_LIBRARY_PATH": libraries,
        "CMAKE_PREFIX_PATH": [str(root)],
    }
    return ToolkitVariables(values, defaults, search_paths)


# The toolkit of `exec`


def cached_toolkit(fallback: Path) -> Path:
    """The root of a toolkit in the user's cache, or else in `fallback` if no cache can hold one.

    It must outlive one run, since CMake remembers its path. Its name is from what it holds, so it
    never changes, and several installs of ge-emu can share the cache.
    """
    entries = _root_entries()
    digests = json.dumps({path: entry.digest for path, entry in entries.items()})
    name = f"toolkit-{hashlib.sha256(digests.encode()).hexdigest()[:12]}"
    with contextlib.suppress(OSError, RuntimeError):  # the latter is for a user with no home
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
        root = _ensure_written(cache / "ge-emu" / name, entries)
        if os.access(root / _SERVER, os.X_OK) and _SEPARATORS.isdisjoint(str(root)):
            return root
    root = _ensure_written(fallback / name, entries)
    if not os.access(root / _SERVER, os.X_OK):
        raise GeError(f"no program can run from {fallback.parent}: set TMPDIR to another")
    return root


def _ensure_written(root: Path, entries: Entries) -> Path:
    """Write the toolkit whole or not at all, and then put back what a cleaner has removed."""
    if not root.exists():
        root.parent.mkdir(parents=True, exist_ok=True)
        remove_abandoned(root.parent, "partial-*")
        partial = Scratch(root.parent, "partial-*", Path.mkdir)
        try:
            for path, entry in entries.items():
                entry.write(partial.path / path)
            with contextlib.suppress(OSError):  # another process was faster
                partial.path.rename(root)
        finally:
            partial.remove()
    for path, entry in entries.items():
        if not os.path.lexists(root / path):
            entry.write(root / path)
    return root


# `ge-emu toolkit`


def write_toolkit(prefix: Path, settings: CardSettings) -> Path:
    """Write a toolkit under `prefix`, and return its set_env.sh.

    It replaces only what an earlier call wrote, and refuses before it writes anything else.
    """
    prefix = prefix.absolute()
    if not _SEPARATORS.isdisjoint(str(prefix)):
        raise GeError(f"{prefix} has a colon or a semicolon, so it cannot be in a search path")
    entries = _root_entries()
    lines = variables(prefix, prefix / "thirdpart", settings).shell_lines()
    comment = f"# Source this file for ge-emu's virtual {settings.soc}. It is not Huawei's product."
    entries[SET_ENV] = ToolkitEntry(os.fsencode("\n".join([comment, *lines, ""])))
    top_names = dict.fromkeys(Path(path).parts[0] for path in entries)
    for root in _ROOTS:
        for name in top_names:
            entries |= _link(f"{root}/{name}", name)
        if "/" in root:
            entries |= _link(f"{Path(root).parent}/{SET_ENV}", SET_ENV)
    with write_errors(prefix):
        recorded = _recorded_digests(prefix)
        _refuse_foreign(prefix, entries, recorded)
        # It comes first, and keeps the old digests, so that a run that is cut off can be repeated.
        for path, entry in entries.items():
            recorded[path] = sorted({*recorded.get(path, ()), entry.digest})
        record = {"format_version": 1, "digests": recorded}
        ToolkitEntry(json.dumps(record, indent=1).encode()).write(prefix / _RECORD)
        for path, entry in entries.items():
            entry.write(prefix / path)
    return prefix / SET_ENV


def _recorded_digests(prefix: Path) -> dict[str, list[str]]:
    """What ge-emu has written at each path of this prefix."""
    try:
        return json.loads((prefix / _RECORD).read_bytes())["digests"]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return {}


def _refuse_foreign(prefix: Path, entries: Entries, recorded: Mapping[str, list[str]]) -> None:
    """Refuse to write over a file that is not ours, or into a folder or a link that is not."""
    our_folders = {str(folder) for path in recorded for folder in Path(path).parents}
    for name in entries:
        for part in [*Path(name).parents[-2::-1], Path(name)]:
            path = prefix / part
            if not os.path.lexists(path):
                break
            if path.is_dir() and not path.is_symlink():
                is_ours = str(part) in our_folders
            else:
                is_ours = ToolkitEntry.at(path).digest in recorded.get(str(part), ())
            if not is_ours:
                raise GeError(
                    f"{path} is there already, and ge-emu did not write it as it is. It may be a "
                    "real CANN's, so nothing was written: give another prefix"
                )
