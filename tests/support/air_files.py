"""AIR files, written byte by byte, with none of the reader's code.

The field numbers are those of GE's ge_ir.proto.
"""

from dataclasses import dataclass

import numpy as np
from helpers import normal
from om_files import field

DTYPES = {"float32": 1, "float16": 2, "int32": 7, "int64": 8, "bool": 11}  # in a descriptor


@dataclass
class Type:
    """An attribute that is a dtype, by its number in GE's C++ API."""

    code: int


def descriptor(shape=(), dtype="float32", layout="ND"):
    sizes = b"".join(field(1, size) for size in shape)
    return field(2, DTYPES[str(dtype)]) + field(3, sizes) + field(4, layout)


def attribute(value):
    if isinstance(value, np.ndarray):
        return field(12, field(1, descriptor(value.shape, value.dtype)) + field(2, value.tobytes()))
    if isinstance(value, Type):
        return field(15, value.code)
    numbers = {str: 2, int: 3, float: 4, bool: 5}
    if isinstance(value, list):
        items = b"".join(field(numbers[type(item)], item) for item in value)
        return field(1, items + field(20, 2))
    return field(numbers[type(value)], value)


class Air:
    """A graph. Each op is [name, type, inputs, attributes, its inputs' formats, its descriptor]."""

    def __init__(self):
        self.ops = []

    def op(self, op_type, *inputs, formats=(), name=None, result=None, **attrs):
        """Add an op, and return its first output. An array among the inputs becomes a Const."""
        reads = [self.op("Const", value=x) if isinstance(x, np.ndarray) else x for x in inputs]
        name = name or f"{op_type}_{len(self.ops)}"
        self.ops.append([name, op_type, reads, attrs, formats, result or descriptor()])
        return f"{name}:0"

    def data(self, name, shape, dtype="float32", index=0, layout="ND", op_type="Data"):
        return self.op(op_type, name=name, result=descriptor(shape, dtype, layout), index=index)

    def to_bytes(self):
        graph = field(1, "net")
        for name, op_type, reads, attrs, formats, result in self.ops:
            op = field(1, name) + field(2, op_type) + b"".join(field(5, read) for read in reads)
            for key, value in attrs.items():
                op += field(10, field(1, key) + field(2, attribute(value)))
            op += b"".join(field(33, descriptor(layout=layout)) for layout in formats)
            graph += field(6, op + field(34, result))
        return field(7, graph)

    def save(self, path, *outputs):
        if outputs:
            self.op("NetOutput", *outputs)
        path.write_bytes(self.to_bytes())
        return path


FILTER = normal(8, 3, 3, 3) / 5
MATRIX = normal(8, 8, seed=1) / 3
BIAS = normal(8, seed=2)


def classifier(batch=2):
    """A small network in the ops that torchair writes. `CLASSIFIER` is the same in ONNX."""
    air = Air()
    x = air.data("x", [batch, 3, 8, 8])
    window = {"strides": [1] * 4, "pads": [1] * 4, "offset_x": 0}
    y = air.op("Conv2D", x, FILTER, "", "", formats=["NCHW", "NCHW"], **window)
    y = air.op("Swish", y, scale=1.0)
    pool = {"ksize": [1, 3, 2, 1], "strides": [1, 2, 2, 1], "pads": [1, 1, 0, 1]}
    y = air.op("MaxPoolWithArgmaxV1", y, name="pool", dtype=3, **pool)
    air.op("Cast", "pool:1", dst_type=9)  # which nothing reads
    y = air.op("ReduceMean", y, np.int32([2, 3]), keep_dims=False, _note="skipped")
    y = air.op("Add", air.op("MatMul", y, MATRIX, "", transpose_x2=False), BIAS)
    air.op("LayerNormV4", y, np.int64([8]), BIAS, "", name="norm", epsilon=1e-5)
    air.op("SplitV", "norm:0", np.int64([3, -1]), np.array(1), name="split", num_split=2)
    y = air.op("ConcatV2", "split:1", "split:0", np.array(-1), N=2)
    air.op("NetOutput", y, air.op("ArgMaxV2", y, np.array(1), dtype=Type(9)))
    return air


CLASSIFIER = """(float[N,3,8,8] x) => (float[N,8] output0, int64[N] output1) {
    c = Conv<kernel_shape=[3,3], pads=[1,1,1,1]>(x, filter) s = Sigmoid(c) a = Mul(c, s)
    p = MaxPool<kernel_shape=[3,2], strides=[2,2], pads=[1,0,1,0]>(a)
    m = ReduceMean<axes=[2,3], keepdims=0>(p) g = Gemm(m, matrix, bias)
    n = LayerNormalization(g, bias) first, rest = Split<axis=1>(n, sizes)
    output0 = Concat<axis=1>(rest, first) output1 = ArgMax<axis=1, keepdims=0>(output0) }"""
CLASSIFIER_WEIGHTS = {"filter": FILTER, "matrix": MATRIX, "bias": BIAS, "sizes": [3, 5]}
