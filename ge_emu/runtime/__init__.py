"""Running a compiled model: in onnxruntime with the native library, or with numpy alone."""
