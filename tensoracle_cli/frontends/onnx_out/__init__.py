"""A Graph as an ONNX file. It uses only forms that TensorRT's parser gets right, since no repair will follow."""
