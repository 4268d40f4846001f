"""Files in the layout of Huawei's .om, written byte by byte, with none of the reader's code."""

import struct

import numpy as np
from helpers import normal, parse


def varint(number):
    number &= 2**64 - 1
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, value):
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    if isinstance(value, float):
        return varint(number << 3 | 5) + struct.pack("<f", value)
    data = value.encode() if isinstance(value, str) else value
    return varint(number << 3 | 2) + varint(len(data)) + data


def attribute(value):
    if isinstance(value, list):
        number = {str: 2, int: 3, float: 4, bool: 5}[type(value[0])]
        return field(1, b"".join(field(number, item) for item in value))
    if isinstance(value, dict):
        return field(10, entries(2, value))
    return field({str: 2, int: 3, float: 4, bool: 5, bytes: 12}[type(value)], value)


def entries(number, attrs):
    pairs = (field(1, key) + field(2, attribute(value)) for key, value in attrs.items())
    return b"".join(field(number, pair) for pair in pairs)


class Om:
    """`is_new` gives the layout of CANN 7 on, with its wide table and its coded attributes."""

    def __init__(self, is_new, **attrs):
        self.is_new, self.attrs, self.names, self.texts = is_new, attrs, {}, []
        self.graphs, self.tasks, self.weights, self.results = {}, b"", bytes(512), {}
        self.binaries = b""

    def coded(self, attrs):
        for key, value in attrs.items():
            is_text = isinstance(value, list) and isinstance(value[0], str)
            if self.is_new:
                index = 130 + list(self.names | {key: is_text}).index(
                    key
                )  # so that it takes two bytes
                self.names[key], key = is_text, bytes([0, index % 127 + 1, index // 127 + 1])
                if is_text:
                    self.texts += value
                    value = [self.texts.index(text) for text in value]
            yield key, value

    def tensor(self, shape, layout="NCHW", dtype=2, origin=None, **attrs):
        if origin or shape:
            attrs["origin_shape"] = list(origin or shape)
        attrs = dict(self.coded(attrs))
        sizes = field(1, b"".join(map(varint, shape)))
        return field(2, dtype) + field(3, sizes) + field(4, layout) + entries(5, attrs)

    def op(self, name, op_type, reads=(), result=None, task=0, graph="root", bodies=(), **attrs):
        """`task` is its type, or None."""
        self.results[name], number = result, len(self.results)
        op = field(1, name) + field(2, op_type) + entries(10, dict(self.coded(attrs)))
        op += b"".join(field(5, f"{read}:0") + field(33, self.results[read]) for read in reads)
        op += field(21, number) + (field(34, result) if result else b"")
        op += b"".join(field(35, body) for body in bodies)
        self.graphs[graph] = self.graphs.get(graph, b"") + field(6, op)
        if task is not None:
            self.task(task, number)
        return name

    def task(self, kind, number):
        """The field numbers are those of GE's task.proto."""
        launch = field(1, field(1, 2) + field(4, number))
        bodies = {
            **dict.fromkeys([0, 39, 44], field(20, launch)),
            **dict.fromkeys([26, 40], field(40, launch)),
            5: field(21, field(4, number)),
            28: field(41, field(1, number)),
            29: field(42, field(1, number)),
        }
        self.tasks += field(10, field(2, kind) + bodies[kind]) + field(10, field(2, 31))

    def constant(self, name, stored, layout, origin):
        described = self.tensor(stored.shape, layout, origin=origin)
        place = field(11, stored.nbytes) + field(18, len(self.weights))
        self.weights += stored.tobytes() + bytes(-stored.nbytes % 512)
        return self.op(name, "Const", (), described, None, value=field(1, described + place))

    def data(self):
        attrs = dict(self.attrs)
        if self.is_new:
            attrs["attr_name_enum"] = ["unused"] * 130 + list(self.names)
            attrs["attrs_use_string_value"] = [False] * 130 + list(self.names.values())
            attrs |= {"attr_value_enum": self.texts or [""], "om_compress_version": "1.0"}
        graphs = (field(7, field(1, name) + ops) for name, ops in self.graphs.items())
        parts = {
            1: self.weights,
            0: b"".join(graphs) + entries(11, attrs),
            3: self.binaries or b"ELF",
            2: self.tasks,
        }
        body, offset = struct.pack("<I4x" if self.is_new else "<I", len(parts)), 0
        for kind, part in parts.items():
            body += struct.pack("<I4xQQ" if self.is_new else "<III", kind, offset, len(part))
            offset += len(part)
        body += b"".join(parts.values())
        header = bytearray(struct.pack("<4sII244x", b"IMOD", 256, 0x20000000))
        struct.pack_into(*(("<Q", header, 184) if self.is_new else ("<I", header, 76)), len(body))
        header[156] = 1
        return bytes(header) + body


FILTER, BIAS = normal(20, 3, 2, 2), normal(20)
LINE = (
    "/opt/ascend-toolkit/8.0.0/bin/atc.bin --model /my models/net.onnx --framework=5 "
    "--output=net --input_shape=x:1,3,5,5 --soc_version=Ascend310P3"
)


def source(weights=FILTER, bias=BIAS):
    return parse(
        "(float[n,3,5,5] x) => (float[n,20,4,4] y) { c = Conv(x, w, b) y = Relu(c) }",
        w=weights,
        b=bias,
    )


def conv_om(is_new=True, line=LINE, **on_input):
    """What atc makes of `source`."""
    om = Om(
        is_new,
        atc_cmdline=line,
        soc_version="Ascend310P3",
        atc_version="7.6",
        memory_size=5120,
        zero_copy_memory_size=2048,
        attr_model_out_nodes_name=["y:0:y"],
    )
    tiles = np.zeros((4, 2, 16, 16), np.float16)
    for (o, i, h, w), value in np.ndenumerate(FILTER):
        tiles[2 * h + w, o // 16, o % 16, i] = value
    before, after = (1, 3, 5, 5), (1, 20, 4, 4)
    x = om.op("x", "Data", (), om.tensor(before, dtype=1), None, index=0, **on_input)
    x = om.op("trans_Cast_0", "Cast", [x], om.tensor(before))
    x = om.op("trans_TransData_1", "TransData", [x], om.tensor((1, 1, 5, 5, 16), "NC1HWC0"))
    w = om.constant("w", tiles, "FRACTAL_Z", FILTER.shape)
    b = om.constant("b", BIAS.astype(np.float16), "ND", BIAS.shape)
    fused = {
        "_kernelname" if is_new else "cy_kernelname": f"te_fused_op_conv2d_relu_{'0f' * 32}",
        "_datadump_original_op_names": ["c", "y"],
    }
    x = om.op("cy", "Conv2D", [x, w, b], om.tensor((1, 2, 4, 4, 16), "NC1HWC0"), **fused)
    x = om.op("trans_TransData_2", "TransData", [x], om.tensor(after))
    x = om.op("trans_Cast_3", "Cast", [x], om.tensor(after, dtype=1))
    om.op("out", "NetOutput", [x], task=None)
    return om
