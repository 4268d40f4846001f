"""Reading and writing ONNX files."""

import copy
import logging
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from ge_emu.errors import GeError, listing
from ge_emu.files import PathLike, reading
from ge_emu.frontend import weights
from ge_emu.frontend.screening import screen
from ge_emu.outputs import writing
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
    screen(proto)
    return proto


def read_model(source: Source) -> ir.Model:
    """The model, with its weights as arrays in memory."""
    if isinstance(source, Built):
        return source._as_model()
    proto = read_proto(source)
    data = weights.ExternalData(None if isinstance(source, onnx.ModelProto) else Path(source))
    try:
        proto = weights.without_sparse_tensors(_without_map_types(proto), data)
        model = ir.serde.deserialize_model(proto)
        data.load_all(model)
    except (ir.serde.SerdeError, ValueError, TypeError) as error:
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
    try:
        loaded = graphs.constant_value(tensor.numpy(), value.name or "")
    except (ValueError, TypeError, AssertionError) as error:
        raise GeError(f"cannot read the weight {value.name!r}: {error}") from error
    value.const_value, value.type, value.shape = loaded.const_value, loaded.type, loaded.shape


def weight_bytes(model: ir.Model) -> int:
    values = (value for scope in model.graphs() for value in scope.initializers.values())
    return sum(value.const_value.nbytes for value in values if value.const_value)


def write_model(model: ir.Model, path: PathLike) -> None:
    """Atomically. Weights too large for one file go in a sidecar, and `model` is then changed."""
    is_large = weight_bytes(model) > MAX_INLINE_BYTES
    with weights.replacing_sidecar(Path(path), is_large) as sidecar, writing(path) as file:
        if sidecar:
            weights.move_weights(model, sidecar)
        file.write(ir.serde.serialize_model(model).SerializeToString())
