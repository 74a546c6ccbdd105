"""From a recipe or an ONNX file to a TensorRT network."""
