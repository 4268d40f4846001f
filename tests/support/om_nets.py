"""Whole .om files as atc writes them, with machine code, and with none of the reader's code."""

import struct
from dataclasses import dataclass, field

import numpy as np
from helpers import normal
from om_files import Om, entries
from om_files import field as tagged

CODES = {"float32": 1, "float16": 2, "uint8": 4, "int32": 7}
CORES = {"Ascend310B4": 0x950000}


# ---- Machine code


def constant(register, value):
    """The four instructions that load 64 bits."""
    quarters = ((n, value >> 16 * n & 0xFFFF) for n in range(4))
    return [7 << 24 | n << 22 | register << 17 | (n > 0) << 16 | part for n, part in quarters]


def set_map(width, rows, left=0, right=0, top=0, bottom=0):
    (value,) = struct.unpack("<Q", struct.pack("<HH4B", width, rows, left, right, top, bottom))
    return [*constant(4, value), 0x02144900]


def load_window(kernel, strides=(1, 1), dilations=(1, 1)):
    """Each pair is the height's and the width's."""
    value = strides[1] | strides[0] << 6 | kernel[1] << 12 | kernel[0] << 20
    return [*constant(2, value | dilations[1] << 28 | dilations[0] << 36), 0x63486408]


def times(scalar):
    return [*constant(11, int(np.float16(scalar).view(np.uint16))), 0x97463595]


def plus(scalar):
    return [*constant(14, int(np.float16(scalar).view(np.uint16))), 0x97463714]


def fill(scalar):
    return [*constant(5, int(np.float16(scalar).view(np.uint16))), 0x82465010]


def fixpipe(first=0, add=0, second=0, slopes=(0, 0)):
    """An activation is 0 for none, 1 for Relu, and 2 for one slope."""
    both = int(np.array(slopes, np.float32).view(np.uint64)[0])
    settings = 7 << 32 | first << 39 | second << 49 | add << 54
    return [*constant(1, both), 0x027A1900, *constant(2, settings), 0xC2020188]


MAXIMUM, ADD, MULTIPLY, SQUARE = [0x8742110C], [0x8542110C], [0x89484345], [0x89484245]


def elf(words, core):
    text, names = struct.pack(f"<{len(words)}I", *words), b"\0.text\0"
    header = struct.pack(
        "<16sHH20xQI6xHHH", b"\x7fELF\2\1", 1, 0x1029, 64 + len(text + names), core, 64, 2, 1
    )
    rows = [(1, 64, len(text)), (0, 64 + len(text), len(names))]
    return header + text + names + b"".join(struct.pack("<I20xQQ24x", *row) for row in rows)


# ---- Graphs


@dataclass
class Port:
    """A tensor. `shape` and `axes` are the source model's."""

    op: str
    shape: tuple
    layout: str = "NCHW"
    dtype: str = "float16"
    axes: str = "NCHW"
    attrs: dict = field(default_factory=dict)
    size: int = 0

    def as_(self, **changes):
        return Port(**vars(self) | changes)

    @property
    def stored(self):
        if self.layout == "FRACTAL_NZ":
            return (-(-self.shape[1] // 16), -(-self.shape[0] // 16), 16, 16)
        if self.layout not in ("NC1HWC0", "FRACTAL_Z"):
            return self.shape
        n, c, h, w = (self.shape[self.axes.index(axis)] for axis in "NCHW")
        if self.layout == "NC1HWC0":
            return (n, -(-c // 16), h, w, 16)
        return (-(-c // 16) * h * w, -(-n // 16), 16, 16)


def tiled(values, port):
    """A constant's bytes, element by element as the formats are defined."""
    stored = np.zeros(port.stored, values.dtype)
    for place, value in np.ndenumerate(values):
        if port.layout == "FRACTAL_Z":
            o, i, h, w = place
            _, _, height, width = values.shape
            place = ((i // 16 * height + h) * width + w, o // 16, o % 16, i % 16)
        elif port.layout == "FRACTAL_NZ":
            place = (place[1] // 16, place[0] // 16, place[0] % 16, place[1] % 16)
        stored[place] = value
    return stored.tobytes()


@dataclass
class Op:
    name: str
    type: str
    inputs: list
    output: Port | None
    attrs: dict
    graph: str
    code: list
    bodies: tuple = ()


class AtcNet:
    """A file in the making. Its `ops` can still be changed before `data` writes them."""

    def __init__(self, soc="Ascend310", **attrs):
        self.attrs = attrs | ({"soc_version": soc} if soc else {})
        self.ops, self.weights, self.graph = [], bytes(512), "root"
        self.core = CORES.get(soc, 0)

    def op(self, op_type, inputs, output, name=None, code=(), bodies=(), **attrs):
        name = name or f"trans_{op_type}_{len(self.ops)}"
        output = output and output.as_(op=name, attrs={})
        self.ops.append(Op(name, op_type, list(inputs), output, attrs, self.graph, code, bodies))
        return output

    def fused(self, members, inputs, output, code=(), name="fused", **attrs):
        attrs["_kernelname"] = f"te_fused_op_{members}_{len(self.ops):064x}"
        return self.op("Conv2D", inputs, output, name, code, **attrs)

    def constant(self, values, layout="ND", dtype="float16"):
        values = np.asarray(values, dtype)
        port = Port("", values.shape, layout, dtype)
        data = tiled(values, port)
        place = tagged(11, len(data)) + tagged(18, len(self.weights))
        self.weights += data + bytes(-len(data) % 512)
        return self.op("Const", [], port, f"constant_{len(self.ops)}", value=tagged(1, place))

    def input(self, name, shape, layout="NCHW", dtype="float32", **attrs):
        axes = "NHWC" if layout == "NHWC" else "NCHW"
        return self.op("Data", [], Port(name, shape, layout, dtype, axes), name, **attrs)

    def to_chip(self, x, layout="NC1HWC0"):
        x = self.op("Cast", [x], x.as_(dtype="float16"))
        return self.op("TransData", [x], x.as_(layout=layout)) if layout else x

    def from_chip(self, y):
        if y.layout.startswith(("NC1", "FRACTAL")):
            y = self.op("TransData", [y], y.as_(layout=y.axes if len(y.shape) == 4 else "ND"))
        return self.op("Cast", [y], y.as_(dtype="float32"))

    def finish(self, y):
        self.attrs["attr_model_out_nodes_name"] = ["last:0:y"]
        self.op("NetOutput", [self.from_chip(y)], None, "out")
        return self

    def data(self, is_new=False):
        om = Om(is_new, **self.attrs)
        om.weights = self.weights

        def described(port):
            if port is None:
                return b""
            stated = {"origin_format": port.axes, **port.attrs}
            tensor = om.tensor(port.stored, port.layout, CODES[port.dtype], port.shape, **stated)
            return tensor + tagged(10, port.size)

        for number, op in enumerate(self.ops):
            key = str(op.attrs.get("_kernelname", op.name)).encode()
            if op.code:
                binary = elf(op.code, self.core)
                om.binaries += struct.pack("<III", 0x5D776EFD, len(key), len(binary)) + key + binary
            parts = [tagged(1, op.name), tagged(2, op.type), tagged(21, number)]
            parts += [entries(10, dict(om.coded(op.attrs)))]
            parts += [tagged(5, f"{port.op}:0" if port else "") for port in op.inputs]
            parts += [tagged(33, described(port)) for port in op.inputs]
            parts += [tagged(34, described(op.output))] if op.output else []
            parts += [tagged(35, body) for body in op.bodies]
            om.graphs[op.graph] = om.graphs.get(op.graph, b"") + tagged(6, b"".join(parts))
        return om.data()

    def save(self, path, is_new=False):
        path.write_bytes(self.data(is_new))
        return path


WEIGHTS, BIAS = normal(20, 3, 3, 3), normal(20, seed=1)


def conv_inputs(net, x):
    return [x, net.constant(WEIGHTS, "FRACTAL_Z"), net.constant(BIAS)]


def same_size_code(dilation=1, size=8):
    return set_map(size, size, *[dilation] * 4) + load_window((3, 3), dilations=[dilation] * 2)


def conv_net(members="conv2d_relu", code=None, soc="Ascend310", plane=(8, 8), more=None, **attrs):
    """One fused convolution of x [1, 3, 8, 8]. `more` gives its further inputs."""
    net = AtcNet(soc, framework_type="Onnx")
    x = net.to_chip(net.input("x", (1, 3, 8, 8)))
    y = x.as_(shape=(1, 20, *plane))
    inputs = conv_inputs(net, x) + (more(net, y) if more else [])
    code = same_size_code() if code is None else code
    return net.finish(net.fused(members, inputs, y, code, **attrs))


def other_map(net, like):
    """A second input, z."""
    return net.to_chip(net.input("z", like.shape, index=1))


AIPP = {
    **{"aipp_mode": 1, "input_format": 3, "src_image_size_h": 10, "src_image_size_w": 12},
    **{"crop": True, "load_start_pos_h": 1, "load_start_pos_w": 2, "rbuv_swap_switch": True},
    **{"crop_size_h": 8, "crop_size_w": 8, "mean_chn_0": 104, "var_reci_chn_0": 0.5},
    **{"csc_switch": False, "matrix_r0c0": 298, "padding": False},
}


def aipp_net():
    net = AtcNet()
    x = net.input("x", (1, 10, 12, 3), "NHWC", "uint8", aipp=dict(AIPP))
    y = Port("", (1, 20, 8, 8), "NC1HWC0")
    return net.finish(net.fused("aipp_conv2d_relu", conv_inputs(net, x), y, same_size_code()))


def gears_net(batches=(1, 3), has_aipp=False):
    """A convolution with a gear for each batch, laid out as GE's multi-batch pass does it."""
    net = AtcNet(attr_model_out_nodes_name=["last:0:y"])
    sizes, *kind = ((10, 12, 3), "NHWC", "uint8") if has_aipp else ((3, 8, 8),)
    aipp = {"aipp": dict(AIPP)} if has_aipp else {}
    x = net.input(
        "x", (max(batches), *sizes), *kind, _mbatch_origin_input_dims=[-1, *sizes], **aipp
    )
    chosen = net.input("ascend_mbatch_shape_data", (1,), "ND", "int32", index=1)
    chosen = net.op("MapIndex", [chosen], chosen)
    weights = net.constant(WEIGHTS, "FRACTAL_Z")
    y = net.op(
        "Case",
        [chosen, x, weights],
        Port("", (max(batches), 20, 8, 8), dtype="float32"),
        "ascend_mbatch_shape_case",
        bodies=[f"gear {batch}" for batch in batches],
        _batch_num=len(batches),
        mbatch_dynamic_type=1,
        **{f"_pred_value_{number}": [batch] for number, batch in enumerate(batches)},
    )
    net.op("NetOutput", [y], None, "out")
    for batch in batches:
        net.graph = f"gear {batch}"
        x = net.input(f"x_{batch}", (batch, *sizes), *kind, _parent_node_index=1)
        if has_aipp:
            x = net.op("Aipp", [x], Port("", (batch, 3, 8, 8), "NC1HWC0"), "aipp")
        else:
            x = net.to_chip(x)
        inner = net.op("Data", [], weights, f"w_{batch}", _parent_node_index=2)
        inputs = [x, inner, net.constant(BIAS)]
        y = net.fused("conv2d_relu", inputs, x.as_(shape=(batch, 20, 8, 8)), same_size_code())
        net.op("NetOutput", [net.from_chip(y).as_(attrs={"_parent_node_index": 0})], None, "out")
    return net


def fixpipe_net(code, slopes=(None, None)):
    """A convolution on the 310B4, with z for its FixPipe to add."""

    def more(net, y):
        first, second = (s and net.constant([[[s]]], "NCHW", "float32") for s in slopes)
        return [None, other_map(net, y), None, first, None, None, second, None, None, None]

    return conv_net("conv2d_fix_pipe", same_size_code() + code, "Ascend310B4", more=more)


def tensorflow_net():
    """x [1, 6, 4, 3] in NHWC: a slice, a pool, a Resize, a maximum and a product."""
    net = AtcNet(soc=None)
    x = net.to_chip(net.input("x", (1, 6, 4, 3), "NHWC"), None)
    bounds = {"begin": [0, 2, 0], "end": [0, 0, 0], "strides": [1, 1, 1]}
    masks = {"begin_mask": 1, "end_mask": 3, "ellipsis_mask": 4}
    x = net.op("StridedSliceD", [x], x.as_(shape=(1, 4, 4, 3)), "slice", **bounds, **masks)
    x = net.op("TransData", [x], x.as_(layout="NC1HWC0"))
    window = {"ksize": [1, 2, 1, 1], "strides": [1, 2, 1, 1], "padding": "VALID"}
    x = net.op("MaxPool", [x], x.as_(shape=(1, 2, 4, 3)), "pool", **window)
    wide = x.as_(shape=(1, 4, 4, 3), dtype="float32")
    x = net.op("ResizeBilinearV2D", [x], wide, "resize", half_pixel_centers=True)
    x = net.op("Cast", [x], x.as_(dtype="float16"))
    x = net.op("ReduceMaxD", [x], x.as_(shape=(1, 4, 1, 3)), "max", axes=[2], keep_dims=True)
    x = net.op("TransData", [x], x.as_(layout="NHWC")).as_(shape=(1, 12), layout="ND")
    x = net.op("TransData", [x], x.as_(layout="FRACTAL_NZ"))
    inputs = [x, net.constant(normal(20, 12), "FRACTAL_NZ"), net.constant(BIAS)]
    return net.finish(net.fused("mat_mul_relu6", inputs, x.as_(shape=(1, 20))))
