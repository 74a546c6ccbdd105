"""Small ONNX models."""

SLICE = "g (float[32] x, int64[1] end) => (float[] y) { a = Slice(x, start, end)  y = Add(a, a) }"
