"""Reading and writing ONNX files."""

import copy
import logging
import secrets
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from ge_emu.errors import GeError, listing
from ge_emu.files import PathLike, reading, writing
from ge_emu.frontend.screening import screen
from ge_emu.schema import graphs, standard


class Built:
    """A model that is made in memory: the builder's Program."""

    def _as_model(self) -> ir.Model:
        """A copy that the compiler may change."""
        raise NotImplementedError


Source = PathLike | onnx.ModelProto | Built

# Protobuf cannot write a message of 2 GiB. The rest is room for the graph.
MAX_INLINE_BYTES = 2**31 - 2**26

# Its warnings are about faults that `read_model` reports as errors.
logging.getLogger("onnx_ir").setLevel(logging.ERROR)


def read_proto(source: PathLike | onnx.ModelProto) -> onnx.ModelProto:
    if isinstance(source, onnx.ModelProto):
        proto, name = source, "the model"
    elif isinstance(source, str) or hasattr(source, "__fspath__"):
        with reading(source) as path:
            data, name = path.read_bytes(), str(source)
        if data.startswith(b"IMOD"):
            raise GeError(
                f"{name} is a Huawei .om file, which only an Ascend card can run: "
                "compile its ONNX source with ge-emu"
            )
        try:
            proto = onnx.ModelProto.FromString(data)
        except DecodeError as error:
            raise GeError(f"{name} is cut off, or is not an ONNX model (E10041)") from error
    else:
        raise GeError(
            f"a model is a path, an onnx.ModelProto or a Program, not {type(source).__name__}"
        )
    if not proto.graph.output or not proto.opset_import:
        raise GeError(f"{name} is cut off, or is not an ONNX model: it has no outputs or no opset")
    if any(standard.holds_a_map(i.type) for i in proto.graph.input):
        raise GeError(f"{name} has map inputs, which are not supported")
    screen(proto, Path() if isinstance(source, onnx.ModelProto) else Path(source).parent)
    return proto


def read_model(source: Source) -> ir.Model:
    """The model, with its weights as arrays. External ones are mapped, not loaded."""
    if isinstance(source, Built):
        return source._as_model()
    proto = read_proto(source)
    try:
        model = ir.serde.deserialize_model(_without_map_types(proto))
        if not isinstance(source, onnx.ModelProto):
            ir.external_data.set_base_dir(model.graph, Path(source).parent)
    except (ir.serde.SerdeError, ValueError) as error:
        raise GeError(f"the model is not valid ONNX: {error.__cause__ or error}") from error
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    for scope in model.graphs():
        for value in scope.initializers.values():
            assert value.const_value is not None
            set_constant(value, value.const_value)
        reads = [
            *scope.outputs,
            *(value for node in scope for value in graphs.present_inputs(node)),
        ]
        undefined = [
            v.name or ""
            for v in reads
            if not (v.producer() or v.is_graph_input() or v.is_initializer())
        ]
        if undefined:
            raise GeError(f"the model is not valid ONNX: nothing makes {listing(undefined)}")
    return model


def _without_map_types(proto: onnx.ModelProto) -> onnx.ModelProto:
    """onnx-ir has no map type. A ZipMap's output runs just as well with no type stated."""
    if not any(
        map(
            standard.holds_a_map,
            (info.type for info in (*proto.graph.output, *proto.graph.value_info)),
        )
    ):
        return proto
    proto = copy.deepcopy(proto)
    for info in (*proto.graph.output, *proto.graph.value_info):
        if standard.holds_a_map(info.type):
            info.ClearField("type")
    return proto


def sort(graph: ir.Graph) -> None:
    try:
        graph.sort()
    except ValueError as error:
        raise GeError(f"the model is not valid ONNX: {error}") from error


def set_constant(value: ir.Value, tensor: ir.TensorProtocol) -> None:
    if isinstance(tensor, ir.ExternalTensor):
        with reading(tensor.path) as path:
            path.stat()
    try:
        loaded = graphs.constant_value(tensor.numpy(), value.name or "")
    except (OSError, ValueError, TypeError, AssertionError) as error:
        place = f" from {tensor.path}" if isinstance(tensor, ir.ExternalTensor) else ""
        raise GeError(f"cannot read the weight {value.name!r}{place}: {error}") from error
    value.const_value, value.type, value.shape = loaded.const_value, loaded.type, loaded.shape


def weight_bytes(model: ir.Model) -> int:
    values = (value for scope in model.graphs() for value in scope.initializers.values())
    return sum(value.const_value.nbytes for value in values if value.const_value)


def write_model(model: ir.Model, path: PathLike) -> None:
    """Atomically. Weights too large for one file go in a sidecar, and `model` is then changed."""
    target, sidecar = Path(path), None
    stale = list(target.parent.glob("*.weights"))
    if weight_bytes(model) > MAX_INLINE_BYTES:
        # A new name each time: the old model stays whole until the new one takes its place.
        sidecar = target.with_name(f"{target.name}.{secrets.token_hex(4)}.weights")
        _move_weights(model, sidecar)
    try:
        with writing(target) as file:
            file.write(ir.serde.serialize_model(model).SerializeToString())
    except BaseException:
        if sidecar:
            sidecar.unlink()
        raise
    for old in stale:
        if old.name.rsplit(".", 2)[0] == target.name and len(old.suffixes[-2]) == 9:
            old.unlink(missing_ok=True)


def _move_weights(model: ir.Model, sidecar: Path) -> None:
    with writing(sidecar) as file:
        for value in (value for scope in model.graphs() for value in scope.initializers.values()):
            tensor = value.const_value
            if tensor is not None and tensor.nbytes > 1024 and tensor.dtype != ir.DataType.STRING:
                offset = file.seek(-file.tell() % 64, 1)
                file.write(tensor.tobytes())
                value.const_value = ir.ExternalTensor(
                    sidecar.name,
                    offset,
                    tensor.nbytes,
                    tensor.dtype,
                    shape=ir.Shape(tensor.shape.numpy()),
                    name=value.name or "",
                    base_dir=sidecar.parent,
                )
