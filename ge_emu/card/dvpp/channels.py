"""DVPP's channels, and what each chip's DVPP can do. VPC is its part that crops and resizes."""

import enum
from dataclasses import dataclass

from ge_emu.card.card import Card
from ge_emu.card.errors import AclError, Code
from ge_emu.card.handles import Handle
from ge_emu.card.mistakes import Mistake
from ge_emu.card.streams import DeviceContext


@dataclass(frozen=True)
class DvppLimits:
    """One chip's limits. The defaults are the 910B's; chips/traits/card.toml has the others'."""

    is_first_generation: bool = False  # the 310 and the 910A
    jpeg_stride: int = 64  # the decoder's width stride is a multiple of this
    stride_step: int = 1  # VPC's width stride is a multiple of this many pixels
    least_stride: int = 10  # VPC's least width stride
    most_rows: int = 8192  # of VPC's destination
    paste_step: int = 1  # a paste's left edge is a multiple of this
    # VPC's filter for each value of a resize config's `interpolation`, from 0.
    interpolations: tuple[str, ...] = ("bilinear", "bilinear", "nearest", "bilinear", "nearest")

    @classmethod
    def of(cls, card: Card) -> "DvppLimits":
        return cls(**card.chip.dvpp)


def lowest_free_id(taken: set[int]) -> int:
    return min(set(range(len(taken) + 1)) - taken)


class ChannelMode(enum.IntEnum):
    """The bits of a channel's mode."""

    VPC = 1
    JPEG_DECODE = 2
    JPEG_ENCODE = 4
    PNG_DECODE = 8


@dataclass(eq=False)
class DvppChannel(Handle):
    """A channel's desc. Work can be sent through it once the channel is created."""

    noun = "channel desc"
    mode: int = sum(ChannelMode)
    id: int = 0  # the card chooses it, as the channel is created
    context: DeviceContext | None = None  # None unless it is created

    def set_mode(self, card: Card, mode: int) -> None:
        if DvppLimits.of(card).is_first_generation:
            # Correct programs make this call on every chip and ignore its failure, so no report.
            mistake = Mistake.CHIP_HAS_NO_CHANNEL_MODE
            raise AclError(Code.FEATURE_UNSUPPORTED, mistake, is_quiet=True)
        if not 0 < mode <= sum(ChannelMode):
            raise AclError(Code.INVALID_PARAM, Mistake.NO_SUCH_CHANNEL_MODE, mode=mode)
        self.mode = mode

    def create(self, card: Card) -> None:
        context = card.require_context()
        channels = [other for other in card.handles.values() if isinstance(other, DvppChannel)]
        self.id = lowest_free_id({other.id for other in channels if other.context})
        self.context = context

    def destroy(self) -> None:
        self.context = None

    def require(self, bit: ChannelMode) -> None:
        """Fail unless the channel is created, and can do this kind of work."""
        if self.context is None:
            raise AclError(Code.INVALID_PARAM, Mistake.CHANNEL_NOT_CREATED)
        if not self.mode & bit:
            raise AclError(Code.INVALID_PARAM, Mistake.CHANNEL_LACKS_MODE, mode=self.mode, bit=bit)
