"""The public way to run a model, or one op."""

from collections.abc import Mapping
from typing import Any

from ge_emu.compiler.model import CompiledModel
from ge_emu.errors import GeError, check_whole, unknown_name
from ge_emu.runtime.feeds import checked
from ge_emu.runtime.onnxruntime_backend import OnnxruntimeBackend
from ge_emu.runtime.reference_backend import ReferenceBackend

BACKENDS = ("onnxruntime", "reference")


def check_threads(threads: int | None) -> None:
    if threads is not None:
        check_whole("threads", threads, 1, 1024)


class Session:
    """Runs a compiled model. One session may be used from several threads at once."""

    def __init__(
        self, model: CompiledModel, backend: str = "onnxruntime", threads: int | None = None
    ) -> None:
        """`threads` defaults to the cores that this process may use. It never changes a result."""
        if not isinstance(model, CompiledModel):
            raise GeError("a Session takes what ge_emu.compile or ge_emu.load gives")
        if backend not in BACKENDS:
            raise unknown_name("backend", backend, BACKENDS)
        check_threads(threads)
        self._inputs = model.inputs
        self._backend = (
            ReferenceBackend(model._graph)
            if backend == "reference"
            else OnnxruntimeBackend(model._host[0], threads)
        )

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs by name, in the model's order."""
        return self._backend.run(checked(feeds, self._inputs))
