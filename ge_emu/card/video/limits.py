"""What each chip's video decoder and encoder can do."""

from collections.abc import Sequence
from dataclasses import dataclass

from ge_emu.card.card import Card

# The steps of a picture's strides, in pixels.
WIDTH_STEP = 16
HEIGHT_STEP = 2


@dataclass(frozen=True)
class VideoLimits:
    """One chip's limits. The defaults are the 310P's; chips/traits/card.toml has the others'."""

    is_first_generation: bool = False  # the 310 and the 910A
    has_encoder: bool = True
    channels: int = 256  # of the decoder
    most_h264_size: Sequence[int] = (4096, 4096)  # the width and height of a stream to decode
    most_h265_size: Sequence[int] = (4096, 4096)

    @classmethod
    def of(cls, card: Card) -> "VideoLimits":
        return cls(**card.chip.video)
