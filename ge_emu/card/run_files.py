"""The files in a card's folder that say which models ran, how often, and in which shapes.

Each process writes its own, and they are current after every run. So a crash or a kill loses none.
"""

import contextlib
import hashlib
import json
import mmap
import os
import secrets
import struct
import threading
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

NAME_OF_BYTES = "model"  # for a model that has no file
_SUFFIX = ".runs"
_COUNT = struct.Struct("<Q")  # it starts the file, and lines of JSON follow

InputShapes = dict[str, list[int]]


def file_version(path: str) -> str:
    """Text that changes when the file does."""
    try:
        status = Path(path).stat()
    except OSError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns}" if path else ""


@dataclass(frozen=True)
class ModelOrigin:
    """Where a model came from. Loads with equal origins are one model in the account."""

    name: str  # its file's stem
    path: str  # absolute, or "" for a model from memory
    version: str  # what `file_version` gave as it was loaded
    digest: str = ""  # of what the program gave from memory
    is_onnx: bool = False  # or else it is an .om
    needs_copy: bool = False  # whether no file holds the ONNX model as it ran
    options: dict[str, str] = field(default_factory=dict)  # of an ONNX model's compile

    @property
    def key(self) -> str:
        return hashlib.sha256(json.dumps(asdict(self)).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class CompileFacts:
    """What the command lines for a model depend on."""

    has_blocker: bool
    is_sized_by_data: bool
    atc_command: str  # that made an .om, if ge-emu's atc did
    atc_folder: str  # in which that ran, from the .om's folder


@dataclass
class ModelUse:
    """All that the processes of a card did with one model."""

    origin: ModelOrigin
    facts: CompileFacts
    runs: int = 0
    shapes: list[InputShapes] = field(default_factory=list)  # of its open inputs, if recorded
    gaps: list[str] = field(default_factory=list)  # why some runs could not be recorded


class RunFile:
    """One process's file for one model, in each of these folders. Its caller holds a lock."""

    def __init__(self, folders: Sequence[str], origin: ModelOrigin, facts: CompileFacts) -> None:
        self.runs = 0
        self._paths = []
        self._counts: list[mmap.mmap] = []  # mapped, so that a run costs no system call
        self._lines: set[str] = set()
        header = json.dumps({"origin": asdict(origin), "facts": asdict(facts)})
        name = f"{time.time_ns()}-{os.getpid()}-{secrets.token_hex(4)}{_SUFFIX}"
        for path in (Path(folder, name) for folder in folders):
            with contextlib.suppress(OSError), path.open("x+b") as file:  # a daemon may outlive it
                file.write(_COUNT.pack(0) + f"{header}\n".encode())
                file.flush()
                self._counts.append(mmap.mmap(file.fileno(), _COUNT.size))
                self._paths.append(path)

    def count_run(self) -> None:
        self.runs += 1
        for count in self._counts:
            count[:] = _COUNT.pack(self.runs)

    def note(self, **entry: object) -> None:
        """Add `shapes` or a `gap`, unless the file has the same already."""
        line = json.dumps(entry)
        if line in self._lines:
            return
        self._lines.add(line)
        for path in self._paths:
            with contextlib.suppress(OSError), path.open("ab") as file:
                file.write(f"{line}\n".encode())


class OpenRunFiles:
    """One process's files, by the card's folder and the model's key, and the lock for them all."""

    def __init__(self) -> None:
        self.start_afresh()

    def start_afresh(self) -> None:
        self.lock = threading.Lock()
        self.files: dict[tuple[str, str], RunFile] = {}

    def close(self, folder: str) -> None:
        """Let the files of a card that has ended go."""
        with self.lock:
            self.files = {key: file for key, file in self.files.items() if key[0] != folder}


open_files = OpenRunFiles()
os.register_at_fork(after_in_child=open_files.start_afresh)


def read_uses(folder: Path) -> list[ModelUse]:
    """Each model that a process of the card has loaded, in the order of their first loads."""
    uses: dict[str, ModelUse] = {}
    for path in sorted(folder.glob(f"*{_SUFFIX}")):
        data = path.read_bytes()
        entries = list(map(json.loads, data[_COUNT.size :].split(b"\n")[:-1]))  # the whole lines
        if not entries:
            continue
        origin = ModelOrigin(**entries[0]["origin"])
        use = uses.setdefault(origin.key, ModelUse(origin, CompileFacts(**entries[0]["facts"])))
        use.runs += _COUNT.unpack_from(data)[0]
        use.shapes += [entry["shapes"] for entry in entries if "shapes" in entry]
        use.gaps += [entry["gap"] for entry in entries if "gap" in entry]
    return list(uses.values())
