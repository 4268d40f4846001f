"""The class that replaces onnxruntime's compiled session, and that chooses where a model runs."""

from __future__ import annotations

import contextlib
import functools
import json
import os
from pathlib import Path
from threading import Thread
from typing import Any, Callable
from weakref import WeakKeyDictionary, WeakSet

from . import CANN, CPU, CPU_MODELS_FILE, failure, values
from .card_runner import CardRunner, program_line
from .io_binding import CardIoBinding

_OWN_SESSION = "ge_emu.own_session"  # the entry by which ge_emu.graph.ort marks its options
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"

# What onnxruntime's options are given, and cannot be asked for again.
given_weights: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()
options_with_adapters: WeakSet[Any] = WeakSet()


def _card_settings() -> dict[str, Any]:
    return json.loads(os.environ.get("GE_EMU_CARD") or "{}")


def _config_entry(options: Any, key: str) -> str:
    try:
        return options.get_session_config_entry(key)
    except RuntimeError:
        return ""


class SessionMethods:
    """Goes in front of onnxruntime's compiled class, to which a session on the CPU leaves all."""

    provider_session: Callable[[], Any]  # gives the card's class
    runner: CardRunner | None = None

    def __init__(self, options: Any, model: Any, *flags: Any) -> None:
        self._native().__init__(options, model, *flags)
        self._options = options
        self._model = model if isinstance(model, bytes) else str(Path(model).absolute())
        self._is_own = bool(_config_entry(options, _OWN_SESSION))
        self._is_listed = self._is_own

    def _native(self) -> Any:
        return super()

    def initialize_session(self, providers: Any = (), options: Any = (), *others: Any) -> None:
        names = list(providers)
        is_asked_for = CANN in names
        if self._is_own or not (is_asked_for or _card_settings().get("onnxruntime")):
            self._native().initialize_session(names, list(options), *others)
            if isinstance(self._model, bytes):
                self._model = ""
            return
        self._native().initialize_session([CPU], [{}], *others)
        weights = given_weights.get(self._options, {})
        start = functools.partial(
            _start_on_card,
            type(self).provider_session,
            self._model,
            provider_options=dict(zip(names, options)).get(CANN, {}) if is_asked_for else None,
            is_behind_cpu=is_asked_for and CPU in names[: names.index(CANN)],
            threads=self._options.intra_op_num_threads or None,
            weights={name: value.numpy() for name, value in weights.items()},
            data_folder=str(Path(_config_entry(self._options, _DATA_FOLDER)).absolute()),
            caller=program_line(),
        )
        self.runner = CardRunner(start, [output.name for output in self._native().outputs_meta])

    def get_providers(self) -> list[str]:
        return [CANN, CPU] if self.runner else self._native().get_providers()

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        if self.runner:
            return {CANN: dict(self.runner.provider_options), CPU: {}}
        return self._native().get_provider_options()

    def _on_cpu(self) -> Any:
        """The compiled class's methods, for a run that the closing account must mention."""
        if not self._is_listed:
            self._is_listed = True
            for folder in _card_settings().get("accounts", ()):
                with contextlib.suppress(OSError), Path(folder, CPU_MODELS_FILE).open("a") as file:
                    file.write(f"{json.dumps(self._model)}\n")
        return self._native()

    def run(self, names: Any, feeds: Any, options: Any = None) -> list[Any]:
        if not self.runner:
            return self._on_cpu().run(names, feeds, options)
        if options is not None and options in options_with_adapters:
            raise failure("the card takes no LoRA adapter: merge it into the model")
        return self.runner.run(self._native().run, names, feeds, options)

    def _run_values(self, names: Any, feeds: dict[str, Any], options: Any) -> list[Any]:
        arrays = {name: values.unwrapped(feed) for name, feed in feeds.items()}
        return [values.new_value(result) for result in self.run(names, arrays, options)]

    def run_with_ort_values(self, feeds: Any, names: Any, options: Any = None) -> Any:
        if not self.runner:
            return self._on_cpu().run_with_ort_values(feeds, names, options)
        return values.vector_of(self._run_values(names, feeds, options))

    def run_with_ortvaluevector(self, *arguments: Any) -> None:
        if not self.runner:
            self._on_cpu().run_with_ortvaluevector(*arguments)
            return
        options, feed_names, feeds, names, fetches, _ = arguments
        if len(fetches):
            raise failure("on the card, `fetches` must be empty: use IO binding to give buffers")
        for value in self._run_values(names, dict(zip(feed_names, feeds)), options):
            fetches.push_back(value)

    def run_with_iobinding(self, binding: Any, options: Any = None) -> None:
        if isinstance(binding, CardIoBinding):
            binding.run(self, options)
        elif self.runner:
            raise failure("this IO binding is of a session that runs on the CPU")
        else:
            self._on_cpu().run_with_iobinding(binding, options)

    def run_async(
        self, names: Any, feeds: Any, callback: Any, user_data: Any = None, options: Any = None
    ) -> None:
        if not self.runner:
            self._on_cpu().run_async(names, feeds, callback, user_data, options)
            return

        def work() -> None:
            try:
                results = self.run(names, feeds, options)
            except Exception as error:  # noqa: BLE001 - the callback is told of it
                callback([], user_data, str(error))
            else:
                callback(results, user_data, "")

        Thread(target=work).start()


def _start_on_card(provider_session: Callable[[], Any], model: Any, **settings: Any) -> Any:
    return provider_session()(model, **settings)
