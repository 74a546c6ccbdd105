"""Random recipes: shared weights, branches, layers that are added before those they read, and loops."""

import numpy as np
from hypothesis import strategies as st

from helpers import inputs, normal, recipe

WIDTH, ROWS = 32, 3

# Each takes tensors of rows x 32 and gives one. The layers with weights are named, so that they can be counted.
HEAD = """
def named(model, layer, name):
    layer.name = f"{name}{model.network.num_layers}"
    return layers.Tensor(model, layer.get_output(0))

def late(a):
    '''The second convolution is added first, and wired up afterwards.'''
    model, image = a.model, a.reshape(0, 32, 1, 1)
    second, first = (model.network.add_convolution_nd(image.raw, 32, (1, 1), model.weights["point"]) for _ in "21")
    second.name, first.name = f"second{model.network.num_layers}", f"first{model.network.num_layers}"
    second.set_input(0, first.get_output(0))
    return layers.Tensor(model, second.get_output(0)).reshape(0, 32)

def einsum(a, equation, *shape):
    model = a.model
    weights = model.constant(model.weights["fc.weight"].reshape(shape))
    return named(model, model.network.add_einsum([a.raw, weights.raw], equation), "einsum")

def looped(a, b, count):
    model = a.model
    loop = model.network.add_loop()
    loop.add_trip_limit(model.constant(np.int32(count)).raw, trt.TripLimit.COUNT)
    state = loop.add_recurrence(a.raw)
    state.set_input(1, (layers.tanh(layers.linear(layers.Tensor(model, state.get_output(0)), "fc")) + b).raw)
    return named(model, loop.add_loop_output(state.get_output(0), trt.LoopOutput.LAST_VALUE), "loop")
"""
STEPS = [
    "layers.linear(a, 'fc')",
    "a @ shared",
    "(shared @ a.transpose(1, 0)).transpose(1, 0)",
    "einsum(a, 'rk,nk->rn', 32, 32)",
    "einsum(a.reshape(0, 4, 8), 'rab,mbna->nrm', 2, 8, 16, 4).transpose(1, 0, 2).reshape(0, 32)",
    "layers.conv(a.reshape(0, 16, 2, 1), 'conv').reshape(0, 32)",
    "layers.batch_norm(layers.conv(a.reshape(0, 16, 2, 1), 'conv'), 'bn').reshape(0, 32)",
    "late(a)",
    "looped(a, b, 3)",
    "layers.linear(a, 'fc') * layers.sigmoid(a @ shared)",
    "layers.attention(a.reshape(1, -1, 2, 16).transpose(0, 2, 1, 3), *[b.reshape(1, 1, -1, 16)] * 2, causal=True)"
    ".reshape(-1, 32)",
    "a + b",
    "a * layers.tanh(b)",
    "layers.tanh(a * a)",
    "layers.gelu(a) - 0.5",
    "layers.softmax(a)",
    "layers.layer_norm(a, 'norm')",
    "layers.rms_norm(a, 'norm')",
    "layers.where(a > b, a, -1e9) * 1e-9",
    "a - a.mean(0, keepdims=True) / 2",
    "layers.softmax(a @ b.transpose(1, 0) / 6) @ b",
    "layers.take(layers.concat([a, b], 1), np.arange(0, 64, 2), 1)",
]

programs = st.tuples(
    st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 2), st.integers(0, 9)), min_size=2, max_size=7),
    st.sets(st.integers(0, 9), max_size=2),
)


def written(program):
    """The recipe with its weights, and the arguments that give it data. What no output reads is left dead."""
    steps, tapped = program
    lines = ['t = [model.input("x", "float32", (-1, 32))]', "t.append(layers.linear(t[0], 'fc'))"]
    lines.append("shared = model.constant(weights['shared'])")
    lines += [f"a, b = t[-1 - {i} % len(t)], t[{j} % len(t)]; t.append({step})" for step, i, j in steps]
    lines += ['model.output("flag", t[-1] > 0)', 'model.output("y", t[-1] + t[1])']
    lines += [f'model.output("tap{i}", t[{i} % len(t)])' for i in sorted(tapped)]
    weights = {
        "fc__weight": normal(32, 32) / 6,
        "fc__bias": normal(32),
        "shared": normal(32, 32, seed=1) / 6,
        "point": normal(32, 32, 1, 1) / 6,
        "conv__weight": normal(16, 16, 3, 3) / 6,
        "conv__bias": normal(16),
        "norm__weight": np.ones(32),
        "norm__bias": np.zeros(32),
        **{f"bn__{name}": 1 + normal(16, seed=seed) / 8 for seed, name in enumerate(("weight", "running_var"))},
        **{f"bn__{name}": normal(16, seed=seed) for seed, name in enumerate(("bias", "running_mean"), 2)},
    }
    return recipe("\n".join(lines), head=HEAD, **weights), inputs(x=normal(ROWS, WIDTH))
