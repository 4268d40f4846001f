"""Storage formats. Ops are defined on a tensor's meaning; a layout says how it lies in memory."""

from dataclasses import dataclass

import numpy as np

from ge_emu.errors import GeError
from ge_emu.schema import dims

C0 = 16
PLAIN = "ND"


@dataclass(frozen=True)
class Blocked:
    """NC1HWC0: channel c lies at [n, c // 16, h, w, c % 16], and the last block is zero-padded."""

    channels: int

    def __str__(self) -> str:
        return f"NC1HWC0:{self.channels}"

    @property
    def blocks(self) -> int:
        return dims.ceil_div(self.channels, C0)

    def stored_shape(self, shape: dims.Shape) -> dims.Shape:
        return (shape[0], self.blocks, *shape[2:], C0)

    def origin_shape(self, shape: dims.Shape) -> dims.Shape:
        if len(shape) != 5 or dims.differ(shape[1], self.blocks) or dims.differ(shape[4], C0):
            raise GeError(f"{dims.show(shape)} is not {self.channels} channels in NC1HWC0")
        return (shape[0], self.channels, *shape[2:4])

    def pack(self, array: np.ndarray) -> np.ndarray:
        batch, _, height, width = array.shape
        padded = np.zeros((batch, self.blocks * C0, height, width), array.dtype)
        padded[:, : self.channels] = array
        return np.moveaxis(padded.reshape(batch, self.blocks, C0, height, width), 2, -1).copy()

    def unpack(self, array: np.ndarray) -> np.ndarray:
        batch, _, height, width = self.origin_shape(array.shape)
        padded = np.moveaxis(array, -1, 2).reshape(batch, self.blocks * C0, height, width)
        return padded[:, : self.channels]


def parse_layout(text: str) -> Blocked | None:
    name, _, channels = text.partition(":")
    if name == "NC1HWC0" and channels.isdecimal():
        return Blocked(int(channels))
    if text != PLAIN:
        raise GeError(f"unknown layout {text!r}")
    return None
