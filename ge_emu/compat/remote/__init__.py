"""Lets a Python that lacks ge-emu use the modules that the card's process has.

Both processes run this package, so it keeps to Python 3.8, numpy 1.19 and relative imports, and
imports numpy only for an array. `ge_emu_shim` loads it into the program by its path.

Programs call it from `__del__` as Python shuts down. By then other modules may have been emptied,
so what a plain call needs is imported by name.
"""
