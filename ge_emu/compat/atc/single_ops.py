"""The JSON file of `atc --singleop`: each entry becomes a model of one op."""

from collections.abc import Iterator
from typing import Any

import ge_emu
from ge_emu.base.errors import GeError, each_once, unknown_name
from ge_emu.base.files import PathLike, read_json
from ge_emu.builder import LayerHelper, Program, Variable, data, program_guard, unique_name
from ge_emu.compiler.model import CompiledModel
from ge_emu.dialect.op import find_op, flatten
from ge_emu.graph import dims
from ge_emu.graph.dtypes import GE_CODES, converted, parse_dtype
from ge_emu.graph.layouts import FORMAT_CODES, LEFT_OUT, PLAIN, Blocked, FractalNz, FractalZ

Desc = dict[str, Any]

_PLAIN_OF = {Blocked.name: "NCHW", FractalZ.name: "NCHW", FractalNz.name: PLAIN}


def compile_each(path: PathLike, options: dict[str, Any]) -> Iterator[tuple[str, CompiledModel]]:
    """Each model, after the name that ATC gives its file."""
    entries = read_json(path)
    if not isinstance(entries, list) or not entries:
        raise GeError(f"{path}: expected an array of ops", code="E10001")
    for number, entry in enumerate(entries):
        try:
            program, ranges = _program(entry)
            model = ge_emu.compile(program, **options, input_shape=ranges)
            yield _file_name(number, entry), model
        except KeyError as error:
            raise GeError(
                f"{path}, op {number}: the key {error} is missing", code="E10001"
            ) from error
        except GeError as error:
            raise error.at(f"{path}, op {number}") from error
        except (TypeError, ValueError, AttributeError, OverflowError) as error:
            raise GeError(f"{path}, op {number}: {error}") from error


def _present(desc: Desc) -> bool:
    return desc["type"] not in LEFT_OUT and desc["format"] not in LEFT_OUT


def _file_name(number: int, entry: Desc) -> str:
    parts = [number, entry["op"]]
    for desc in filter(_present, [*entry["input_desc"], *entry["output_desc"]]):
        parts += [GE_CODES[parse_dtype(desc["type"]).name], FORMAT_CODES[desc["format"]]]
        parts += map(int, desc["shape"])
    return "_".join(map(str, parts))[:200]


def _program(entry: Desc) -> tuple[Program, dict[str, list[Any]]]:
    try:
        op = find_op(entry["op"])
    except GeError as error:
        raise GeError(error.reason, code="E10501") from None
    attrs = each_once("attr", ((attr["name"], attr["value"]) for attr in entry.get("attr", ())))
    for desc in filter(_present, [*entry["input_desc"], *entry["output_desc"]]):
        if desc["format"] not in FORMAT_CODES:
            raise unknown_name("format", desc["format"], FORMAT_CODES)
    if "data_format" in op.declared:  # GE goes by the tensors' own format
        formats = (_PLAIN_OF.get(desc["format"], desc["format"]) for desc in entry["input_desc"])
        stated = [name for name in formats if name in op.declared["data_format"].choices]
        attrs |= {"data_format": stated[0]} if stated else {}
    converts, ranges = entry["op"] != "TransData", {}

    with program_guard(Program()) as program, unique_name.guard():
        helper = LayerHelper(entry["op"], name=entry["op"])

        def transdata(x: Variable, source: str, target: str, **more: Any) -> Variable:
            formats = {"src_format": source, "dst_format": target}
            groups = attrs.get("groups") if FractalZ.name in (source, target) else None
            return helper.append_op(
                "TransData", {"src": x}, attrs=formats | more | {"groups": groups}
            )

        def given(index: int, desc: Desc) -> Any:
            dtype, stored = parse_dtype(desc["type"]), desc["format"]
            if desc.get("is_const"):
                return converted(desc["const_value"], dtype).reshape(desc["shape"])
            x = data(f"input{index}", desc["shape"], dtype)
            if "shape_range" in desc:
                spans = iter(desc["shape_range"])
                has_all = len(desc["shape_range"]) == len(x.shape)
                own = [next(spans) if has_all or size < 0 else size for size in x.shape]
                ranges[x.name] = [span if n < 0 else n for n, span in zip(x.shape, own)]
            if converts and stored in _PLAIN_OF:
                return transdata(
                    x, stored, _PLAIN_OF[stored], origin_shape=desc.get("origin_shape")
                )
            return x

        inputs = [given(i, d) if _present(d) else None for i, d in enumerate(entry["input_desc"])]
        ports = op.signature.spread(inputs, [desc.get("name") for desc in entry["input_desc"]])
        results = flatten([helper.append_op(entry["op"], ports, attrs=attrs)])
        if len(entry["output_desc"]) > len(results):
            raise GeError(f"{entry['op']} has {len(results)} outputs here")
        outputs = {}
        for index, (y, desc) in enumerate(zip(results, entry["output_desc"])):
            if not _present(desc):
                continue
            if converts and desc["format"] in _PLAIN_OF:
                y = transdata(y, _PLAIN_OF[desc["format"]], desc["format"])
            shapes = ([None if n < 0 else n for n in shape] for shape in (y.shape, desc["shape"]))
            if y.dtype != parse_dtype(desc["type"]) or dims.conflict(*shapes):
                raise GeError(
                    f"output {index} is {y.dtype} {list(y.shape)}, "
                    f"not {desc['type']} {desc['shape']}"
                )
            outputs[f"output{index}"] = y
        program.set_outputs(**outputs)
    return program, ranges
