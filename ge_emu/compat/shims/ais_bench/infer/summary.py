"""Stands for ge-emu's module of the same name."""

import ge_emu_shim

if ge_emu_shim.HAS_GE_EMU:
    ge_emu_shim.stand_in(__name__, "ge_emu.compat.ais_bench.infer.summary")
else:
    Summary = ge_emu_shim.remote("summary").TimeSummary
    summary = Summary()
