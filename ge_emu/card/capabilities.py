"""What a device says of its own hardware."""

from ge_emu.card.card import Card
from ge_emu.card.errors import AclError, Code
from ge_emu.card.mistakes import Mistake


def device_capability(card: Card, device: int, kind: int) -> int:
    """The count of AI Cores (kind 0) or of vector cores (1), or the bytes of the L2 buffer (2)."""
    card.check_device(device)
    rates = card.chip.rates
    figures = (rates.cube_cores, rates.vector_cores, rates.l2_bytes) if rates else ()
    if not 0 <= kind < len(figures):
        raise AclError(Code.INVALID_PARAM, Mistake.NO_SUCH_CAPABILITY, kind=kind)
    return figures[kind]
