"""Attention inside and after loops and conditionals."""

import pytest

from helpers import inputs, normal, onnx_model, recipe

TENSOR = "float[2,4,16,32]"
LOOP = f"""n = Constant <value = int64 {{3}}> ()  c = Constant <value = bool {{1}}> ()
a = Loop(n, c, q) <body = b (int64 i, bool go, {TENSOR} x) => (bool on, {TENSOR} z) {{ on = Identity(go)  z = BODY }}>
"""
IF = f"""m = ReduceMax <keepdims = 0> (q)  zero = Constant <value = float {{0}}> ()  c = Greater(m, zero)
a = If(c) <then_branch = t () => ({TENSOR} z) {{ z = BODY }}, else_branch = e () => ({TENSOR} r) {{ r = Relu(q) }}>
"""
NODES = {
    "after a loop": LOOP.replace("BODY", "Tanh(x)") + "y = Attention(a, k, v)",
    "matmuls after a loop": LOOP.replace("BODY", "Tanh(x)")
    + "t = Transpose <perm = [0, 1, 3, 2]> (k)  s = MatMul(a, t)  p = Softmax(s)  y = MatMul(p, v)",
    "inside a loop": LOOP.replace("BODY", "Attention <is_causal = 1> (x, k, v)") + "y = Neg(a)",
    "after a conditional": IF.replace("BODY", "Tanh(q)") + "y = Attention <is_causal = 1> (a, k, v)",
    "inside a conditional": IF.replace("BODY", "Attention(q, k, v)") + "y = Neg(a)",
}
AFTER_A_LOOP = """
q = model.input("q", "float32", (2, 4, {queries}, 32))
k, v = (model.input(name, "float32", (2, {groups}, 16, 32)) for name in "kv")
loop = network.add_loop()
loop.add_trip_limit(model.constant(np.int32(40)).raw, trt.TripLimit.COUNT)  # A short one is unrolled.
state = loop.add_recurrence(q.raw)
state.set_input(1, network.add_activation(state.get_output(0), trt.ActivationType.TANH).get_output(0))
a = layers.Tensor(model, loop.add_loop_output(state.get_output(0), trt.LoopOutput.LAST_VALUE).get_output(0))
"""
LAYER = """
layer = network.add_attention_v2(a.raw, k.raw, v.raw, trt.AttentionNormalizationOp.SOFTMAX, trt.CausalMaskKind.{})
{}
model.output("y", layers.Tensor(model, layer.get_output(0)))
"""
MASK = "layer.mask = model.constant((np.arange(256).reshape(1, 1, 16, 16) % 3).astype({})).raw"
RECIPES = {
    "our own causal": (16, 4, 'model.output("y", layers.attention(a, k, v, causal=True))'),
    "our own grouped": (16, 2, 'model.output("y", layers.attention(a, k, v))'),
    "grouped, over a past": (5, 2, LAYER.format("LOWER_RIGHT", "")),
    "dynamic, with one key": (-1, 1, LAYER.format("UPPER_LEFT", "")),
    "a mask that chooses": (16, 4, LAYER.format("NONE", MASK.format("bool"))),
    "a mask that is added": (16, 2, LAYER.format("NONE", MASK.format("np.float32"))),
}
LIMITS = {"fp32": 1e-5, "fp16": 3e-3}


@pytest.fixture(params=[*NODES, *RECIPES])
def case(request):
    """The model with its shapes, and its data."""
    queries, groups, rest = RECIPES.get(request.param, (16, 4, None))
    keys = {name: normal(2, groups, 16, 32, seed=seed) for seed, name in enumerate("kv", 1)}
    data = inputs(q=normal(2, 4, 9 if queries < 0 else queries, 32), **keys)
    if rest is None:
        header = f"g ({TENSOR} q, {TENSOR} k, {TENSOR} v) => ({TENSOR} y)"
        return (onnx_model(f"{header} {{ {NODES[request.param]} }}"),), data
    source = recipe(AFTER_A_LOOP.format(queries=queries, groups=groups) + rest)
    return (*source, *["--shape", "q=2x4x1x32:2x4x8x32:2x4x16x32"] * (queries < 0)), data
