"""The names that op definitions are written with, in one import."""

from typing import Any

import numpy as np

from ge_emu.errors import GeError
from ge_emu.schema import dims
from ge_emu.schema.dims import Dim, Shape
from ge_emu.schema.draw import Draw
from ge_emu.schema.dtypes import (
    ALL_TYPES,
    BOOL,
    CARRIED,
    FLOAT16,
    FLOAT32,
    FLOATS,
    INDEX_TYPES,
    INT32,
    INT64,
    INTEGERS,
    NUMBERS,
)
from ge_emu.schema.emitter import Emitter
from ge_emu.schema.op import Op, Role
from ge_emu.schema.program import Elementwise, Program
from ge_emu.schema.signature import Attr, Input, Output
from ge_emu.schema.source import SourceNode, import_as, imports
from ge_emu.schema.tensor import Tensor, Unknown, holds

Array = np.ndarray
Case = dict[str, Any]

__all__ = [
    "ALL_TYPES",
    "BOOL",
    "CARRIED",
    "FLOAT16",
    "FLOAT32",
    "FLOATS",
    "INDEX_TYPES",
    "INT32",
    "INT64",
    "INTEGERS",
    "NUMBERS",
    "Array",
    "Attr",
    "Case",
    "Dim",
    "Draw",
    "Elementwise",
    "Emitter",
    "GeError",
    "Input",
    "Op",
    "Output",
    "Program",
    "Role",
    "Shape",
    "SourceNode",
    "Tensor",
    "Unknown",
    "dims",
    "holds",
    "import_as",
    "imports",
]
