"""Carries one session's runs to the card, and its failures back as onnxruntime's errors."""

from __future__ import annotations

import contextlib
import os
import sys
from pathlib import Path
from threading import Lock
from typing import Any, Callable

from ..arrays import numpy
from . import compiled_module, failure, values

NativeRun = Callable[[Any, Any, Any], Any]  # onnxruntime's own `run` of the same model


def program_line() -> tuple[str, int]:
    """The file and the line of the nearest frame that is neither ours nor onnxruntime's."""
    folders = (Path(__file__).parent, Path(compiled_module().__file__).parents[1])
    prefixes = tuple(f"{folder}{os.sep}" for folder in folders)
    frame = sys._getframe(1)  # noqa: SLF001
    while frame.f_back and frame.f_code.co_filename.startswith(prefixes):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def _check_feeds(native_run: NativeRun, names: Any, feeds: Any) -> None:
    """Raise what onnxruntime does for unfit feeds. It checks them before it sees `terminate`."""
    options = compiled_module().RunOptions()
    options.terminate = True
    options.log_severity_level = 4
    with contextlib.suppress(compiled_module().Fail):
        native_run(names, feeds, options)


class CardRunner:
    """Owns the card's `ProviderSession`, which `start` makes. A forked process makes its own."""

    def __init__(self, start: Callable[[], Any], output_names: list[str]) -> None:
        self._start = start
        self._output_names = set(output_names)
        # By process. A child keeps its parent's too, since it must not free that.
        self._sessions: dict[int, Any] = {}
        self._locks: dict[int, Lock] = {}
        self.provider_options: dict[str, str] = self._session().options()

    def _session(self) -> Any:
        process = os.getpid()
        if process not in self._sessions:
            with self._locks.setdefault(process, Lock()):
                if process not in self._sessions:
                    try:
                        self._sessions[process] = self._start()
                    except Exception as error:  # after most kinds, onnxruntime takes the CPU
                        raise failure(error) from error
        return self._sessions[process]

    def run(self, native_run: NativeRun, names: Any, feeds: Any, options: Any) -> list[Any]:
        """The named outputs. A call that onnxruntime would refuse gets its very error."""
        is_stopped = options is not None and options.terminate
        if is_stopped or not names or not self._output_names.issuperset(names):
            native_run(names, feeds, options)
            raise failure(f"cannot run for the outputs {names!r}")
        array_class = numpy().ndarray
        arrays = dict(feeds)
        if not all(type(feed) is array_class for feed in arrays.values()):
            _check_feeds(native_run, names, feeds)
            arrays = {name: values.unwrapped(feed) for name, feed in arrays.items()}
        session = self._session()
        try:
            return session.run(list(names), arrays)
        except Exception as error:  # noqa: BLE001 - it is raised below, unless the feeds are at fault
            cause = error
        native_run(names, feeds, options)
        with contextlib.suppress(RuntimeError):  # the card's process may have ended
            session.report_failed_run(str(cause), program_line())
        raise failure(cause) from cause
