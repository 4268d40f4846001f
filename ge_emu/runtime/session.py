"""The public way to run a model, or one op."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ge_emu.compiler.model import CompiledModel, TensorSpec
from ge_emu.compiler.shapes import check_ranges
from ge_emu.errors import GeError, check_whole, unknown_name
from ge_emu.runtime.feeds import checked, shape_text
from ge_emu.runtime.onnxruntime_backend import OnnxruntimeBackend
from ge_emu.runtime.reference_backend import ReferenceBackend

BACKENDS = ("onnxruntime", "reference")


def check_threads(threads: int | None) -> None:
    if threads is not None:
        check_whole("threads", threads, 1, 1024)


_Backend = OnnxruntimeBackend | ReferenceBackend


@dataclass
class _Gear:
    inputs: list[TensorSpec]
    name: str
    runner: CompiledModel | _Backend  # a gear is started when it is first used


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
        self._ranges, self._backend, self._threads = model._build.ranges, backend, threads
        self._lock = threading.Lock()
        self._gears = [
            _Gear(gear.inputs, gear._build.gear, gear) for gear in model.gears or [model]
        ]
        self._inputs = model.inputs
        if model.gears:  # a wrong size gets the list of gears for an answer
            self._inputs = [replace(spec, shape=None) for spec in self._inputs]
        else:
            self._started(self._gears[0])

    def _started(self, gear: _Gear) -> _Backend:
        with self._lock:
            if isinstance(gear.runner, CompiledModel):
                gear.runner = (
                    ReferenceBackend(gear.runner._graph)
                    if self._backend == "reference"
                    else OnnxruntimeBackend(gear.runner._host[0], self._threads)
                )
            return gear.runner

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs by name, in the model's order. The inputs' shapes choose the gear."""
        arrays = checked(feeds, self._inputs)
        shapes = {name: getattr(array, "shape", ()) for name, array in arrays.items()}
        check_ranges(self._ranges, shapes)
        for gear in self._gears:
            if all(spec.dtype is None or spec.admits(shapes[spec.name]) for spec in gear.inputs):
                return self._started(gear).run(arrays)
        choices = (
            f"\n  {gear.name} takes {_shown({spec.name: spec.shape for spec in gear.inputs})}"
            for gear in self._gears
        )
        raise GeError(
            f"no gear was compiled for {_shown(shapes)}; the gears are:{''.join(choices)}"
        )


def _shown(shapes: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {shape_text(shape)}" for name, shape in shapes.items())
