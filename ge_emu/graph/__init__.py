"""Graphs of any nodes: dtypes, sizes, layouts, tensors, edits, and standard ONNX."""
