"""AscendCL's C interface on the virtual card.

The files in `interface/` are the one table of its types and functions. The headers and the C
library are generated from it, and `binding.py` uses it to turn a C call into its pyACL twin.
"""
