"""The Python side of HostPython: onnxruntime calls an op's numpy reference."""

import ctypes
import functools
import itertools
import math
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ge_emu.base.errors import GeError
from ge_emu.dialect.node import OpNode
from ge_emu.graph import dims, graphs
from ge_emu.graph.dtypes import DType, carrier
from ge_emu.graph.tensor import Tensor, holds
from ge_emu.runtime.library import library

_Sizes = ctypes.POINTER(ctypes.c_int64)


class _View(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("shape", _Sizes),
        ("rank", ctypes.c_int64),
        ("type", ctypes.c_int64),
    )


_Allocate = ctypes.CFUNCTYPE(
    ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, _Sizes, ctypes.c_int64
)
_Callback = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_int64, ctypes.POINTER(_View), ctypes.c_int64, _Allocate, ctypes.c_void_p
)

_nodes: "weakref.WeakValueDictionary[int, OpNode]" = weakref.WeakValueDictionary()
_handles = itertools.count(1)
_thread = threading.local()


def register(node: OpNode) -> int:
    """The handle lasts for as long as the caller keeps `node`."""
    _install_callback()
    handle = next(_handles)
    _nodes[handle] = node
    return handle


def raise_pending() -> None:
    """ctypes swallows a callback's exception, so it waits here until onnxruntime has returned."""
    if (error := vars(_thread).pop("error", None)) is not None:
        raise error


def check_shapes(node: OpNode, results: Sequence[np.ndarray]) -> None:
    """Later nodes were compiled for the inferred shapes, so a definition must keep to them."""
    for value, result in zip(node.node.outputs, results):
        tensor = Tensor(value)
        if holds(lambda: dims.conflict(tensor.shape, result.shape)):
            raise graphs.error_at(
                node.node,
                f"its reference gave shape {dims.show(result.shape)}, "
                f"but its shape rule says {dims.show(tensor.shape)}",
            )


def _array_at(address: int | None, shape: Sequence[int], dtype: DType) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    if size == 0:
        return np.empty(shape, dtype)
    if not address:
        raise GeError(f"cannot allocate an output of shape {list(shape)}")
    return np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), dtype).reshape(
        shape
    )


def _call(handle: int, views: Any, count: int, allocate: Any, context: int) -> int:
    try:
        node = _nodes[handle]
        given = (
            _array_at(v.data, v.shape[: v.rank], ir.DataType(v.type).numpy()) for v in views[:count]
        )
        results = node.evaluate([next(given) if value else None for value in node.node.inputs])
        check_shapes(node, results)
        for index, result in enumerate(results):
            address = allocate(
                context, index, (ctypes.c_int64 * result.ndim)(*result.shape), result.ndim
            )
            _array_at(address, result.shape, carrier(result.dtype))[...] = result
    except BaseException as error:
        _thread.error = error
        return 1
    return 0


@functools.cache
def _install_callback() -> Any:
    callback = _Callback(_call)
    library().ge_emu_set_python_callback(callback)
    return callback
