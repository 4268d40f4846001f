"""The program's side of onnxruntime's CANN provider, for whichever onnxruntime the program has.

It replaces the compiled classes under onnxruntime's Python ones. So `InferenceSession` is still
onnxruntime's own, with its checks, descriptions and metadata, and only a run goes to the card.
"""

import sys
from typing import Any

CANN = "CANNExecutionProvider"
CPU = "CPUExecutionProvider"
# A file in the card's folder, with a line of JSON for each model that ran on the CPU.
CPU_MODELS_FILE = "cpu-models"


def compiled_module() -> Any:
    """The module of onnxruntime's compiled classes and exceptions."""
    return sys.modules["onnxruntime.capi._pybind_state"]


def failure(reason: object) -> Exception:
    """An error of onnxruntime's `Fail`, after which it does not try again on the CPU."""
    return compiled_module().Fail(f"[ONNXRuntimeError] : 1 : FAIL : ge-emu: {reason}")
