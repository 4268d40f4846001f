"""Paddle's dynamic mode: a layer that is given no Variable computes its result at once."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import numpy as np
import onnx_ir as ir

from ge_emu.base.errors import GeError, GeValueError
from ge_emu.builder import unique_name
from ge_emu.builder.program import Program, Ragged, Variable, default_main_program, program_guard
from ge_emu.dialect.node import OpNode
from ge_emu.graph.tensor import Tensor

P = ParamSpec("P")


def _has_variable(given: Any) -> bool:
    return (
        any(map(_has_variable, given))
        if isinstance(given, list | tuple)
        else isinstance(given, Variable)
    )


def layer(build: Callable[P, Variable]) -> Callable[P, Any]:
    @functools.wraps(build)
    def call(*args: P.args, **kwargs: P.kwargs) -> Any:
        if _has_variable([*args, *kwargs.values()]):
            with default_main_program()._all_or_nothing():
                return build(*args, **kwargs)
        program = Program()
        program._lender = default_main_program()
        with program_guard(program), unique_name.guard():
            result = build(*args, **kwargs)
        arrays: dict[ir.Value | None, Any] = {None: None}
        arrays |= {value: Tensor(value).value for value in program._graph.initializers.values()}
        for node in program._graph:
            try:
                arrays.update(
                    zip(node.outputs, OpNode(node).evaluate([arrays[v] for v in node.inputs]))
                )
            except GeError as error:
                raise GeValueError(str(error)) from None
        values, *offsets = (np.array(arrays[v._value]) for v in (result, result.offsets) if v)
        return Ragged(values, *offsets) if offsets else values

    return call
