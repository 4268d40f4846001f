"""Writes one node as GE takes it, where that is more than our op takes.

GE's ops go by their tensors' formats, mix some dtypes, and have ports that ours leave out. The
helping nodes that this needs are written here, so that ONNX's stricter rules hold for ONNX.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from ge_emu.base.errors import Unsupported
from ge_emu.dialect.op import Op, is_builtin
from ge_emu.dialect.writer import Writer
from ge_emu.graph import dims
from ge_emu.graph.dtypes import CARRIED, INDEX_TYPES, INT32, INT64, DType
from ge_emu.graph.tensor import Tensor, Unknown, holds
from ge_emu.op_defs.conv_transpose import ConvTranspose
from ge_emu.op_defs.movement import BroadcastTo, Expand
from ge_emu.op_defs.window import Windowed

Ports = dict[str, Any]  # by name: a Tensor, None for an absent one, or a list for a list port

CHANNELS_FIRST = ("NCHW", "NCDHW")
CHANNELS_LAST = ("NHWC", "NDHWC")
# The dtypes that each op takes in any mixture. The first of a group is what they then all get.
_MIXTURES: dict[str, list[tuple[DType, ...]]] = {
    "Add": [CARRIED, INDEX_TYPES],
    "Mul": [CARRIED, INDEX_TYPES],
    "Sub": [INDEX_TYPES],
    "Range": [INDEX_TYPES],
}
# By op, the port at which GE's takes int32, and ours only ONNX's int64.
_WIDE_PORTS = {
    "NonMaxSuppressionV6": "max_output_size",
    "Resize": "sizes",
    "ReverseSequence": "seq_lengths",
    "Trilu": "k",
}


def by_port(op: type[Op], inputs: Sequence[Tensor | None], names: Sequence[object] = ()) -> Ports:
    """Assign a node's inputs to the op's ports. One that feeds an unmodelled port is refused."""
    given = list(inputs)
    if not op.signature.has_input_list:
        further = dict(zip(op.unmodelled_inputs, given[len(op.signature.inputs) :]))
    else:  # only its name, or its absence, tells such a port from a member of the list
        further = {str(n): x for n, x in zip(names, given) if n in op.unmodelled_inputs}
    refuse_unmodelled_inputs(op, further)
    while given and given[-1] is None:
        given.pop()
    return op.signature.spread(given, names[: len(given)])


def refuse_unmodelled_inputs(op: type[Op], inputs: Mapping[str, object]) -> None:
    if fed := [name for name in op.unmodelled_inputs if inputs.get(name) is not None]:
        raise Unsupported(f"input {fed[0]} is modelled only as absent")


def write_node(
    out: Writer, op: type[Op], ports: Ports, attrs: Mapping[str, Any], formats: Sequence[str] = ()
) -> list[Tensor]:
    """Add the node and its helpers. Return its outputs, without the unmodelled ones."""
    ports = dict(ports)
    attrs = dict(attrs)
    stated = dict(zip(ports, formats))
    first = op.signature.inputs[0].name if op.signature.inputs else ""
    is_turned = op.is_channels_first and stated.get(first) in CHANNELS_LAST and ports[first]
    if is_turned:
        x = ports[first]
        rank = x.rank if holds(lambda: x.rank > 1) else len(stated[first])
        ports[first] = out.add("Transpose", x, (0, rank - 1, *range(1, rank - 1)))
    if is_builtin(op):
        _follow_formats(out, op, ports, attrs, stated)
        if op.signature.name in ("Add", "Sub", "Mul"):
            _match_index_constant(out, ports)
        _widen_mixture(out, op, ports)
        _widen_indices(out, op, ports)
        if op is Expand and holds(lambda: ports["shape"] and -1 in ports["shape"].sizes):
            op = BroadcastTo
        if op.signature.name == "PRelu" and stated.get("x") not in CHANNELS_LAST:
            _spread_slopes(out, ports)
        if issubclass(op, ConvTranspose):
            _reach_input_size(op, ports, attrs)
    arguments = [
        [member for member in given if member] if isinstance(given, list) else given
        for given in ports.values()
    ]
    results = out.add_all(op, *arguments, **attrs)
    if is_turned:
        results[0] = out.add("Transpose", results[0], (0, *range(2, rank), 1))
    return results + [ports[name] for name in op.repeated_inputs.values()]


def _follow_formats(
    out: Writer, op: type[Op], ports: Ports, attrs: dict[str, Any], stated: Mapping[str, str]
) -> None:
    """Set `data_format` from the data's own format, and bring a filter into the matching one."""
    declared = op.declared.get("data_format")
    if declared is None or op.signature.name == "BiasAdd":  # which goes by its attribute alone
        return
    own = stated.get("x", stated.get("images"))
    if own in (*CHANNELS_FIRST, *CHANNELS_LAST) and op.signature.name == "BatchNorm":
        attrs["data_format"] = own.replace("D", "")  # it takes any rank
    elif own in declared.choices:
        attrs["data_format"] = own
    elif own in (*CHANNELS_FIRST, *CHANNELS_LAST):
        raise Unsupported(f"input x is modelled only as {' or '.join(declared.choices)}, not {own}")
    data_format = str(attrs.get("data_format") or declared.default)
    if issubclass(op, Windowed) and data_format in declared.choices and ports.get("filter"):
        stored = stated.get("filter", "")
        wanted = data_format if data_format[1] == "C" else f"{data_format[1:-1]}CN"
        if stored != wanted and sorted(stored) == sorted(wanted):
            order = tuple(stored.index(axis) for axis in wanted)
            ports["filter"] = out.add("Transpose", ports["filter"], order)


def _widen_mixture(out: Writer, op: type[Op], ports: Ports) -> None:
    """Cast the inputs to one dtype, if they have a mixture that GE's op takes."""
    for group in _MIXTURES.get(op.signature.name, ()):
        dtypes = {tensor.dtype for tensor in ports.values() if tensor}
        if len(dtypes) > 1 and dtypes <= set(group):
            for name, tensor in ports.items():
                if tensor and tensor.dtype != group[0]:
                    ports[name] = out.add("Cast", tensor, dst_type=group[0])


def _widen_indices(out: Writer, op: type[Op], ports: Ports) -> None:
    name = _WIDE_PORTS.get(op.signature.name, "")
    given = ports.get(name)
    if given and given.dtype == INT32:
        ports[name] = out.add("Cast", given, dst_type=INT64)


def _reach_input_size(op: type[ConvTranspose], ports: Ports, attrs: dict[str, Any]) -> None:
    """Lengthen a transposed convolution to its `input_size`, where a stride leaves that open."""
    wanted, x, weights = (ports[name] for name in ("input_size", "x", "filter"))
    if not (wanted and x and weights and wanted.dtype in INDEX_TYPES):
        return
    with contextlib.suppress(Unknown):
        conv = op(attrs)
        ranks = {len(wanted.sizes), x.rank, weights.rank, len(conv.axes)}
        if len(ranks) > 1 or any(conv.output_padding):
            return
        window = conv.window(weights)
        least = conv.output_sizes(window, conv.to_first(x.shape)[2:])
        extras = [dims.simple(a - b) for a, b in zip(conv.to_first(wanted.sizes)[2:], least)]
        if dims.is_static(*extras) and all(0 <= n < s for n, s in zip(extras, window.strides)):
            attrs["output_padding"] = list(conv.from_first([0, 0, *extras]))


def _match_index_constant(out: Writer, ports: Ports) -> None:
    """Give a constant x2 the width of x1. torchair computes sizes from int32 and int64 alike."""
    x1, x2 = ports.values()
    if not (x1 and x2 and x2.is_constant and {x1.dtype, x2.dtype} == set(INDEX_TYPES)):
        return
    values = x2.value.astype(x1.dtype)
    if (values == x2.value).all():
        ports["x2"] = out.constant(values)


def _spread_slopes(out: Writer, ports: Ports) -> None:
    """Have a PRelu's vector of slopes go along axis 1, as in GE, and not along the last axis."""
    x = ports["x"]
    slopes = ports["weight"]
    if not (x and slopes and holds(lambda: slopes.rank == 1 and x.rank > 2)):
        return
    if slopes.size != 1 and not dims.differ(slopes.size, x.shape[1]):
        ports["weight"] = out.add("Reshape", slopes, (-1, *[1] * (x.rank - 2)))
