"""`import acl` gives ge-emu's pyACL, with all its submodules."""

import sys

import ge_emu_shim

if ge_emu_shim.HAS_GE_EMU:
    from ge_emu.compat.pyacl import MODULES

    sys.modules.update(MODULES)
else:
    ge_emu_shim.remote("modules").mirror_module("acl", "acl")
