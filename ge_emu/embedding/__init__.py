"""Embedding tables for any int64 ids. Their public names are in `ge_emu.training`."""
