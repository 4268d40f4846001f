"""DVPP's arithmetic on planes of bytes: scaling, and conversion between YUV and RGB."""

import numpy as np

Planes = dict[str, np.ndarray]  # by channel; chroma may be smaller than the rest

_ONE = 2048  # the weights have 11 bits, as in OpenCV
# BT.601 in JPEG's full range.
_TO_YUV = np.array(
    [[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]]
)
_CENTRE = np.array([0, 128, 128], np.float32)
_NEUTRAL = {"U": 128, "V": 128, "A": 255}


def _taps(source: int, target: int, method: str, is_row: bool) -> tuple[np.ndarray, ...]:
    """For each place in the result: the two that it lies between, and their weights."""
    shift = 0.5 if method == "bilinear" else 0
    places = ((np.arange(target) + shift) / (target / source) - shift).astype(np.float32)
    first = np.floor(places).astype(np.intp)
    weight = places - first.astype(np.float32)
    if not is_row:  # OpenCV clamps the weights of columns, but only the indices of rows
        weight[(first < 0) | (first >= source - 1)] = 0
    weights = (np.rint(w * _ONE).astype(np.int32) for w in (1 - weight, weight))
    return first.clip(0, source - 1), (first + 1).clip(0, source - 1), *weights


def scaled(plane: np.ndarray, shape: tuple[int, ...], method: str) -> np.ndarray:
    if plane.shape == shape:
        return plane
    if method == "nearest":
        rows, columns = (
            np.minimum((np.arange(new) * (1 / (new / old))).astype(np.intp), old - 1)
            for old, new in zip(plane.shape, shape)
        )
        return plane[rows][:, columns]
    left, right, of_left, of_right = _taps(plane.shape[1], shape[1], method, False)
    top, bottom, of_top, of_bottom = _taps(plane.shape[0], shape[0], method, True)

    def weighted(rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
        chosen = plane[rows]
        across = chosen[:, left] * of_left + chosen[:, right] * of_right
        return (across >> 4) * weights[:, None] >> 16

    return ((weighted(top, of_top) + weighted(bottom, of_bottom) + 2) >> 2).astype(np.uint8)


def _transformed(planes: list[np.ndarray], names: str) -> Planes:
    pixels = np.stack(planes, -1).astype(np.float32)
    if names == "YUV":
        pixels = pixels @ _TO_YUV.T.astype(np.float32) + _CENTRE
    else:
        pixels = (pixels - _CENTRE) @ np.linalg.inv(_TO_YUV).T.astype(np.float32)
    return dict(zip(names, np.moveaxis(np.rint(pixels).clip(0, 255).astype(np.uint8), -1, 0)))


def _channel(planes: Planes, name: str) -> np.ndarray:
    return planes[name] if name in planes else np.full((1, 1), _NEUTRAL[name], np.uint8)


def transfer(source: Planes, target: Planes, method: str) -> None:
    """Scale the one into the other, in the other's colours."""
    if "R" in source and "Y" in target:
        full = [scaled(source[name], target["Y"].shape, method) for name in "RGB"]
        source, method = _transformed(full, "YUV"), "bilinear"
    elif "Y" in source and "R" in target:
        shape = target["R"].shape
        colours = (scaled(_channel(source, name), source["Y"].shape, "nearest") for name in "UV")
        source = _transformed([scaled(p, shape, method) for p in (source["Y"], *colours)], "RGB")
    # The two may lie in the same memory.
    results = [
        scaled(_channel(source, n), plane.shape, method).copy() for n, plane in target.items()
    ]
    for plane, result in zip(target.values(), results):
        plane[:] = result
