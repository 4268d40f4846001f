"""The ways in which JPEG and video hold a colour as Y, U and V."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class YuvCoding:
    """How RGB from 0 to 255 becomes YUV: `to_yuv @ rgb + zeros`."""

    description: str
    red: float  # its share of the brightness
    blue: float
    is_narrow: bool  # Y goes from 16 to 235, and U and V from 16 to 240

    @property
    def zeros(self) -> tuple[int, int, int]:
        """The Y, U and V of black."""
        return 16 if self.is_narrow else 0, 128, 128

    @property
    def to_yuv(self) -> np.ndarray:
        y = np.array([self.red, 1 - self.red - self.blue, self.blue])
        u = ([0, 0, 1] - y) / (2 - 2 * self.blue)
        v = ([1, 0, 0] - y) / (2 - 2 * self.red)
        spans = [219, 224, 224] if self.is_narrow else [255] * 3
        return np.stack([y, u, v]) * np.reshape(spans, (3, 1)) / 255

    def encoded(self, rgb: np.ndarray) -> np.ndarray:
        """Pixels of uint8, with R, G and B along the last axis, as Y, U and V."""
        return np.rint(rgb @ self.to_yuv.T + self.zeros).clip(0, 255).astype(np.uint8)


JPEG = "jpeg"
YUV_CODINGS = {
    JPEG: YuvCoding("JPEG's full range", 0.299, 0.114, is_narrow=False),
    "bt601": YuvCoding("the narrow range of BT.601 video", 0.299, 0.114, is_narrow=True),
    "bt709": YuvCoding("the narrow range of BT.709 video", 0.2126, 0.0722, is_narrow=True),
}
