"""Writing a Graph as ONNX."""
