"""The card of a program that runs in another process, such as one in C++.

The library in native/ascendcl starts one server for each process, at its first call. The two share
unnamed sockets and one unnamed file, so no other process can reach either.
"""
