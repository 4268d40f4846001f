"""Huawei's own ops on an image's patches: a convolution with moving taps, and PyTorch's Fold."""

import math

import numpy as np
import onnx_ir as ir

from ge_emu.dialect import (
    CARRIED,
    FLOAT32,
    INDEX_TYPES,
    UNCOUNTED,
    Array,
    Attr,
    Case,
    CaseSampler,
    Emitter,
    GeError,
    Imported,
    Input,
    Lowered,
    Operand,
    Output,
    Role,
    Shape,
    SizedNode,
    SourceNode,
    Tensor,
    Unknown,
    Work,
    cost,
    dims,
    imports_huawei,
)
from ge_emu.graph.layouts import TILE_ROWS
from ge_emu.op_defs.huawei_ops import HuaweiOp, import_huawei
from ge_emu.op_defs.resize import Resize
from ge_emu.op_defs.window import Window, Windowed


class DeformableConv2D(HuaweiOp, Windowed):
    """A Conv2D whose taps are moved, and weighted by a mask.

    The channels of `offsets` are all x offsets, all y offsets and the mask, each by group and tap.
    """

    x = Input(CARRIED, rank=4)
    filter = Input(like=x, rank=4, weight=True)
    offsets = Input(like=x, rank=4)
    bias = Input(like=x, rank=1, optional=True, weight=True)
    y = Output(like=x)
    strides = Attr(kind=list[int])
    pads = Attr(kind=list[int])
    dilations = Attr([1, 1, 1, 1])
    groups = Attr(1)
    deformable_groups = Attr(1)
    data_format = Attr("NHWC", choices=("NCHW", "NHWC"))
    unmodelled = {"modulated": True}
    kernel_name = "Conv2D"
    ulps = 128
    cube_ports = ("x", "filter")
    role = Role.ARITHMETIC

    def window(self, filter: Tensor | Array) -> Window:
        if not dims.is_static(*filter.shape):
            raise Unknown
        kernel = self.filter_shape(filter)[2:]
        return Window(kernel, self.spatial("strides"), self.spatial("dilations"), self.pad_pairs())

    def infer(self, x: Tensor, filter: Tensor, offsets: Tensor, bias: Tensor | None) -> Shape:
        window = self.window(filter)
        filters, depth, *kernel = self.filter_shape(filter)
        batch, given, *plane = self.to_first(x.shape)
        sizes = window.output_sizes(tuple(plane))
        channels = depth * self.groups
        if (
            min(self.groups, self.deformable_groups) < 1
            or filters % self.groups
            or channels % self.deformable_groups
        ):
            raise GeError(f"its groups do not divide the filter {dims.show(filter.shape)}")
        dims.check_same((given,), (channels,), "the input's channels")
        moves = 3 * self.deformable_groups * math.prod(kernel)
        dims.check_same(offsets.shape, self.from_first([batch, moves, *sizes]), "offsets")
        dims.check_same(bias.shape if bias else (filters,), (filters,), "the bias")
        return self.from_first([batch, filters, *sizes])

    def reference(self, x: Array, filter: Array, offsets: Array, bias: Array | None) -> Array:
        window = self.window(filter)
        x, offsets = (tensor.transpose(self.to_first(self.axes)) for tensor in (x, offsets))
        filter = filter.transpose(self.filter_order)
        batch, _, height, width = x.shape
        plane = offsets.shape[2:]
        parts = self.deformable_groups
        across, down, mask = np.moveaxis(
            offsets.reshape(batch, 3, parts, *window.kernel, *plane), 1, 0
        )
        i, j, row, column = np.indices((*window.kernel, *plane))
        rows = down + row * window.strides[0] - window.pads[0][0] + i * window.dilations[0]
        columns = across + column * window.strides[1] - window.pads[1][0] + j * window.dilations[1]
        image = x.reshape(batch, parts, -1, height * width)
        taps: Array | float = 0.0
        for top, left in np.ndindex(2, 2):
            r = np.floor(rows) + top
            c = np.floor(columns) + left
            is_inside = (r >= 0) & (r < height) & (c >= 0) & (c < width)
            weight = mask * (1 - np.abs(rows - r)) * (1 - np.abs(columns - c)) * is_inside
            pixels = np.where(is_inside, r * width + c, 0).astype(int).reshape(batch, parts, 1, -1)
            taps = taps + np.take_along_axis(image, pixels, -1) * weight.reshape(
                batch, parts, 1, -1
            )
        matrices = filter.reshape(self.groups, len(filter) // self.groups, -1)
        y = matrices @ np.reshape(taps, (batch, self.groups, matrices.shape[2], -1))
        y = y.reshape(batch, len(filter), *plane) + (0 if bias is None else bias[:, None, None])
        return y.transpose(self.from_first(self.axes))

    def lower(
        self, g: Emitter, x: Operand, filter: Tensor, offsets: Operand, bias: Tensor | None
    ) -> Lowered:
        """GridSample reads the taps, and a 1 x 1 Conv sums them."""
        window = self.window(filter)
        x, offsets = (self.transposed(g, t, self.to_first(self.axes)) for t in (x, offsets))
        filters, depth, *kernel = self.filter_shape(filter)
        taps = math.prod(kernel)
        parts = self.deformable_groups
        plane = g.sizes(offsets, 2)
        across, down, mask = (
            g.Reshape(third, g.join([-1, taps], plane))
            for third in g.nodes("Split", [offsets, [parts * taps] * 3], {"axis": 1}, 3)
        )

        def unit(moves: ir.Value, axis: int) -> ir.Value:
            """The taps' positions along an axis, from -1 at one edge to 1 at the other."""
            outputs = g.Range(0, g.Gather(plane, axis), 1)
            starts = g.Reshape(g.Mul(outputs, window.strides[axis]), [-1, 1] if axis == 0 else [-1])
            steps = np.indices(kernel)[axis].reshape(-1, 1, 1) * window.dilations[axis]
            positions = g.Add(g.cast(g.Add(starts, steps - window.pads[axis][0]), FLOAT32), moves)
            size = g.cast(g.Gather(g.Shape(x), 2 + axis), FLOAT32)
            return g.Unsqueeze(g.Sub(g.Div(g.Add(g.Mul(positions, 2.0), 1.0), size), 1.0), [-1])

        grid = g.Reshape(g.Concat(unit(across, 1), unit(down, 0), axis=-1), [0, taps, -1, 2])
        image = g.Reshape(x, g.join([-1, depth * self.groups // parts], g.sizes(x, 2)))
        read = g.Mul(g.GridSample(image, grid), g.Reshape(mask, [0, 1, taps, -1]))
        columns = g.Reshape(read, g.join([-1, depth * self.groups * taps], plane))
        weights = self.transposed(g, filter, self.filter_order)
        matrices = g.Reshape(weights, [filters, depth * taps, 1, 1])
        y = g.Conv(columns, matrices, bias, group=self.groups, kernel_shape=[1, 1])
        return self.transposed(g, y, self.from_first(self.axes))

    def work(self, node: SizedNode, x: Tensor, filter: Tensor, *rest: Tensor | None) -> Work:
        """The vector unit samples every tap, as a linear Resize would, and the cube sums them."""
        batch, _, *plane = self.to_first(node.outputs[0].shape)
        shape = self.filter_shape(filter)
        pixel_tiles = batch * dims.ceil_div(math.prod(plane), TILE_ROWS)
        tiles = pixel_tiles * math.prod(cost.filter_grid(shape, self.groups, x.dtype))
        sums = node.cube_work(tiles, x.dtype)
        samples = batch * self.to_first(x.shape)[1] * math.prod(shape[2:]) * math.prod(plane)
        sampling = samples * x.dtype.itemsize * Resize.instructions
        return Work(sums.cube_cycles, sums.vector_bytes + sampling)

    def error_scale(self, x: Array, filter: Array, offsets: Array, bias: Array | None) -> float:
        weights = np.abs(filter).transpose(self.filter_order).sum((1, 2, 3)).max()
        largest_bias = 0 if bias is None else np.abs(bias).max()
        return weights * np.abs(x).max() * np.abs(offsets).max() + largest_bias

    @classmethod
    def draw_case(cls, draw: CaseSampler) -> Case:
        batch, groups, parts = draw.integers(3, 1, 2)
        kernel = draw.integers(2, 1, 3)
        sizes = draw.integers(2, 5, 8)
        attrs = {
            "strides": [1, 1, *draw.integers(2, 1, 2)],
            "pads": draw.integers(4, 0, 1),
            "dilations": [1, 1, *draw.integers(2, 1, 2)],
            "groups": groups,
            "deformable_groups": parts,
        }
        filter = draw.tensor(
            [groups * draw.integer(1, 3), 2 * draw.integer(1, 3), *kernel], special=False
        )
        plane = cls(attrs | {"data_format": "NCHW"}).window(filter).output_sizes(tuple(sizes))
        case = attrs | {
            "x": draw.tensor([batch, groups * filter.shape[1], *sizes], special=False),
            "filter": filter,
            "offsets": draw.uniform([batch, 3 * parts * math.prod(kernel), *plane], -2, 2),
            "bias": draw.maybe(draw.tensor([len(filter)], special=False)),
        }
        return cls.in_drawn_format(draw, case)


class Col2im(HuaweiOp):
    """Adds patches, as [samples, channels, taps, positions], into an image of `output_size`."""

    x = Input(CARRIED, rank=4)
    output_size = Input(INDEX_TYPES, rank=1, weight=True)
    y = Output(like=x)
    kernel_size = Attr(kind=list[int])
    dilation = Attr(kind=list[int])
    padding = Attr(kind=list[int])
    stride = Attr(kind=list[int])
    ulps = 16
    role = Role.ARITHMETIC
    instructions = UNCOUNTED

    @property
    def window(self) -> Window:
        if any(len(self.attrs[attr.name]) != 2 for attr in self.signature.attributes):
            raise GeError("kernel_size, dilation, padding and stride need 2 entries each")
        pads = [(amount, amount) for amount in self.padding]
        return Window(self.kernel_size, self.stride, self.dilation, pads)

    def infer(self, x: Tensor, output_size: Tensor) -> Shape:
        dims.check_same(output_size.shape, (2,), "the shape of output_size")
        height, width = output_size.sizes
        positions = math.prod(self.window.output_sizes((height, width)))
        dims.check_same(x.shape[2:], (math.prod(self.kernel_size), positions), "the patches")
        return *x.shape[:2], height, width

    def reference(self, x: Array, output_size: Array) -> Array:
        height, width = output_size.tolist()
        top, left = self.padding
        counts = self.window.output_sizes((height, width))
        y = np.zeros((*x.shape[:2], height + 2 * top, width + 2 * left))
        for tap, position in enumerate(np.ndindex(*self.kernel_size)):
            y[self.window.seen_at(position, counts)] += x[:, :, tap].reshape(*x.shape[:2], *counts)
        return y[:, :, top : top + height, left : left + width]

    def lower(self, g: Emitter, x: Tensor, output_size: Tensor) -> Lowered:
        columns = g.Reshape(x, g.join([0, -1], g.sizes(x, 3)))
        attrs = {"dilations": self.dilation, "pads": self.padding * 2, "strides": self.stride}
        return g.Col2Im(columns, g.flat(output_size), self.kernel_size, **attrs)

    def error_scale(self, x: Array, output_size: Array) -> Array:
        return self.reference(np.abs(x), output_size)

    @classmethod
    def draw_case(cls, draw: CaseSampler) -> Case:
        ranges = {"kernel_size": (1, 3), "dilation": (1, 2), "padding": (0, 1), "stride": (1, 3)}
        attrs = {name: draw.integers(2, *ends) for name, ends in ranges.items()}
        window = cls(attrs).window
        sizes = draw.integers(2, 5, 9)
        patches = math.prod(window.kernel), math.prod(window.output_sizes(tuple(sizes)))
        x = draw.tensor([draw.integer(1, 2), draw.size(), *patches], special=False)
        return attrs | {"x": x, "output_size": np.array(sizes, np.int32)}


@imports_huawei("DeformableConv2D", covers=lambda node: node.attributes.get_int("modulated", 1))
def _import_deformable_conv(n: SourceNode) -> Imported:
    def pair(name: str, default: list[int] | None = None) -> list[int]:
        given = list(n.attrs.get(name, default) or ())
        if len(given) not in (1, 2):
            raise GeError(f"{name} needs 1 or 2 entries", code="E11010")
        return (given * 2)[:2]

    strides = [1, 1, *pair("strides")]
    dilations = [1, 1, *pair("dilations", [1])]
    pads = [amount for amount in pair("pads") for _ in range(2)]
    window = {"strides": strides, "dilations": dilations, "pads": pads}
    return import_huawei(DeformableConv2D, n, data_format="NCHW", **window)


@imports_huawei("Col2im")
def _import_col2im(n: SourceNode) -> Imported:
    return import_huawei(Col2im, n)
