"""ais_bench's Python interface, on models that ge-emu has compiled."""

from ge_emu.compat.ais_bench.infer.interface import InferSession

__all__ = ["InferSession"]
