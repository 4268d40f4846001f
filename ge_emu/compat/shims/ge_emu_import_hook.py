"""Adds the CANN provider to onnxruntime when a program imports that. It is light until then."""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_PACKAGE = "onnxruntime"
_BINDINGS = "onnxruntime.capi._pybind_state"


def _add_provider() -> None:
    import ge_emu_shim

    if _BINDINGS in sys.modules:  # or else it is another package of that name
        ge_emu_shim.remote("ort_provider.patches").apply(ge_emu_shim.provider_session)


class _OnnxruntimeFinder:
    """Finds what the other finders would, and adds the provider once that has loaded."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != _PACKAGE:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is None or not hasattr(spec.loader, "exec_module"):
            return spec
        load = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            load(module)
            if module.__name__ == _PACKAGE:  # one loader may serve a whole archive
                _add_provider()

        spec.loader.exec_module = exec_module
        return spec


_finder = _OnnxruntimeFinder()


def install() -> bool:
    """Add the provider, now or at the import. Returns False if that was done already."""
    if _finder in sys.meta_path:
        return False
    sys.meta_path.insert(0, _finder)
    if _PACKAGE in sys.modules:
        _add_provider()
    return True


def uninstall() -> None:
    """Put onnxruntime back as it was."""
    if _finder in sys.meta_path:
        sys.meta_path.remove(_finder)
    if _BINDINGS in sys.modules:
        import ge_emu_shim

        ge_emu_shim.remote("ort_provider.patches").undo()
