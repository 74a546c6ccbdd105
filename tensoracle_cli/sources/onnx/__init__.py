"""ONNX files, on their way to TensorRT's parser. The file itself is never changed."""
