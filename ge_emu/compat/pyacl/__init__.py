"""pyACL on the virtual card.

Each call is a function under its real name. It converts between Python's values and the card's,
and leaves all behaviour to `ge_emu.card`. Importing a file adds its calls to `MODULES`.
"""

from ge_emu.compat.pyacl import (  # noqa: F401
    datasets,
    faults,
    general,
    mdl,
    mdl_aipp,
    media_descs,
    media_jpeg,
    media_png,
    media_streams,
    media_vdec,
    media_venc,
    media_vpc,
    op,
    rt,
    rt_streams,
    util,
)
from ge_emu.compat.pyacl.calls import CALLS, MODULES, call_names

__all__ = ["CALLS", "MODULES", "call_names"]
