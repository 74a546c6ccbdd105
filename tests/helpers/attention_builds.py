"""Arrangements of attention that TensorRT-RTX cannot build as they are written."""

import pytest

from helpers import inputs, normal, onnx_model, recipe

TENSOR = "float[2,4,16,32]"
NODES = {
    "one feeds another": "a = Attention(q, k, v)  y = Attention(a, k, v)",
    "through a mean": "a = Attention(q, k, v)  m = ReduceMean(a)  b = Add(q, m)  y = Attention(b, k, v)",
    "a shared key": "a = Attention(q, k, v)  r = Relu(q)  b = Attention(r, k, v)  y = Sub(a, b)",
    "a query that is another's key": "a = Attention(q, k, v)  b = Attention(k, q, v)  y = Sub(a, b)",
    "only its shape is read": "a = Attention(q, k, v)  b = Relu(a)  s = Shape(b)  r = Reshape(k, s)  y = Add(r, q)",
}
SHARED_QUERY = """
q, k, v = (model.input(name, "float32", (2, 4, 16, 32)) for name in "qkv")
model.output("y", layers.attention(q, k, v, causal=True) - layers.attention(q, v, k, causal=True))
"""
LIMITS = {"fp32": 1e-5, "fp16": 3e-3}


@pytest.fixture(params=[*NODES, "a shared query"])
def source(request):
    if request.param not in NODES:
        return recipe(SHARED_QUERY)[0]
    return onnx_model(f"g ({TENSOR} q, {TENSOR} k, {TENSOR} v) => ({TENSOR} y) {{ {NODES[request.param]} }}")


@pytest.fixture
def data():
    return inputs(**{name: normal(2, 4, 16, 32, seed=seed) for seed, name in enumerate("qkv")})
