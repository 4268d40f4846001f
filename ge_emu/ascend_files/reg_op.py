"""Reading the REG_OP declarations in Ascend's op headers.

The macros never compile their type arguments, so the headers hold text that is not C++. Only the
parentheses always balance. Clauses are split on those, and types are picked out word by word.
"""

import ast
import operator
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ge_emu.base.errors import GeError


@dataclass(frozen=True)
class PortSignature:
    """An input, output or subgraph that a REG_OP declares. A `dynamic` one is a list."""

    name: str
    dtypes: tuple[str, ...]  # GE's names, such as DT_FLOAT
    optional: bool = False
    dynamic: bool = False
    symbol: str | None = None  # ports with the same symbol have the same dtype


@dataclass(frozen=True)
class AttrSignature:
    """An attribute that a REG_OP declares."""

    name: str
    kind: str  # GE's name, such as ListInt
    required: bool
    default: Any = None


@dataclass(frozen=True)
class OpSignature:
    """All that one REG_OP declares."""

    name: str
    inputs: tuple[PortSignature, ...]
    outputs: tuple[PortSignature, ...]
    attrs: tuple[AttrSignature, ...]
    graphs: tuple[PortSignature, ...]


_SIGNED = "INT8 INT16 INT32 INT64"
_UNSIGNED = "UINT8 UINT16 UINT32 UINT64"
_FLOATING = "FLOAT16 FLOAT DOUBLE"
_COMPLEX = "COMPLEX32 COMPLEX64 COMPLEX128"
_REAL = f"{_SIGNED} {_UNSIGNED} {_FLOATING} BF16"
_NUMBER = f"{_REAL} {_COMPLEX} QINT8 QUINT8 QINT32"
_NAMED_SETS = {
    "INDEXNUMBERTYPE": "INT32 INT64",
    "INTEGERDATATYPE": f"{_SIGNED} {_UNSIGNED}",
    "SIGNEDDATATYPE": _SIGNED,
    "UNSIGNEDDATATYPE": _UNSIGNED,
    "FLOATINGDATATYPE": _FLOATING,
    "COMPLEXDATATYPE": _COMPLEX,
    "QUANTIFIEDTYPE": "QINT8 QINT16 QINT32 QUINT8 QUINT16",
    "REALNUMBERTYPE": _REAL,
    "UNARYDATATYPE": f"{_FLOATING} BF16 {_COMPLEX}",
    "NUMBERTYPE": _NUMBER,
    "BASICTYPE": f"{_NUMBER} QINT16 QUINT16",
    "ORDINARYTYPE": f"{_REAL} BOOL {_COMPLEX}",
    "ALL": f"{_NUMBER} QINT16 QUINT16 BOOL STRING RESOURCE",
    "FLOAT": "FLOAT FLOAT16 BF16",
}
# Spellings that real headers have.
_MISSPELT = {
    "FLOAT32": "FLOAT",
    "FLOAT64": "DOUBLE",
    "BFLOAT16": "BF16",
    "B16": "BF16",
    "RESOURSE": "RESOURCE",
}
_DTYPE_CODES = {
    **{"FLOAT": 0, "FLOAT16": 1, "INT8": 2, "INT32": 3, "UINT8": 4, "INT16": 6, "UINT16": 7},
    **{"UINT32": 8, "INT64": 9, "UINT64": 10, "DOUBLE": 11, "BOOL": 12, "STRING": 13},
    **{"COMPLEX64": 16, "COMPLEX128": 17, "BF16": 27, "UNDEFINED": 28, "INT4": 29},
    **{"HIFLOAT8": 34, "FLOAT8_E5M2": 35, "FLOAT8_E4M3FN": 36, "FLOAT8_E8M0": 37},
    **{"FLOAT6_E3M2": 38, "FLOAT6_E2M3": 39, "FLOAT4_E2M1": 40, "FLOAT4_E1M2": 41},
}
_CONSTANTS = {
    "true": True,
    "false": False,
    "UNKNOWN_RANK": [-2],
    "UNKNOWN_SHAPE": [-1],
    "UNKNOWN_DIM": -1,
}
_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_KINDS = ("Int", "Bool", "String", "Float", "Type", "Tensor", "Bytes", "NamedAttrs", "AscendString")

_STRING = r'"(?:\\.|[^"\\\n])*"'
# Comments, preprocessor lines and line continuations. A string is matched so that it is kept.
_IGNORED = re.compile(
    rf"({_STRING})|/\*.*?(?:\*/|\Z)|//[^\n]*|^[ \t]*#(?:\\\r?\n|[^\n])*|\\(?=\s*\n)", re.S | re.M
)
_START = re.compile(r"\bREG_OP\s*\(\s*(\w+)\s*\)")
_COMMA = re.compile(r"\s*[,\uff0c]\s*")  # some headers have full-width commas
_CLAUSE = re.compile(r"[\s;]*\.\s*(\w+)\s*\(")


def parse_reg_op(header_text: str) -> list[OpSignature]:
    """The ops that a header declares, in order."""
    # Line breaks stay, so that errors can give a line.
    text = _IGNORED.sub(
        lambda m: m[1] or " " + "\n" * m[0].count("\n"), header_text.lstrip("\ufeff")
    )
    return [_parse_op(text, start) for start in _START.finditer(text)]


def _line(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _clauses(text: str, start: re.Match[str]) -> Iterator[tuple[int, str, str]]:
    """Yield each `.MACRO(body)` of one REG_OP as (position, macro, body)."""
    position = start.end()
    while clause := _CLAUSE.match(text, position):
        depth = 1
        for token in re.compile(rf"{_STRING}|[()]").finditer(text, clause.end()):
            depth += {"(": 1, ")": -1}.get(token[0], 0)
            if depth == 0:
                break
        else:
            break
        if clause[1] == "OP_END_FACTORY_REG":
            return
        yield clause.end(), clause[1], text[clause.end() : token.start()]
        position = token.end()
    raise GeError(
        f"line {_line(text, position)}: {start[1]} does not go on to its OP_END_FACTORY_REG"
    )


def _parse_op(text: str, start: re.Match[str]) -> OpSignature:
    ports: dict[str, list[tuple[str, str, str]]] = {"INPUT": [], "OUTPUT": [], "GRAPH": []}
    attrs = []
    symbols = {}
    for position, macro, body in _clauses(text, start):
        name, *rest = _COMMA.split(body.strip(), maxsplit=1)
        name = name.strip('"')
        prefix, _, kind = macro.rpartition("_")
        try:
            if not re.fullmatch(r"\w+", name) or not (rest or kind == "GRAPH"):
                raise ValueError("it needs a name and a type")
            if kind in ports and prefix in ("", "OPTIONAL", "DYNAMIC"):
                ports[kind].append((prefix, name, "".join(rest)))
            elif macro in ("ATTR", "REQUIRED_ATTR"):
                attrs.append(_attribute(name, rest[0], required=bool(prefix)))
            elif macro == "DATATYPE":
                symbols[name] = rest[0]
            else:
                raise ValueError("there is no such clause")
        except ValueError as error:
            raise GeError(
                f"line {_line(text, position)}: in {start[1]}, cannot read "
                f".{macro}({body}): {error}"
            ) from error

    def port(prefix: str, name: str, types: str) -> PortSignature:
        symbol = re.fullmatch(r'"(\w+)"', types)
        dtypes = tuple(dict.fromkeys(_dtypes(types, symbols)))
        return PortSignature(
            name,
            dtypes,
            optional=prefix == "OPTIONAL",
            dynamic=prefix == "DYNAMIC",
            symbol=symbol[1] if symbol else None,
        )

    return OpSignature(
        name=start[1],
        inputs=tuple(port(*entry) for entry in ports["INPUT"]),
        outputs=tuple(port(*entry) for entry in ports["OUTPUT"]),
        attrs=tuple(attrs),
        graphs=tuple(port(*entry) for entry in ports["GRAPH"]),
    )


def _dtypes(text: str, symbols: dict[str, str]) -> Iterator[str]:
    """Yield the dtypes that a port's type text allows. `symbols` has the DATATYPE clauses."""
    for quote, word in re.findall(r'("?)(\w+)"?', text):
        if quote:  # a symbol with no DATATYPE clause allows anything
            others = {name: types for name, types in symbols.items() if name != word}
            yield from _dtypes(symbols.get(word, "ALL"), others)
        elif word.upper() in _NAMED_SETS and not word.islower():
            yield from (f"DT_{name}" for name in _NAMED_SETS[word.upper()].split())
        elif word.startswith(("DT_", "DI_")) or word.upper() in (*_DTYPE_CODES, *_MISSPELT):
            yield _dtype(word)


def _dtype(word: str) -> str:
    name = re.sub(r"^D[TI]_", "", word.upper())
    return f"DT_{_MISSPELT.get(name, name)}"


def _attribute(name: str, rest: str, required: bool) -> AttrSignature:
    kind, *default = _COMMA.split(rest, maxsplit=1)
    if kind.replace("List", "") not in _KINDS:
        raise ValueError(f"{kind} is no kind of attribute")
    if required:
        return AttrSignature(name, kind, True)
    if not default:
        raise ValueError("it needs a default")
    try:
        return AttrSignature(name, kind, False, _typed(_evaluate(_as_python(default[0])), kind))
    except (SyntaxError, TypeError, KeyError, ZeroDivisionError, OverflowError, RecursionError):
        raise ValueError(f"the default is no {kind}") from None


def _as_python(source: str) -> ast.expr:
    """Parse a C++ default as Python, with braces as lists and no suffixes or namespaces."""

    def translate(token: re.Match[str]) -> str:
        return token[1] or token[2] or {"{": "[", "}": "]", "\uff0c": ","}.get(token[0], "")

    number = r"\b(\d+\.?\d*(?:[eE][-+]?\d+)?)[fFuUlL]+\b"
    pattern = rf"({_STRING})|{number}|[{{}}\uff0c]|\w+::"
    source = re.sub(r"static_cast\s*<\s*\w+\s*>", "", source)
    return ast.parse(f"({re.sub(pattern, translate, source)})", mode="eval").body


def _evaluate(node: ast.expr) -> Any:
    """The value of a default. Nothing is executed: anything but plain arithmetic raises."""
    match node:
        case ast.Constant(value):
            return value
        case ast.List(items):
            return list(map(_evaluate, items))
        case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
            return -_evaluate(operand) if isinstance(sign, ast.USub) else _evaluate(operand)
        case ast.BinOp(left, op, right):
            return _OPERATORS[type(op)](float(_evaluate(left)), float(_evaluate(right)))
        case ast.Name(name):
            return _dtype(name) if name.startswith("DT_") else _CONSTANTS[name]
        case ast.Call(args=[]):  # Tensor()
            return None
    raise TypeError


def _typed(value: Any, kind: str) -> Any:
    """Convert a default's value to the attribute's kind, as C++ would."""
    if kind.startswith("List"):
        if value is None:
            return []
        items = value if isinstance(value, list) else [value]
        return [_typed(item, kind.removeprefix("List")) for item in items]
    if isinstance(value, list) and kind in ("Int", "Float", "Bool", "String", "Type"):
        # C++ allows braces around a scalar, and empty ones give its zero.
        zero = "" if kind == "String" else 0
        value = value[0] if value else zero
    if kind == "Int":
        return _DTYPE_CODES[value[3:]] if isinstance(value, str) else int(value)
    if kind == "Type" and isinstance(value, int):
        return "DT_" + {code: name for name, code in _DTYPE_CODES.items()}[value]
    if kind == "Float":
        return float(value)
    if kind == "Bool":
        return bool(value)
    return value
