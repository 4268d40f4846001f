"""ais_bench's Python interface, on models that ge-emu has compiled."""

from ge_emu.compat.ais_bench.infer.interface import InferSession, MemorySummary, MultiDeviceSession

__all__ = ["InferSession", "MemorySummary", "MultiDeviceSession"]
