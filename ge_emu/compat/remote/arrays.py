"""Takes numpy's values apart into plain ones, since its pickles do not cross its releases."""

from __future__ import annotations

import contextlib
import functools
import sys
from importlib import import_module
from typing import Any

_USER_DEFINED = 2  # as a dtype's `isbuiltin`


@functools.lru_cache(None)
def numpy() -> Any:
    """The module, which stays within reach when Python's shutdown has emptied `sys.modules`."""
    return import_module("numpy")


def has_numpy() -> bool:
    """Whether numpy has been imported, without which no value can be one of its."""
    return sys.modules.get("numpy") is not None or numpy.cache_info().currsize > 0


def is_array(value: object) -> bool:
    return has_numpy() and isinstance(value, numpy().ndarray)


def describe_dtype(dtype: Any) -> tuple[Any, str]:
    """A dtype's layout, and its name if another package defines it, as for bfloat16."""
    name = dtype.name if dtype.isbuiltin == _USER_DEFINED else ""
    return dtype.descr if dtype.names else dtype.str, name


def build_dtype(layout: Any, name: str) -> Any:
    if name:
        with contextlib.suppress(TypeError):  # this process lacks that package
            return numpy().dtype(name)
    return numpy().lib.format.descr_to_dtype(layout)


def take_apart(array: Any) -> tuple[tuple[Any, ...], Any]:
    """An array's layout, and its items in the order of memory, as bytes unless they are objects."""
    np = numpy()
    subclass = "" if type(array) is np.ndarray else type(array).__name__
    array = np.asarray(array)
    axes = list(range(array.ndim))
    if not array.flags.c_contiguous:
        axes.sort(key=lambda axis: -abs(array.strides[axis]))
    dense = np.asarray(array.transpose(axes), order="C")
    layout = describe_dtype(array.dtype), dense.shape, axes, array.flags.c_contiguous, subclass
    items = dense.reshape(-1)
    return layout, items.tolist() if array.dtype.hasobject else items.view(np.uint8).data


def put_together(layout: tuple[Any, ...], items: Any) -> Any:
    """A new array, which is contiguous only if the one that was taken apart was."""
    np = numpy()
    dtype, shape, axes, is_contiguous, subclass = layout
    array = np.empty(shape, build_dtype(*dtype))
    flat = array.reshape(-1)
    if array.dtype.hasobject:
        for index, item in enumerate(items):
            flat[index] = item
    else:
        flat.view(np.uint8).data[:] = items
    if not is_contiguous:
        array = array.transpose(np.argsort(axes))
        if array.flags.c_contiguous:  # it had gaps
            spaced = np.empty((*array.shape, 2), array.dtype)[..., 0]
            spaced[...] = array
            array = spaced
    return array.view(_subclass(subclass)) if subclass else array


@functools.lru_cache(None)
def _subclass(name: str) -> type:
    """A stand-in for a subclass such as `memmap`, which some callees refuse."""
    return type(name, (numpy().ndarray,), {})
