"""The descs that go with a send: a packet's, and a frame's configs."""

from dataclasses import dataclass

from ge_emu.card.card import Card
from ge_emu.card.dvpp.images import SUCCEEDED
from ge_emu.card.handles import Handle
from ge_emu.card.mistakes import Mistake


@dataclass(eq=False)
class StreamDesc(Handle):
    """A packet of a video stream. Nothing checks its numbers until it is sent."""

    noun = "stream desc"
    address: int = 0
    size: int = 0
    format: int = 0
    timestamp: int = 0
    ret_code: int = SUCCEEDED
    eos: int = 0  # not 0 if it ends the stream
    is_the_encoders: bool = False

    def destroy(self, card: Card) -> None:
        if self.is_the_encoders:
            card.report(Mistake.ENCODERS_DESC_DESTROYED)
        card.unregister(self)


class DecoderFrameConfig(Handle):
    """A config that AscendCL reserves. It has no settings."""

    noun = "decoder's frame config"


@dataclass(eq=False)
class EncoderFrameConfig(Handle):
    """Whether a send to the encoder ends the stream, and whether it asks for a key frame."""

    noun = "encoder's frame config"
    eos: int = 0
    force_i_frame: int = 0
