"""What users' own ops and passes are written with. docs/extending.md shows how."""

from ge_emu.frontend.declared_ops import check_definition, define_op
from ge_emu.passes.base import Pass, Rewrite
from ge_emu.schema.dtypes import ALL_TYPES, FLOATS, INDEX_TYPES, INTEGERS, NUMBERS
from ge_emu.schema.op import Op
from ge_emu.schema.signature import Attr, Input, Output
from ge_emu.schema.writer import Writer

__all__ = [
    "ALL_TYPES",
    "FLOATS",
    "INDEX_TYPES",
    "INTEGERS",
    "NUMBERS",
    "Attr",
    "Input",
    "Op",
    "Output",
    "Pass",
    "Rewrite",
    "Writer",
    "check_definition",
    "define_op",
]
