"""`acl`: start and end, errors, and small conversions."""

import sys

from ge_emu.card import capabilities, float16, lifecycle
from ge_emu.card.card import Card
from ge_emu.compat.pyacl.calls import ACL

_SHOWN_LOG_LEVELS = {2: "WARNING", 3: "ERROR"}


@ACL.call()
def init(card: Card, path: str = "") -> None:
    lifecycle.initialise(card, path)


@ACL.call(cleans_up=True)
def finalize(card: Card) -> None:
    lifecycle.finalise(card)


@ACL.getter(on_error=None)
def get_soc_name(card: Card) -> str:
    return card.chip.name


@ACL.call(on_error=0)
def get_device_capability(card: Card, device: int, kind: int) -> int:
    return capabilities.device_capability(card, device, kind)


@ACL.call(on_error=(0, 0, 0))
def get_version(card: Card) -> tuple[int, int, int]:
    return lifecycle.INTERFACE_VERSION


@ACL.getter(on_error=None)
def get_recent_err_msg(card: Card) -> str | None:
    report = card.take_last_error()
    if report is None:
        return None
    return f"{report.call.name}: {report.reason(card.reporter.names_for(report.call))}"


@ACL.getter(on_error=None)
def app_log(card: Card, level: int, text: str) -> None:
    """Print a warning or an error to stderr, where a card would write it to its log."""
    if level in _SHOWN_LOG_LEVELS:
        print(f"[{_SHOWN_LOG_LEVELS[level]}] APP: {text}", file=sys.stderr)


@ACL.getter(on_error=0.0)
def float16_to_float(card: Card, bits: int) -> float:
    return float16.from_bits(bits)


@ACL.getter(on_error=0)
def float_to_float16(card: Card, value: float) -> int:
    return float16.to_bits(value)
