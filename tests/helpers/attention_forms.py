"""Attention as recipes and exporters write it. Each form is a recipe's body, with what the passes should make of it."""

import numpy as np

from helpers import inputs, normal, recipe

B, H, G, S, D = 2, 4, 2, 8, 16

HEAD = """
def guarded(weights):
    test = weights.model.network.add_unary(weights.raw, trt.UnaryOperation.ISNAN).get_output(0)
    return layers.where(layers.Tensor(weights.model, test), 0, weights)

def both(a, b):
    layer = a.model.network.add_elementwise(a.raw, b.raw, trt.ElementWiseOperation.AND)
    return layers.Tensor(a.model, layer.get_output(0))

def repeated(x):
    '''As torch.onnx writes repeat_kv.'''
    layer = x.model.network.add_slice(x.reshape(2, 2, 1, 8, 16).raw, (0,) * 5, (2, 2, 2, 8, 16), (1, 1, 0, 1, 1))
    return layers.Tensor(x.model, layer.get_output(0)).reshape(2, 4, 8, 16)

def tiled(x):
    '''The heads in another order, which is no grouping.'''
    return layers.take(x, [0, 1, 0, 1], 1)

def scores(q, k):
    return q @ k.transpose(0, 1, 3, 2) / 4

LOWEST = float(np.finfo(np.float32).min)
"""
START = """
batch, length = {sizes}
q, k, v = (layers.tanh(model.input(name, "float32", (batch, 4, length, 16))) * 2 for name in "qkv")
few_k, few_v = (layers.tanh(model.input(name, "float32", (batch, 2, length, 16))) for name in ("few_k", "few_v"))
seen = model.input("seen", "bool", (batch, 1, length, length))
bias = model.input("bias", "float32", (1, 4, length, length))
at = layers.positions(q, 2)
"""
LAYER, CAUSAL, PRODUCTS = "layer", "causal layer", "products"

# Name -> the expression, what it becomes, and whether it needs static shapes.
FORMS = {
    "plain": ("layers.softmax(scores(q, k)) @ v", PRODUCTS, False),
    "chosen": ("layers.softmax(layers.where(seen, scores(q, k), -3e4)) @ v", PRODUCTS, False),
    "chosen far": ("layers.softmax(layers.where(seen, scores(q, k), -1e30)) @ v", PRODUCTS, False),
    "added lowest": ("guarded(layers.softmax(scores(q, k) + layers.where(seen, 0, LOWEST))) @ v", PRODUCTS, False),
    "added -inf": ("guarded(layers.softmax(scores(q, k) + layers.where(seen, 0, -np.inf))) @ v", PRODUCTS, False),
    "added product": ("layers.softmax((1 - seen.astype('float32')) * LOWEST + scores(q, k)) @ v", PRODUCTS, False),
    "bias and mask": ("layers.softmax(layers.where(seen, scores(q, k) + bias, -1e9)) @ v", PRODUCTS, False),
    "two sums": (
        "guarded(layers.softmax(scores(q, k) + bias + layers.where(seen, 0, -np.inf))) @ v",
        PRODUCTS,
        False,
    ),
    "causal": ("layers.softmax(layers.where(at > at.reshape(-1, 1), -1e9, scores(q, k))) @ v", CAUSAL, False),
    "anticausal": ("layers.softmax(layers.where(at < at.reshape(-1, 1), -1e9, scores(q, k))) @ v", PRODUCTS, False),
    "strictly causal": (
        "layers.softmax(layers.where(at < at.reshape(-1, 1), scores(q, k), -1e9)) @ v",
        PRODUCTS,
        False,
    ),
    "shifted": ("layers.softmax(layers.where(at > at.reshape(-1, 1) + 1, -1e9, scores(q, k))) @ v", PRODUCTS, False),
    "constant causal": ("layers.softmax(scores(q, k) + (1 - np.tri(8)) * LOWEST) @ v", CAUSAL, True),
    "constant window": ("layers.softmax(scores(q, k) + (1 - np.tri(8) + np.tri(8, k=-3)) * -1e9) @ v", PRODUCTS, True),
    "repeated": (
        "guarded(layers.softmax(scores(q, repeated(few_k)) + layers.where(seen, 0, -np.inf))) @ repeated(few_v)",
        LAYER,
        True,
    ),
    "exported": (
        "guarded(layers.softmax((q * 0.5) @ (k.reshape(8, 8, 16).transpose(0, 2, 1).reshape(2, 4, 16, 8) * 0.5)"
        " + layers.where(both(model.constant(np.ones((1, 1, 8, 1), bool)), seen), 0, LOWEST))) @ v",
        PRODUCTS,
        True,
    ),
    "repeated and chained": (
        "layers.softmax(layers.where(seen, scores(layers.attention(q, k, v), repeated(few_k)), -1e9))"
        " @ repeated(few_v)",
        PRODUCTS,
        True,
    ),
    "tiled": ("layers.softmax(layers.where(seen, scores(q, tiled(few_k)), -1e9)) @ tiled(few_v)", PRODUCTS, True),
    "three axes": (
        "layers.softmax(layers.where(at > at.reshape(-1, 1), -1e9, q.max(1) @ k.max(1).transpose(0, 2, 1) / 4))"
        " @ v.max(1)",
        CAUSAL,
        False,
    ),
    "helper": ("layers.attention(q, k, v, mask=seen)", PRODUCTS, False),
    "helper causal": ("layers.attention(q, few_k, few_v, causal=True)", CAUSAL, False),
    "helper grouped": ("layers.attention(q, few_k, few_v, mask=seen, causal=True)", LAYER, False),
    "helper bias": ("layers.attention(q, few_k, few_v, mask=bias, scale=0.1)", PRODUCTS, False),
    "into the values": ("layers.attention(q, k, layers.attention(q, k, v, causal=True), causal=True)", PRODUCTS, False),
    "twice": ("layers.attention(layers.attention(q, k, v, causal=True), k, v, causal=True, scale=1)", PRODUCTS, False),
}


def data():
    seen = np.broadcast_to(np.arange(S) >= np.array([0, 3]).reshape(B, 1, 1, 1), (B, 1, S, S)).copy()
    seen[1, :, :3] = False  # As left padding leaves them: queries that see no key.
    return {
        **{name: normal(B, H, S, D, seed=seed) for seed, name in enumerate("qkv")},
        **{name: normal(B, G, S, D, seed=seed) for seed, name in enumerate(("few_k", "few_v"))},
        "seen": seen,
        "bias": normal(1, H, S, S),
    }


def written(name):
    """The arguments for a command."""
    expression, _, is_static = FORMS[name]
    body = START.format(sizes=(B, S) if is_static else ("batch", "length")) + f'model.output("y", {expression})'
    return *recipe(body, head=HEAD), *inputs(**data())
