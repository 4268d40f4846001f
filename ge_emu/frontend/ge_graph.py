"""A graph as GE's files state it, in plain data. `ge_importer.py` turns it into ours.

Example, for `y = Relu(x + 1)`:

    GeGraph(
        inputs=[GeInput("x", np.dtype("float32"), (-1, 8))],
        constants={"one": np.ones((), "float32")},
        nodes=[
            GeNode("sum", "Add", [Edge("x"), Edge("one")]),
            GeNode("relu", "Relu", [Edge("sum")]),
        ],
        outputs={"y": Edge("relu")},
    )
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from ge_emu.graph.dtypes import DType


@dataclass(frozen=True)
class Edge:
    """Where a tensor comes from: an output of a node, or port 0 of an input or a constant."""

    producer: str
    port: int = 0


@dataclass(frozen=True)
class GeInput:
    """An input of the graph. A size of -1 is open, and the shape None has an unknown rank."""

    name: str
    dtype: DType
    shape: Sequence[int] | None
    format: str = "ND"  # the order of its axes


@dataclass(frozen=True)
class GeNode:
    """One op, with GE's name for its type and for each attribute.

    `inputs` is in the order of the op's ports, with a list's members spread out, and None for an
    absent one. A dtype among `attrs` is a numpy dtype, or a number of GE's C++ API.
    """

    name: str
    type: str
    inputs: Sequence[Edge | None]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    # The order of each input's axes, such as NCHW, NHWC or HWCN. It prevails over the attribute
    # `data_format`, as in GE. With ND, or no entry, a tensor that was made as NHWC stays so.
    input_formats: Sequence[str] = ()
    input_names: Sequence[object] = ()  # if given, one that is a port's name must be at that port
    origin: Sequence[str] = ()  # the source nodes that it stands for; by default, itself


@dataclass
class GeGraph:
    """A whole graph. Inputs, constants and nodes have one set of names. Nodes have any order."""

    name: str = "graph"
    inputs: list[GeInput] = field(default_factory=list)
    constants: dict[str, np.ndarray | ir.TensorProtocol] = field(default_factory=dict)
    nodes: list[GeNode] = field(default_factory=list)
    # By the names that they are to have. With none, they are the last node's.
    outputs: dict[str, Edge] = field(default_factory=dict)
