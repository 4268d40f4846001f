"""onnxruntime's OrtValues. One on the device "cann" lies in this process's memory, with a mark."""

from __future__ import annotations

import ctypes
import math
from typing import Any
from weakref import WeakSet

from ..arrays import numpy
from ..in_program import view
from . import compiled_module

on_card: WeakSet[Any] = WeakSet()

# By ONNX's number for each.
_DTYPES = {
    **{1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64"},
    **{9: "bool", 10: "float16", 11: "float64", 12: "uint32", 13: "uint64"},
}


def is_card(device: Any) -> bool:
    """Whether an OrtDevice is "cann", which the oldest releases lack."""
    devices = compiled_module().OrtDevice
    return hasattr(devices, "cann") and device.device_type() == devices.cann()


def cpu_device() -> Any:
    devices = compiled_module().OrtDevice
    return devices(devices.cpu(), devices.default_memory(), 0)


def array_at(address: int, element_type: Any, shape: list[int]) -> Any:
    """An array over the program's memory. `element_type` is numpy's, or ONNX's number."""
    dtype = numpy().dtype(_DTYPES[element_type] if isinstance(element_type, int) else element_type)
    size = math.prod(shape) * dtype.itemsize
    if not size:
        return numpy().empty(shape, dtype)
    if not address:
        raise RuntimeError("the address of a bound buffer is null")
    return view(address, size, dtype.char, tuple(shape), None)


def unwrapped(feed: Any) -> Any:
    """The array in an OrtValue of either of onnxruntime's classes. Any other feed is as it was."""
    value = getattr(feed, "_ortvalue", feed)
    return value.numpy() if isinstance(value, compiled_module().OrtValue) else feed


def new_value(array: Any, is_on_card: bool = False) -> Any:
    """An OrtValue that owns a copy of the array."""
    if not isinstance(array, numpy().ndarray) or array.dtype.kind in "OUS":
        raise RuntimeError("on ge-emu's card an OrtValue holds a tensor of numbers: use `run`")
    dense = numpy().asarray(array, order="C")
    make = compiled_module().OrtValue.ortvalue_from_shape_and_type
    value = make(list(dense.shape), dense.dtype, cpu_device())
    if dense.size:
        ctypes.memmove(value.data_ptr(), dense.ctypes.data, dense.nbytes)
    if is_on_card:
        on_card.add(value)
    return value


def vector_of(values: list[Any]) -> Any:
    vector = compiled_module().OrtValueVector()
    for value in values:
        vector.push_back(value)
    return vector
