"""The copies of a rectangle of bytes, whose rows lie a pitch apart."""

from typing import NamedTuple

from ge_emu.card import transfers
from ge_emu.card.card import Card
from ge_emu.card.errors import AclError, Code
from ge_emu.card.mistakes import Mistake
from ge_emu.card.transfers import DESTINATION, SOURCE


class PitchedCopy(NamedTuple):
    """The two ends of a copy of `height` rows, each of `width` bytes."""

    target: int
    target_pitch: int
    source: int
    source_pitch: int
    width: int
    height: int

    def run(self, card: Card, kind: int) -> None:
        for target, source, count in self._checked_pieces(card):
            transfers.copy(card, target, count, source, count, kind)

    def queue(self, card: Card, kind: int, stream_handle: int) -> None:
        for target, source, count in self._checked_pieces(card):
            transfers.copy_async(card, target, count, source, count, kind, stream_handle)

    def _checked_pieces(self, card: Card) -> list[tuple[int, int, int]]:
        """The target, source and size of each plain copy that this is made of."""
        width = self.width
        if not (self.height and 0 < width <= min(self.target_pitch, self.source_pitch)):
            raise AclError(Code.INVALID_PARAM, Mistake.BAD_RECTANGLE, copy=self)
        card.span(self.target, self.target_pitch * (self.height - 1) + width, DESTINATION)
        card.span(self.source, self.source_pitch * (self.height - 1) + width, SOURCE)
        if self.target_pitch == self.source_pitch == width:
            return [(self.target, self.source, width * self.height)]
        return [
            (self.target + row * self.target_pitch, self.source + row * self.source_pitch, width)
            for row in range(self.height)
        ]
