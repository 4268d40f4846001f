"""An emulator of Ascend's Graph Engine. Not a product of Huawei."""

import importlib
from typing import TYPE_CHECKING, Any

from ge_emu.errors import GeError, GeWarning
from ge_emu.privacy import silence_onnxruntime as _silence_onnxruntime

if TYPE_CHECKING:
    from ge_emu import backend, builder, conformance, extend, models, training
    from ge_emu.analysis.check import check
    from ge_emu.analysis.compare import compare
    from ge_emu.analysis.tune import tune
    from ge_emu.compiler.model import CompiledModel, load
    from ge_emu.compiler.stages import compile
    from ge_emu.frontend.reg_op import parse_reg_op
    from ge_emu.runtime.library import library_path
    from ge_emu.runtime.session import Session
    from ge_emu.runtime.single_op import run_op

# Here, because every module, command and Ray worker comes through this file first.
_silence_onnxruntime()

# Imported on first use, so that the command line starts at once.
_HOMES = {
    "CompiledModel": "compiler.model",
    "Session": "runtime.session",
    "check": "analysis.check",
    "compare": "analysis.compare",
    "compile": "compiler.stages",
    "library_path": "runtime.library",
    "load": "compiler.model",
    "parse_reg_op": "frontend.reg_op",
    "run_op": "runtime.single_op",
    "tune": "analysis.tune",
}
_MODULES = ("backend", "builder", "conformance", "extend", "models", "training")

__all__ = [
    "CompiledModel",
    "GeError",
    "GeWarning",
    "Session",
    "backend",
    "builder",
    "check",
    "compare",
    "compile",
    "conformance",
    "extend",
    "library_path",
    "load",
    "models",
    "parse_reg_op",
    "run_op",
    "training",
    "tune",
]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"ge_emu.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"ge_emu.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'ge_emu' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
