"""Reads the .om files of Huawei's atc.

A file is a header, and then for each model a table of partitions and the partitions. Those of
graphs and tasks hold the protobuf messages of schemas/om.proto.
"""

import contextlib
import functools
import mmap
import struct
from collections.abc import ItemsView, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from google.protobuf.message import DecodeError

from ge_emu.base.errors import GeError
from ge_emu.base.files import PathLike, reading
from ge_emu.base.limits import MAX_NODES, MAX_OM_GRAPH_BYTES
from ge_emu.base.protobuf import message_class

T = TypeVar("T")
Contents = mmap.mmap | bytes  # a whole file
MAGIC = b"IMOD"
_HEADER_BYTES = 256
_FIRST_VERSION = 0x10000000
# Types of model.
_FLOW_MODEL = 3
_BUNDLE = 5
# Types of partition.
_GRAPHS = 0
_WEIGHTS = 1
_TASKS = 2
_BINARIES = 3
_BINARY_MAGIC = 0x5D776EFD
# Types of task. The types 39 and 40 are not here, since each is only the vector cores' share of a
# kernel that has a task of its own.
_KERNEL = 0
_FRAMEWORK_KERNEL = 5
_KERNEL_WITH_HANDLE = 26
_FFTS = 28
_FFTS_PLUS = 29
_SUPER_KERNEL = 44
# Types of kernel on the AI CPU: built in, and a user's.
_AI_CPU_TYPES = (6, 7)


class CorruptFile(Exception):
    """The file is damaged. The message says how, in words that follow "is damaged:"."""


def _text(data: bytes) -> str:
    return data.decode(errors="replace")


class Attributes:
    """The attributes of a model, op or tensor, decoded when they are first asked for."""

    def __init__(self, entries: Sequence[Any], tables: "_StringTables | None" = None) -> None:
        self._entries = entries
        self._tables = tables

    @functools.cached_property
    def _values(self) -> dict[str, Any]:
        if self._tables is None:
            return {_text(entry.key): _python_value(entry.value) for entry in self._entries}
        return dict(
            self._tables.decode(entry.key, _python_value(entry.value)) for entry in self._entries
        )

    def items(self) -> ItemsView[str, Any]:
        return self._values.items()

    def one(self, name: str, default: Any) -> Any:
        """The attribute's value, or `default` if it is absent or of another type than that."""
        value = self._values.get(name)
        return value if isinstance(value, type(default)) else default

    def many(self, name: str, kind: type[T]) -> list[T]:
        """The items of a list attribute that have the type `kind`. An absent list has none."""
        return [item for item in self.one(name, []) if isinstance(item, kind)]

    def get(self, name: str) -> Any:
        return self._values.get(name)


def _python_value(attribute: Any) -> Any:
    """The value of whichever field of an om.Attribute is set, or None."""
    fields = attribute.ListFields()
    if not fields:
        return None
    descriptor, value = fields[0]
    if descriptor.name == "list":
        items = next((items for _, items in value.ListFields()), ())
        return [_text(item) if isinstance(item, bytes) else item for item in items]
    if descriptor.name == "named":
        return Attributes(value.attr)
    return _text(value) if isinstance(value, bytes) else value


class _StringTables:
    """A model's tables of attribute names and texts. Newer files store indices into them."""

    def __init__(self, model: Attributes) -> None:
        self._names = model.many("attr_name_enum", str)
        self._texts = model.many("attr_value_enum", str)
        self._are_texts = model.many("attrs_use_string_value", bool)

    def decode(self, key: bytes, value: Any) -> tuple[str, Any]:
        """An attribute's name and value, with any indices looked up."""
        if not key.startswith(b"\0"):
            return _text(key), value
        # After a zero byte come the index's digits in base 127, lowest first, each plus 1.
        index = sum((byte - 1) * 127**power for power, byte in enumerate(key[1:9]))
        try:
            if self._are_texts[index] and isinstance(value, list):
                value = [self._texts[item] for item in value]
            elif self._are_texts[index] and value is not None:
                value = self._texts[value]
            return self._names[index], value
        except (IndexError, TypeError):
            raise CorruptFile("an attribute has a number that the file does not explain") from None


@dataclass(frozen=True)
class Descriptor:
    """The dtype, shape and format of an op's input or output."""

    dtype: int  # of PROTO_CODES
    shape: tuple[int, ...]  # as stored
    format: str
    attrs: Attributes
    size: int  # in bytes, with GE's padding. It is 0 if the file does not say.

    @property
    def origin_shape(self) -> tuple[int, ...]:
        return tuple(self.attrs.many("origin_shape", int)) or self.shape

    @property
    def origin_format(self) -> str:
        return self.attrs.one("origin_format", "")


@dataclass(eq=False)
class Operator:
    """One node of a graph in the file."""

    name: str
    type: str
    graph: str
    reads: list[str]  # for each input: `producer:port`, or "" if it is unused
    inputs: list[Descriptor]
    outputs: list[Descriptor]
    attrs: Attributes
    subgraphs: list[str]
    data: slice | bytes = b""  # of a constant: where its bytes lie in the file, or the bytes

    @property
    def kernel_name(self) -> str:
        """The name of its machine code, such as te_fused_op_conv2d_relu_<hash>, or ""."""
        return self.attrs.one("_kernelname", "") or self.attrs.one(f"{self.name}_kernelname", "")

    @property
    def size(self) -> int:
        return len(self.data) if isinstance(self.data, bytes) else self.data.stop - self.data.start


@dataclass(frozen=True)
class OmTask:
    """One launch of an op's kernel."""

    op: Operator
    is_on_ai_cpu: bool


@dataclass
class OmFile:
    """The ops, tasks and weights of a file.

    A file of dynamic shape holds several models, which are joined here.
    """

    contents: Contents
    attrs: Attributes  # the first model's
    ops: list[Operator] = field(default_factory=list)
    tasks: list[OmTask] = field(default_factory=list)  # those that launch a kernel
    weight_bytes: int = 0
    is_from_omg: bool = False  # atc's forerunner, whose tasks name their ops in another field
    model_count: int = 0
    binaries: slice = field(default_factory=lambda: slice(0, 0))  # the last model's partition

    def data(self, constant: Operator) -> bytes:
        return constant.data if isinstance(constant.data, bytes) else self.contents[constant.data]

    def binary(self, op: Operator) -> bytes:
        """The ELF file of an op's kernel, or nothing. Older files keep it under the op's name."""
        places = self._binary_places
        place = places.get(op.name) or places.get(op.kernel_name)
        return self.contents[place] if place else b""

    @functools.cached_property
    def _binary_places(self) -> dict[str, slice]:
        places = {}
        position = self.binaries.start
        while position + 12 <= self.binaries.stop:
            magic, name_length, length = _unpack(self.contents, "<III", position)
            start = position + 12 + name_length
            if magic != _BINARY_MAGIC or start + length > self.binaries.stop:
                break  # the kernels that need their code then say that it is missing
            places[_text(self.contents[position + 12 : start])] = slice(start, start + length)
            position = start + length
        return places


def is_huawei_file(path: PathLike) -> bool:
    with reading(path) as file, file.open("rb") as stream:
        return stream.read(len(MAGIC)) == MAGIC


@contextlib.contextmanager
def naming_damage(path: PathLike) -> Iterator[None]:
    """Turn a CorruptFile into a GeError that names the file.

    Attributes are decoded when they are first asked for, so code that reads them needs this too.
    """
    try:
        yield
    except CorruptFile as damage:
        raise GeError(f"{path} is damaged: {damage}. Copy it again, or run atc again") from None


def read_om(path: PathLike) -> OmFile:
    """Read the file's graphs and tasks. Its weights stay on the disk."""
    with reading(path) as file, file.open("rb") as stream:
        contents = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    return parse_om(path, contents)


def parse_om(path: PathLike, contents: Contents) -> OmFile:
    """Read the graphs and tasks in a file's contents. `path` is what an error calls it."""
    result = None
    with naming_damage(path):
        for partitions in _partition_tables(path, contents):
            model = _parse_partition("Model", contents, partitions.get(_GRAPHS))
            result = result or OmFile(contents, Attributes(model.attr))
            _add_model(result, model, partitions)
        if result is None or not result.ops:
            raise CorruptFile("it has no graph")
    return result


def _unpack(contents: Contents, layout: str, offset: int) -> tuple[int, ...]:
    if offset + struct.calcsize(layout) > len(contents):
        raise CorruptFile("it is cut short")
    return struct.unpack_from(layout, contents, offset)


def _read_header(path: PathLike, contents: Contents) -> tuple[int, bool]:
    """The number of models in the file, and whether their tables have 64-bit offsets."""
    (version,) = _unpack(contents, "<I", 8)
    short_length, is_encrypted, model_type = _unpack(contents, "<IBxB", 76)
    (long_length,) = _unpack(contents, "<Q", 184)
    (model_count,) = _unpack(contents, "<I", 156)
    if version == _FIRST_VERSION:
        long_length = 0
        model_count = 1
    if is_encrypted:
        raise GeError(f"{path} is encrypted: give the file as it was before that")
    # Flow models are newer than the first header. One file for a phone was seen with both marks.
    if model_type == _FLOW_MODEL and version == _FIRST_VERSION:
        raise GeError(
            f"{path} is not for an Ascend card: its header is that of a model for a phone's NPU",
            advice="Compile the source model with atc.",
        )
    if model_type in (_FLOW_MODEL, _BUNDLE):
        kind = "bundle" if model_type == _BUNDLE else "flow model"
        raise GeError(f"{path} is a {kind}: give the models that it was made of")
    missing = _HEADER_BYTES + (long_length or short_length) - len(contents)
    if missing > 0:
        raise CorruptFile(f"it is cut short, by {missing} bytes")
    return max(model_count, 1), long_length != 0


def _partition_tables(path: PathLike, contents: Contents) -> Iterator[dict[int, slice]]:
    """Yield each model's partitions, by their type."""
    model_count, is_64_bit = _read_header(path, contents)
    row_layout = "<I4xQQ" if is_64_bit else "<III"
    row_size = struct.calcsize(row_layout)
    position = _HEADER_BYTES
    for _ in range(model_count):
        (count,) = _unpack(contents, "<I", position)
        position += 8 if is_64_bit else 4
        if not 0 < count <= 64:
            raise CorruptFile(f"its table has {count} partitions")
        rows = [_unpack(contents, row_layout, position + row * row_size) for row in range(count)]
        start = position + count * row_size
        position = start + max(offset + size for _, offset, size in rows)
        if position > len(contents):
            raise CorruptFile("a partition lies past its end")
        yield {kind: slice(start + offset, start + offset + size) for kind, offset, size in rows}


def _parse_partition(message: str, contents: Contents, partition: slice | None) -> Any:
    if partition and partition.stop - partition.start > MAX_OM_GRAPH_BYTES:
        raise CorruptFile(f"its graph is over the limit of {MAX_OM_GRAPH_BYTES // 2**20} MiB")
    try:
        return message_class(f"om.{message}").FromString(contents[partition] if partition else b"")
    except DecodeError:
        raise CorruptFile(f"its {message.lower()} partition cannot be read") from None


def _add_model(file: OmFile, model: Any, partitions: Mapping[int, slice]) -> None:
    """Add the ops and kernel launches of an om.Model to `file`."""
    if len(file.ops) + sum(len(graph.op) for graph in model.graph) > MAX_NODES:
        raise CorruptFile(f"it has more than {MAX_NODES} ops")
    tables = _StringTables(Attributes(model.attr))
    weights = partitions.get(_WEIGHTS, slice(0, 0))
    file.weight_bytes += weights.stop - weights.start
    file.model_count += 1
    file.binaries = partitions.get(_BINARIES, slice(0, 0))
    by_id = {}
    for graph in model.graph:
        for op in graph.op:
            operator = _operator(op, _text(graph.name), tables, weights)
            file.ops.append(operator)
            by_id[op.id] = operator
    for task in _parse_partition("Tasks", file.contents, partitions.get(_TASKS)).task:
        if task.type in (_FFTS, _FFTS_PLUS):
            op_id = (task.ffts if task.type == _FFTS else task.ffts_plus).op_index
            on_cpu = False
        elif (context := _launch_context(task)) is not None:
            op_id = context.op_index
            if op_id == 0 and any(context.origin_op_index):
                op_id = context.origin_op_index[0]
                file.is_from_omg = True
            on_cpu = task.type == _FRAMEWORK_KERNEL or context.kernel_type in _AI_CPU_TYPES
        else:
            continue
        if op_id not in by_id:
            raise CorruptFile(f"a task launches op {op_id}, which is not there")
        if by_id[op_id].type == "Data":
            raise CorruptFile("a task does not say which op it launches")
        file.tasks.append(OmTask(by_id[op_id], on_cpu))


def _launch_context(task: Any) -> Any:
    """The om.Context of a task that launches one kernel, or None."""
    return {
        _KERNEL: task.kernel.context,
        _SUPER_KERNEL: task.kernel.context,
        _FRAMEWORK_KERNEL: task.on_cpu,
        _KERNEL_WITH_HANDLE: task.with_handle.context,
    }.get(task.type)


def _operator(op: Any, graph: str, tables: _StringTables, weights: slice) -> Operator:
    """The Operator for an om.Op. `weights` is where the partition of weights lies in the file."""

    def descriptor(tensor: Any) -> Descriptor:
        if len(tensor.shape.dim) > 32:
            raise CorruptFile(f"a tensor has {len(tensor.shape.dim)} axes")
        attrs = Attributes(tensor.attr, tables)
        shape = tuple(tensor.shape.dim)
        return Descriptor(tensor.dtype, shape, _text(tensor.layout), attrs, tensor.size)

    operator = Operator(
        _text(op.name),
        _text(op.type),
        graph,
        [name for name in map(_text, op.input) if not name.endswith(":-1")],  # no control edges
        list(map(descriptor, op.input_desc)),
        list(map(descriptor, op.output_desc)),
        Attributes(op.attr, tables),
        list(map(_text, op.subgraph)),
    )
    value = operator.attrs.get("value") if operator.type in ("Const", "Constant") else None
    if isinstance(value, message_class("om.Constant")):
        start = weights.start + value.desc.data_offset
        size = value.desc.weight_size
        if not (value.data or weights.start <= start <= start + size <= weights.stop):
            raise CorruptFile("a constant lies outside the weights")
        operator.data = value.data or slice(start, start + size)
    return operator
