"""Calling a function of the application."""

import traceback
from collections.abc import Callable

from ge_emu.card.card import Card
from ge_emu.card.mistakes import Mistake
from ge_emu.card.reports import CallSite

Callback = Callable[..., object]


def call_back(card: Card, call: CallSite, callback: Callback, *arguments: object) -> None:
    """Call `callback`, while the card is unlocked. An exception is reported against `call`."""
    try:
        callback(*arguments)
    except Exception as error:  # noqa: BLE001 - the user's function must not end the loop
        traceback.print_exc()
        with card.entered(call):
            card.report(Mistake.CALLBACK_RAISED, type(error).__name__, error=error)
