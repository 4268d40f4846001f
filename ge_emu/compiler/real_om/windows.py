"""The strides, pads and dilations of a convolution, from the constants in its machine code.

The instruction that loads a convolution's input is given two numbers. Their fields, from bit 0:

- The window: the strides in W and H (6 bits each), then 8 bits each for the filter's width and
  height and for the dilations in W and H.
- The feature map: its width and the rows of this tile (16 bits each), then 8 bits each for the pads
  at the left, the right, the top and the bottom.

Every reading must give the output's size that the graph states.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ge_emu.ascend_files.kernel_code import KernelCode, bits
from ge_emu.compiler.real_om.ports import Unreadable, require
from ge_emu.compiler.real_om.writing import KernelWriter

_GEOMETRY = "its strides, pads and dilations"
_STRIDE_LIMIT = 64  # its field has 6 bits
_ANY_BOTTOM = 255  # the FixPipe cores pad as many rows as a tile needs


class Contradiction(Unreadable):
    """The code can be read, but what it says does not fit the graph."""


@dataclass(frozen=True)
class AxisWindow:
    """How a filter moves along the height or the width."""

    stride: int = 1
    dilation: int = 1
    before: int = 0  # the pads
    after: int = 0


@dataclass(frozen=True)
class AxisSizes:
    """The sizes along the height or the width of a convolution's tensors."""

    input: int
    filter: int
    output: int


@dataclass(frozen=True)
class _Loaded:
    """What the code says of one axis. Its pads are the largest that any tile has."""

    stride: int
    dilation: int
    before: int
    after: int | None


def window_attributes(height: AxisWindow, width: AxisWindow) -> dict[str, Any]:
    """The attributes of a convolution in NCHW."""
    return {
        "strides": [1, 1, height.stride, width.stride],
        "dilations": [1, 1, height.dilation, width.dilation],
        "pads": [height.before, height.after, width.before, width.after],
        "data_format": "NCHW",
    }


def read_windows(kernel: KernelWriter, sizes: Sequence[AxisSizes]) -> list[AxisWindow]:
    """The windows of a fused convolution, along its height and its width."""
    code = kernel.code_if_readable
    if all(a.filter == 1 and a.input == a.output for a in sizes) and not (code and code.windows):
        return [AxisWindow(), AxisWindow()]  # a matrix product, which loads no window
    return _forward(kernel.code(_GEOMETRY), sizes)


def check_windows(
    kernel: KernelWriter, sizes: Sequence[AxisSizes], stated: Sequence[AxisWindow]
) -> None:
    """Refuse a convolution whose code can be read, and disagrees with its attributes."""
    code = kernel.code_if_readable
    if code is None or (sizes[0].filter == 1 and stated[0].stride > 1):  # see _skips_rows
        return
    try:
        windows = _forward(code, sizes)
    except Contradiction:
        raise
    except Unreadable:  # the attributes stand alone
        return
    for read, given, axis in zip(windows, stated, sizes):
        is_same = (read.stride, read.before) == (given.stride, given.before)
        is_same &= axis.filter == 1 or read.dilation == given.dilation
        require(is_same, f"its attributes and its machine code disagree on {_GEOMETRY}")


def _forward(code: KernelCode, sizes: Sequence[AxisSizes]) -> list[AxisWindow]:
    loaded, width = _loaded(code, sizes)
    if _skips_rows(loaded, sizes[0]):
        loaded[0] = replace(loaded[0], stride=_stride_from_sizes(sizes[0]))
    windows = list(map(_fitted, loaded, sizes))
    # A kernel may leave out the last columns, if no window reaches them.
    across = windows[1]
    reach = (sizes[1].output - 1) * across.stride + _extent(across.dilation, sizes[1])
    is_whole = min(reach - across.before, sizes[1].input) <= width <= sizes[1].input
    require(is_whole, f"its machine code reads {width} columns of {sizes[1].input}")
    return windows


def _skips_rows(loaded: Sequence[_Loaded], height: AxisSizes) -> bool:
    """Whether the kernel fetches only the rows that it needs, so its window moves down by 1.

    CANN builds it so for a filter of one row that has a stride down the height, and no pads.
    """
    is_padded = any(axis.before or axis.after for axis in loaded)
    is_shorter = height.output < height.input
    return height.filter == 1 and loaded[0].stride == 1 and is_shorter and not is_padded


def _stride_from_sizes(sizes: AxisSizes) -> int:
    """The one stride with which a filter of size 1 gives the output's size."""
    strides = [n for n in range(2, _STRIDE_LIMIT) if (sizes.input - 1) // n + 1 == sizes.output]
    if not strides:
        raise Contradiction("no stride gives its output's size")
    require(len(strides) == 1, "it skips rows, and more than one stride gives its output's size")
    return strides[0]


def _extent(dilation: int, sizes: AxisSizes) -> int:
    return (sizes.filter - 1) * dilation + 1


def _fitted(loaded: _Loaded, sizes: AxisSizes) -> AxisWindow:
    """The window with the pad at its end that the output's size needs."""
    extent = _extent(loaded.dilation, sizes)
    needed = (sizes.output - 1) * loaded.stride + extent - sizes.input - loaded.before
    after = max(needed, 0) if loaded.after is None else loaded.after
    # No window lies wholly in the pads, and there is no room for one more.
    if max(loaded.before, needed) >= extent or not needed <= after < needed + loaded.stride:
        raise Contradiction(f"{_GEOMETRY} in its machine code do not give its output's size")
    return AxisWindow(loaded.stride, loaded.dilation, loaded.before, after)


def _loaded(code: KernelCode, sizes: Sequence[AxisSizes]) -> tuple[list[_Loaded], int]:
    """What the code says of the height and of the width, and the width of the map that it reads."""
    require(code.windows and code.feature_maps, "its machine code loads no window")
    is_computed = None in code.windows or None in code.feature_maps
    require(not is_computed, f"its machine code computes {_GEOMETRY} as it runs")
    windows = {bits(window or 0, 0, 44) for window in code.windows}
    maps = [feature_map or 0 for feature_map in code.feature_maps]
    filters = {(bits(window, 20, 8), bits(window, 12, 8)) for window in windows}
    is_own = filters == {(sizes[0].filter, sizes[1].filter)}
    require(is_own, "the window in its machine code is not of its filter's size")
    widths = {bits(feature_map, 0, 16) for feature_map in maps}
    sides = {(bits(feature_map, 32, 8), bits(feature_map, 40, 8)) for feature_map in maps}
    is_narrow = max(widths) < sizes[1].input
    is_cut = is_narrow and (len(sides) > 1 or 2 * max(widths) <= sizes[1].input)
    require(len(widths) == 1 and not is_cut, "its machine code cuts the map into columns")
    if len(windows) > 1 or len(sides) > 1:
        raise Contradiction(f"its machine code has more than one set of {_GEOMETRY}")
    (window,) = windows
    ((left, right),) = sides
    top = max(bits(feature_map, 48, 8) for feature_map in maps)
    bottom = max(bits(feature_map, 56, 8) for feature_map in maps)
    down = _Loaded(
        bits(window, 6, 6), bits(window, 36, 8), top, None if bottom == _ANY_BOTTOM else bottom
    )
    across = _Loaded(bits(window, 0, 6), bits(window, 28, 8), left, right)
    if 0 in (down.stride, down.dilation, across.stride, across.dilation):
        raise Contradiction("its machine code has a stride or a dilation of 0")
    return [down, across], max(widths)


def check_transposed_windows(
    kernel: KernelWriter, sizes: Sequence[AxisSizes], stated: Sequence[AxisWindow]
) -> None:
    """Refuse a transposed convolution whose code has other dilations than its attributes."""
    code = kernel.code_if_readable
    for window in filter(None, code.windows if code else ()):
        if (bits(window, 20, 8), bits(window, 12, 8)) == (sizes[0].filter, sizes[1].filter):
            axes = zip((bits(window, 36, 8), bits(window, 28, 8)), stated, sizes)
            is_same = all(read == given.dilation or a.filter == 1 for read, given, a in axes)
            require(is_same, "its attributes and its machine code disagree on its dilations")


def read_transposed_windows(kernel: KernelWriter, sizes: Sequence[AxisSizes]) -> list[AxisWindow]:
    """The windows of a fused transposed convolution. A negative `after` lengthens the output.

    Its kernel spreads the input out by the strides, and convolves that with a stride of 1.
    """
    (down, across), width = _loaded(kernel.code(_GEOMETRY), sizes)
    misfit = f"{_GEOMETRY} in its machine code do not give its output's size"
    reach = width + across.before + (across.after or 0) - _extent(across.dilation, sizes[1]) + 1
    require(down.stride == across.stride == 1 and reach == sizes[1].output, misfit)
    windows = []
    for loaded, axis in zip((down, across), sizes):
        extent = _extent(loaded.dilation, axis)
        before = extent - 1 - loaded.before
        strides = range(1, _STRIDE_LIMIT) if axis.input > 1 else [max(axis.output, 1)]
        afters = {s: (axis.input - 1) * s + extent - before - axis.output for s in strides}
        fitting = [s for s, after in afters.items() if -s < after < extent]
        if loaded is across and axis.input > 1:
            fitting = [s for s in fitting if (axis.input - 1) * s < width <= axis.input * s]
        require(before >= 0 and fitting, misfit)
        require(len(fitting) == 1, "more than one stride gives its output's size")
        windows.append(AxisWindow(fitting[0], loaded.dilation, before, afters[fitting[0]]))
    return windows
