"""The checks of arguments that must be, or may be, a function."""

from ge_emu.card.callbacks import Callback
from ge_emu.card.card import Card
from ge_emu.card.video.channels import VideoChannelDesc


def as_callback(card: Card, callback: object) -> Callback:
    if not callable(callback):
        raise TypeError(f"{card.call.name}: the callback must be callable")
    return callback


def set_video_parameter(card: Card, desc: VideoChannelDesc, setting: int, value: object) -> None:
    """Change a setting that is given by its number, which decides the type of `value`."""
    if desc.is_callback(setting):
        desc.callback = as_callback(card, value)
    elif isinstance(value, int):
        desc.set(card, setting, value)
    else:
        raise TypeError(f"{card.call.name}: argument 3 must be int")
