"""`python -m ais_bench` runs `ge-emu bench`."""

import os
import sys

import ge_emu_shim

if ge_emu_shim.HAS_GE_EMU:
    from ge_emu.cli import main

    main(["bench", *sys.argv[1:]])
else:
    script = ge_emu_shim.remote("client").toolkit_folder() / "libexec/ge-emu-bench"
    os.execv(script, [script, *sys.argv[1:]])
