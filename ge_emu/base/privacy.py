"""onnxruntime reports to Microsoft unless it is told not to, with names from the user's model."""

import os
import sys

TELEMETRY_OFF = "ORT_DISABLE_TELEMETRY"


def silence_onnxruntime() -> None:
    """Child processes inherit the variable. A value that the user set stays."""
    os.environ[TELEMETRY_OFF] = value = os.environ.get(TELEMETRY_OFF) or "1"
    # onnxruntime reads the variable only as it starts.
    if "onnxruntime" in sys.modules and value.strip().lower() not in ("0", "false", "no", "off"):
        sys.modules["onnxruntime"].disable_telemetry_events()
