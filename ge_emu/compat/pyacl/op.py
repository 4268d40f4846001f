"""`acl.op`: the one call that programs make in passing. Single ops are not modelled."""

from ge_emu.card.card import Card
from ge_emu.compat.pyacl.calls import OP


@OP.call()
def set_model_dir(card: Card, path: str) -> None:
    """Accept a folder of single ops' models. Nothing reads it, since running one is refused."""
