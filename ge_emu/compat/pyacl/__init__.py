"""pyACL on the virtual card. Each file adds its calls to the modules in `calls`."""

from ge_emu.compat.pyacl import aipp, buffers, general, jpeg, mdl, queues, rt, util, vpc
from ge_emu.compat.pyacl.calls import MODULES

__all__ = ["MODULES", "aipp", "buffers", "general", "jpeg", "mdl", "queues", "rt", "util", "vpc"]
