"""PyTorch models as sources. Each becomes a cached ONNX file, and only `tracing` imports PyTorch."""
