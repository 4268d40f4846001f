"""Gives this process, and those that it starts, a card."""

import atexit
import gc
import importlib
import os
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Self

from ge_emu.base.errors import GeError, counted
from ge_emu.base.files import PathLike
from ge_emu.base.outputs import check_folder, write_errors
from ge_emu.base.scratch import scratch_folder
from ge_emu.card import allocation_log, reports
from ge_emu.card.run_files import open_files
from ge_emu.card.settings import CardSettings
from ge_emu.compat import toolkit
from ge_emu.compat.account import closing_account
from ge_emu.compat.python_card import PYACL_NAMES, close_card, existing_card, run_destructors

_MODULES = ("acl", "aclruntime", "ais_bench")
_IMPORT_HOOK = "ge_emu_import_hook"  # a shim, which `exec` may have had Python load already

installed: list["VirtualCard"] = []  # the last is in force


class VirtualCard:
    """A card that this process and its children use, from `install` until `close`.

    It owns a temporary folder, the toolkit's variables and the modules `acl`, `aclruntime` and
    `ais_bench`, and puts them all back at the end.

    `run_mode` is "host" or "device", and `memory` is each device's, in MB. Both follow the chip by
    default. If the card is `strict`, `close` raises where there was a report.

    onnxruntime offers CANNExecutionProvider meanwhile, and with `onnxruntime` every session runs on
    the chip. `record` is a folder for a sample of each model's inputs. A card inside another
    inherits both. After `close`, `account` has the lines that `exec` prints at its end.
    """

    def __init__(
        self,
        soc: str | None = None,
        *,
        run_mode: str | None = None,
        devices: int = 1,
        memory: int | None = None,
        strict: bool = False,
        onnxruntime: bool = False,
        record: PathLike | None = None,
    ) -> None:
        self.settings = CardSettings.of(soc, run_mode, devices, memory)
        self._takes_every_session = bool(onnxruntime)
        self._record = None if record is None else Path(record).absolute()
        self._has_added_provider = False
        self.account: list[str] = []
        self.strict = strict
        self._final_reports: list[str] = []
        self._process = os.getpid()
        self._outer_environment: dict[str, str | None] = {}
        self._outer_modules: dict[str, ModuleType] = {}

    @classmethod
    def in_force(cls) -> "VirtualCard | None":
        """The card last installed, or else the one that `exec` gave this process, or None."""
        if installed:
            return installed[-1]
        settings = CardSettings.inherited()
        if settings is None or not settings.folder:
            return None
        card = cls()
        card.settings = settings
        return card

    @property
    def reports(self) -> list[str]:
        """The reports of every process so far. `close` adds what was never freed."""
        if self not in installed and self.settings != CardSettings.inherited():
            return list(self._final_reports)
        card = existing_card(self.settings)
        if card:
            with card.lock:
                card.memory.check_views()
        return reports.read_sentences(Path(self.settings.folder))

    def report_again(self) -> None:
        """Let each mistake that this process has reported be reported once more."""
        card = existing_card(self.settings)
        if card:
            card.reporter.forget_reported()

    def install(self) -> Self:
        """Make `acl`, `aclruntime` and `ais_bench` importable, and set the toolkit's variables."""
        if self in installed:
            return self
        if self._record:
            check_folder(self._record)
        folder, root = self._make_folders()
        self.settings = self._settings_in(str(folder))
        variables = toolkit.variables(root, root.with_name("thirdpart"), self.settings)
        values = variables.applied_to({"PATH": os.defpath, **os.environ})
        self._outer_environment = {name: os.environ.get(name) for name in values}
        os.environ.update(values)
        self._outer_modules = _take_modules()
        sys.path.insert(0, toolkit.SHIMS)
        importlib.invalidate_caches()
        self._has_added_provider = importlib.import_module(_IMPORT_HOOK).install()
        installed.append(self)
        atexit.register(self._end_with_the_process)
        return self

    def _settings_in(self, folder: str) -> CardSettings:
        """The settings for this folder, with what they take from the card that is in force."""
        outer = CardSettings.inherited() or CardSettings.of(None, None, 1, None)
        return replace(
            self.settings,
            folder=folder,
            outer=_outer_folders(),
            accounts=(folder, *outer.accounts),
            onnxruntime=self._takes_every_session or outer.onnxruntime,
            record=str(self._record or outer.record),
            record_owner=folder if self._record else outer.record_owner,
        )

    def _make_folders(self) -> tuple[Path, Path]:
        """Make the folder that the card's processes share. Returns it, and the toolkit's root."""
        with write_errors("the temporary folder"):
            self._scratch = scratch_folder("ge-emu-card-*")
            try:
                reports.create_reports_file(self._scratch.path)
                return self._scratch.path, toolkit.cached_toolkit(self._scratch.path)
            except BaseException:
                self._scratch.remove()
                raise

    def _end_with_the_process(self) -> None:
        if os.getpid() == self._process:
            run_destructors()
            self._end()

    def _end(self) -> None:
        """End this card and any installed after it, and list the leaks."""
        if self not in installed or os.getpid() != self._process:
            return
        while installed[-1] is not self:
            installed[-1].close()
        if existing_card(self.settings):
            gc.collect()  # applications clean up in __del__
        close_card(self.settings)
        folder = Path(self.settings.folder)
        leaks = [leak.sentence(PYACL_NAMES) for leak in allocation_log.leaks_in(folder)]
        self._final_reports = reports.read_sentences(folder) + leaks
        try:
            self.account = closing_account(self.settings)
        finally:
            self._uninstall()
        for sentence in leaks:
            reports.append_sentence(self.settings.outer, sentence)
            print(sentence, file=sys.stderr)

    def _uninstall(self) -> None:
        installed.pop()
        atexit.unregister(self._end_with_the_process)
        open_files.close(self.settings.folder)
        self._scratch.remove()
        if self._has_added_provider:
            importlib.import_module(_IMPORT_HOOK).uninstall()
        _take_modules()
        sys.modules.update(self._outer_modules)
        if toolkit.SHIMS in sys.path:
            sys.path.remove(toolkit.SHIMS)
        for name, value in self._outer_environment.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    def close(self) -> None:
        """List what was never freed, and put everything back as it was."""
        was_installed = self in installed
        self._end()
        if was_installed and self.strict and self._final_reports:
            head = f"the virtual card made {counted(len(self._final_reports), 'report')}:"
            raise GeError("\n  ".join([head, *self._final_reports]))

    def __enter__(self) -> Self:
        return self.install()

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        if error_type:  # a strict card's error must not hide that one
            self._end()
        else:
            self.close()


def _outer_folders() -> tuple[str, ...]:
    """The folders of the cards that other processes have put this one under."""
    if installed:
        return installed[-1].settings.outer
    inherited = CardSettings.inherited()
    return (inherited.folder, *inherited.outer) if inherited else ()


def _take_modules() -> dict[str, ModuleType]:
    """Remove Ascend's modules from `sys.modules`, and return them."""
    names = [name for name in list(sys.modules) if name.partition(".")[0] in _MODULES]
    return {name: sys.modules.pop(name) for name in names}
