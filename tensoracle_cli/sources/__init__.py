"""From a recipe, an ONNX file or a PyTorch model to a TensorRT network."""
