"""Activations."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ge_emu.builder.activation_ops import ACTIVATIONS
from ge_emu.builder.layer_helper import LayerHelper
from ge_emu.builder.layers.eager import layer
from ge_emu.builder.layers.tensor import cast
from ge_emu.builder.program import Variable


def _activate(act: str, x: Any, name: str | None, **attrs: Any) -> Variable:
    helper = LayerHelper(act, x=x, name=name)
    return ACTIVATIONS[act](helper, helper.input("x"), **attrs)


def _plain(act: str) -> Callable[..., Any]:
    def activation(x: Any, name: str | None = None) -> Variable:
        return _activate(act, x, name)

    activation.__name__ = activation.__qualname__ = act
    return layer(activation)


hardswish, mish, relu, relu6 = map(_plain, ("hardswish", "mish", "relu", "relu6"))
sigmoid, silu, softsign, swish, tanh = map(_plain, ("sigmoid", "silu", "softsign", "swish", "tanh"))


@layer
def elu(x: Any, alpha: float = 1.0, name: str | None = None) -> Variable:
    return _activate("elu", x, name, alpha=alpha)


@layer
def selu(
    x: Any,
    scale: float = 1.0507009873554805,
    alpha: float = 1.6732632423543772,
    name: str | None = None,
) -> Variable:
    return _activate("selu", x, name, gamma=scale, alpha=alpha)


@layer
def gelu(x: Any, approximate: bool = False, name: str | None = None) -> Variable:
    return _activate("gelu", x, name, approximate="tanh" if approximate else "none")


@layer
def hardsigmoid(
    x: Any, slope: float = 0.1666667, offset: float = 0.5, name: str | None = None
) -> Variable:
    return _activate("hardsigmoid", x, name, alpha=slope, beta=offset)


@layer
def leaky_relu(x: Any, negative_slope: float = 0.01, name: str | None = None) -> Variable:
    return _activate("leaky_relu", x, name, negative_slope=negative_slope)


@layer
def softplus(x: Any, beta: float = 1, threshold: float = 20, name: str | None = None) -> Variable:
    """log(1 + exp(beta * x)) / beta, or x itself where beta * x is past `threshold`."""
    helper = LayerHelper("softplus", x=x, name=name)
    x = helper.input("x")
    scaled = x if beta == 1 else x * beta
    y = ACTIVATIONS["softplus"](helper, scaled)
    y = y if beta == 1 else y / beta
    if threshold >= 20:  # from there on the two differ by less than float32 resolves
        return y
    is_past = helper.append_op("Greater", {"x1": scaled, "x2": np.array(threshold, x.dtype)})
    return helper.append_op("SelectV2", {"condition": is_past, "then": x, "else": y})


@layer
def softmax(x: Any, axis: int = -1, dtype: Any = None, name: str | None = None) -> Variable:
    return _activate("softmax", x if dtype is None else cast(x, dtype), name, axes=[axis])


@layer
def log_softmax(x: Any, axis: int = -1, dtype: Any = None, name: str | None = None) -> Variable:
    return _activate("log_softmax", x if dtype is None else cast(x, dtype), name, axes=[axis])
