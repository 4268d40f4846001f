"""Mends the user's own ONNX, and proves the result."""
