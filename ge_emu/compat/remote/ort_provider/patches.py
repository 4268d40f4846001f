"""Puts the CANN provider into the onnxruntime that has been imported, and takes it out again."""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable

from . import CANN, CPU, compiled_module, values
from .io_binding import CardIoBinding
from .session import SessionMethods, given_weights, options_with_adapters

_COLLECTION = "onnxruntime.capi.onnxruntime_inference_collection"
_EXPORTERS = (
    "onnxruntime",
    "onnxruntime.capi._pybind_state",
    "onnxruntime.capi.onnxruntime_pybind11_state",
)
# Before this release, a session must name its providers if the build has more than the CPU's.
_FIRST_WITH_DEFAULT_PROVIDER = (1, 16)

_originals: list[tuple[object, str, object]] = []


def _replace(owner: Any, name: str, new: object) -> None:
    _originals.append((owner, name, vars(owner)[name]))
    setattr(owner, name, new)


def _replace_everywhere(name: str, new: object) -> None:
    """Replace a member of the compiled module, in each module that has taken it from there."""
    old = getattr(compiled_module(), name)
    for module in map(sys.modules.get, _EXPORTERS):
        if getattr(module, name, None) is old:
            _replace(module, name, new)


def _derive(name: str, *mixins: type, **members: object) -> None:
    """Replace a compiled class by a subclass of it."""
    base = getattr(compiled_module(), name)
    _replace_everywhere(name, type(base)(name, (*mixins, base), members))


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any], is_static: bool = False) -> None:
    """Have calls go to `wrapper`, with the original first, if this release has that member."""
    if name not in vars(owner):
        return
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    _replace(owner, name, staticmethod(wrapped) if is_static else wrapped)


def apply(provider_session: Callable[[], Any]) -> None:
    """Add the provider. `provider_session` gives the card's class, when a session first asks."""
    if _originals:
        return
    compiled = compiled_module()
    _derive("InferenceSession", SessionMethods, provider_session=staticmethod(provider_session))
    _offer_provider(compiled)
    _watch_options(compiled)
    _add_device(compiled)
    _add_io_binding(compiled)


def undo() -> None:
    while _originals:
        setattr(*_originals.pop())


def _offer_provider(compiled: Any) -> None:
    others = [name for name in compiled.get_available_providers() if name != CANN]
    device = compiled.get_device()
    _replace_everywhere("get_available_providers", lambda: [CANN, *others])
    _replace_everywhere("get_device", lambda: device if "CANN" in device else f"{device}-CANN")

    def cpu_by_default(original: Any, *arguments: Any) -> Any:
        providers, options = original(*arguments)
        return (providers, options) if providers else ([CPU], [{}])

    release = tuple(map(int, sys.modules["onnxruntime"].__version__.split(".")[:2]))
    if release < _FIRST_WITH_DEFAULT_PROVIDER and others == [CPU]:
        _wrap(sys.modules[_COLLECTION], "check_and_normalize_provider_args", cpu_by_default)


def _watch_options(compiled: Any) -> None:
    """Note the weights that options bring, without which the card would run another model."""

    def add_initializer(original: Any, options: Any, name: str, value: Any) -> None:
        original(options, name, value)
        given_weights.setdefault(options, {})[name] = value

    def add_initializers(original: Any, options: Any, names: list[str], weights: list) -> None:
        original(options, names, weights)
        given_weights.setdefault(options, {}).update(zip(names, weights))

    def add_adapter(original: Any, options: Any, adapter: Any) -> None:
        original(options, adapter)
        options_with_adapters.add(options)

    _wrap(compiled.SessionOptions, "add_initializer", add_initializer)
    _wrap(compiled.SessionOptions, "add_external_initializers", add_initializers)
    _wrap(compiled.RunOptions, "add_active_adapter", add_adapter)


def _add_device(compiled: Any) -> None:
    """Let an OrtValue lie on the device "cann"."""

    def from_numpy(original: Any, array: Any, device: Any) -> Any:
        return values.new_value(array, True) if values.is_card(device) else original(array, device)

    def from_shape(original: Any, shape: Any, element_type: Any, device: Any) -> Any:
        if not values.is_card(device):
            return original(shape, element_type, device)
        value = original(shape, element_type, values.cpu_device())
        values.on_card.add(value)
        return value

    def device_name(original: Any, value: Any) -> str:
        return "cann" if value in values.on_card else original(value)

    def to_numpy(original: Any, value: Any) -> Any:
        return original(value).copy() if value in values.on_card else original(value)

    _wrap(compiled.OrtValue, "ortvalue_from_numpy", from_numpy, is_static=True)
    _wrap(compiled.OrtValue, "ortvalue_from_shape_and_type", from_shape, is_static=True)
    _wrap(compiled.OrtValue, "ortvalue_from_shape_and_onnx_type", from_shape, is_static=True)
    _wrap(compiled.OrtValue, "device_name", device_name)
    _wrap(compiled.OrtValue, "numpy", to_numpy)


def _add_io_binding(compiled: Any) -> None:
    collection = sys.modules[_COLLECTION]
    native_class = compiled.SessionIOBinding

    def new_binding(cls: type, session: Any) -> Any:
        is_on_card = getattr(session, "runner", None) is not None
        return CardIoBinding(session) if is_on_card else native_class.__new__(cls)

    def get_outputs(original: Any, binding: Any) -> Any:
        inner = binding._iobinding  # noqa: SLF001
        if isinstance(inner, CardIoBinding):  # in a vector, its values would lose their device
            return list(map(collection.OrtValue, inner.output_values()))
        return original(binding)

    _derive("SessionIOBinding", __new__=new_binding)
    _wrap(collection.IOBinding, "get_outputs", get_outputs)
