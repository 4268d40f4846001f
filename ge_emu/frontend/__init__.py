"""The ways in: from an ONNX model to a graph of GE ops."""
