"""Attention under masks that a rewrite can get wrong."""

import numpy as np

from helpers import inputs, normal, recipe

START = """
    q = model.input("q", "float32", (2, 2, -1, 16))
    k, v = (model.input(name, "float32", (2, 2, {keys}, 16)) for name in "kv")
    real = model.input("real", "float32", (2, 1, 1, {keys}))
    at = layers.positions(q, 2)
    future = at > at.reshape(-1, 1)
    scores = q @ k.transpose(0, 1, 3, 2) / 4
    padding = (1 - real) * float(np.finfo(np.float32).min)
    model.output("y", layers.softmax({masked}) @ v)
"""
MASKED = {
    "a step of decoding": ("layers.where(future, -np.inf, scores)", 1),
    "padding, then causal": ("layers.where(future, -np.inf, scores + padding)", 6),
    "causal, then padding": ("layers.where(future, -np.inf, scores) + padding", 6),
    "soft masks that come level": ("layers.where(future, -1e4, scores + (1 - real) * -1e4)", 6),
    "scaled, so not rewritten": ("(layers.where(future, -np.inf, scores) + padding) / 2", 6),
}


def attention(name, size=1.0):
    masked, queries = MASKED[name]
    real = np.float32(np.arange(6) >= np.array([0, 3]).reshape(2, 1, 1, 1))  # Padded on the left.
    data = inputs(q=normal(2, 2, queries, 16) * size, k=normal(2, 2, 6, 16, seed=1), v=normal(2, 2, 6, 16), real=real)
    return *recipe(START.format(keys=-1, masked=masked)), *data


BOUNDS = {"fp16": 3e-3, "bf16": 0.02}


def notes_of_a_check(cli, name, precision, device):
    line = ("check", *attention(name), "-p", precision, "--max-rel-l2", BOUNDS[precision], "--device", device, "--json")
    return cli(*line).json["precisions"][precision]["notes"]
