"""From a PyTorch module to an ONNX file. This runs in a child process, and imports PyTorch."""
