"""Proves each op: its onnxruntime kernel against its numpy reference, and its shape rule."""

from ge_emu.conformance.harness import Result, assert_conforms, check_files, check_op, run_case

__all__ = ["Result", "assert_conforms", "check_files", "check_op", "run_case"]
