"""Graphs for the passes other than attention's. Each function writes one family."""

import numpy as np

from tensoracle_cli import layers

TOKENS = [{"batch": 2, "length": 5, "other": 5}, {"batch": 1, "length": 5, "other": 1}]
TOKENS += [{"batch": 3, "length": 7, "other": 1}]


def convolution(draft):
    """Stems and batch norms."""
    draft.set_shapes([{"batch": b, "height": h, "width": w} for b, h, w in ((2, 9, 12), (1, 16, 7), (1, 7, 7))])
    channels = draft.pick("channels", (1, 2, 3, 3, 4, 6))
    groups = draft.pick("groups", (1, 1, 1, 2)) if channels % 2 == 0 else 1
    magnitude = draft.magnitude("pixels")
    x = draft.input("x", ("batch", channels, "height", "width"), lambda shape: draft.normal(*shape) * magnitude)
    sizes = draft.pick("kernel", ((1, 1), (2, 2), (3, 3), (3, 3), (3, 2), (4, 4), (4, 4), (1, 4), (4, 3)))
    kernel = draft.normal(6, channels // groups, *sizes) * np.float32(draft.magnitude("weights") / 3)
    layer = draft.model.network.add_convolution_nd(x.raw, 6, sizes, kernel, *[draft.normal(6)][: draft.chance(0.5)])
    layer.num_groups = groups
    layer.stride_nd = draft.pick("stride", ((1, 1), (2, 2), (2, 2), (2, 2), (2, 2), (3, 3), (4, 4), (2, 1)))
    mode = draft.pick("padding", ("EXPLICIT_ROUND_DOWN",) * 8 + ("EXPLICIT_ROUND_UP", "SAME_UPPER"))
    layer.padding_mode = getattr(draft.trt.PaddingMode, mode)
    if mode == "EXPLICIT_ROUND_DOWN":
        layer.dilation_nd = draft.pick("dilation", ((1, 1),) * 6 + ((2, 1),))
        layer.pre_padding = draft.pick("before", ((0, 0), (1, 1), (3, 0)))
        layer.post_padding = draft.pick("after", ((0, 0), (1, 1), (0, 2)))
    convolved = layers.Tensor(draft.model, layer.get_output(0))
    y = convolved
    for _ in range(draft.pick("norms", (0, 1, 1, 2))):
        y = _scale(draft, y)
    sharing = draft.pick("sharing", (None, None, None, "output", "sum"))
    if sharing == "output":
        draft.model.output("convolved", convolved)
    draft.model.output("y", y + convolved if sharing == "sum" else y)


def _scale(draft, x):
    kind = draft.pick("scale", ("channels", "channels", "uniform", "no shift", "no scale", "squared", "rows"))
    axis = 2 if kind == "rows" and x.shape[2] > 0 else 1
    count = 1 if kind == "uniform" else x.shape[axis]
    none = draft.trt.Weights(draft.trt.float32)
    shift = none if kind == "no shift" else draft.normal(count)
    scale = none if kind == "no scale" else draft.normal(count) * np.float32(draft.magnitude("gain") ** 0.25)
    power = np.full(count, 2, np.float32) if kind == "squared" and draft.is_ordinary else none
    mode = draft.trt.ScaleMode.UNIFORM if kind == "uniform" else draft.trt.ScaleMode.CHANNEL
    return layers.Tensor(
        draft.model, draft.model.network.add_scale_nd(x.raw, mode, shift, scale, power, axis).get_output(0)
    )


def gelu(draft):
    draft.set_shapes(TOKENS)
    magnitude = draft.magnitude("values")
    x = draft.input("x", ("batch", "length", 16), lambda shape: draft.normal(*shape) * 3 * magnitude)
    if draft.chance(0.5):
        x = draft.linear(x, "up", 16)
    side = draft.pick("side", ("both", "both", "negative"))
    if side == "negative":
        x = -layers.maximum(x, -x)
        draft.is_ordinary = False  # The result is so small that an absolute tolerance is all that can be asked.
    spelling = draft.pick("spelling", ("layer", "layer", "erf", "written out", "tanh"))
    if spelling == "erf":
        y = draft.unary("ERF", x)
    elif spelling == "written out":
        y = x * 0.5 * (1 + draft.unary("ERF", x / 2**0.5))
    else:
        y = layers.gelu(x, approximate=spelling == "tanh")
    draft.model.output("y", y)


def gather(draft):
    draft.set_shapes(TOKENS)
    x = layers.relu(draft.input("x", ("batch", "length", 8)) * draft.magnitude("values"))
    runs = [np.arange(start, draft.random.randint(start + 1, 8)) for start in draft.numbers.integers(0, 8, 3).tolist()]
    indices = np.concatenate(runs[: draft.pick("runs", (1, 2, 2, 2, 3))])
    form = draft.pick("form", ("plain", "plain", "negative", "matrix", "reversed", "positions", "dynamic"))
    if form == "negative":
        indices = indices - 8
    elif form == "matrix":
        indices = indices[None]
    elif form == "reversed":
        indices = indices[::-1].copy()
    if form == "dynamic":
        x = x.transpose(0, 2, 1)
    y = layers.take(x, indices % 5, 1 if form == "positions" else 2) if form in ("positions", "dynamic") else None
    draft.model.output("y", layers.take(x, indices, 2) if y is None else y)


def products(draft):
    """Matmuls that read one tensor, in any spelling."""
    draft.set_shapes(TOKENS)
    x = draft.input("x", ("batch", "length", 12)) * draft.magnitude("values")
    network, operations = draft.model.network, draft.trt.MatrixOperation
    for index in range(draft.pick("count", (1, 2, 3, 4))):
        width = draft.pick("width", (1, 4, 6, 7, 12))
        weights = draft.normal(12, width) * np.float32(draft.magnitude("weights"))
        spelling = draft.pick("spelling", ("linear", "right", "left", "turned", "einsum", "split", "stack", "vector"))
        if spelling == "linear":
            y = draft.linear(x, f"linear{index}", width)
        elif spelling == "right":
            y = x @ weights
        elif spelling == "left":
            y = draft.model.constant(weights.T) @ x.transpose(0, 2, 1)
        elif spelling == "stack":
            y = x[:, None] @ np.stack([weights, -weights])
        else:
            if spelling == "turned":
                matrix = draft.model.constant(weights[None])
                layer = network.add_matrix_multiply(matrix.raw, operations.TRANSPOSE, x.raw, operations.TRANSPOSE)
            elif spelling == "vector":
                vector = draft.model.constant(weights[None, :, 0])
                layer = network.add_matrix_multiply(x.raw, operations.NONE, vector.raw, operations.VECTOR)
            elif spelling == "einsum":
                layer = network.add_einsum([x.raw, draft.model.constant(weights).raw], "blk,kn->nbl")
            else:
                stacked = draft.model.constant(np.stack([weights, 2 * weights], 1))
                layer = network.add_einsum([x.raw, stacked.raw], "blk,khn->bhln")
            y = layers.Tensor(draft.model, layer.get_output(0))
        draft.model.output(f"y{index}", y)


def unused_rows(draft):
    """A few positions are picked after layers that treat each alone, or after one that does not."""
    draft.set_shapes(TOKENS)
    x = draft.input("x", ("batch", "length", 8))
    other = draft.input("other", ("batch", "other", 8))
    draft.weights |= {"norm.weight": 1 + draft.normal(8) / 4, "norm.bias": draft.normal(8)}
    y = draft.linear(x, "first", 8, draft.magnitude("weights"))
    steps = {
        "linear": lambda index: draft.linear(y, f"linear{index}", 8),
        "gated": lambda index: draft.linear(y, f"up{index}", 8) * layers.sigmoid(draft.linear(y, f"gate{index}", 8)),
        "residual": lambda _: y + x,
        "broadcast": lambda _: y + other,
        "from the broadcast": lambda index: y + draft.linear(other, f"other{index}", 8),
        "chosen": lambda _: layers.where(other > 0, y, 0.5),
        "layer norm": lambda _: layers.layer_norm(y, "norm"),
        "rms norm": lambda _: layers.rms_norm(y, "norm"),
        "split": lambda _: layers.tanh(y.reshape(0, 0, 2, 4)).reshape(0, 0, 8),
        "reversed channels": lambda _: y[:, :, ::-1],
        "reversed positions": lambda _: y[:, ::-1],
        "centred": lambda _: y - y.mean(1, keepdims=True),
        "softmax over positions": lambda _: layers.softmax(layers.tanh(y), 1),
        "mixed": lambda _: layers.tanh(y) @ (x.transpose(0, 2, 1) @ x) / 8,
        "regrouped": lambda _: y.reshape(0, 8, -1).transpose(0, 2, 1),
    }
    for index in range(draft.pick("steps", (1, 2, 3, 4))):
        y = steps[draft.pick("step", steps)](index)
        if draft.chance(0.1):
            draft.model.output(f"tap{index}", y)
    choosers = {
        "first": lambda: y[:, 0],
        "last": lambda: y[:, -1],
        "run": lambda: y[:, 1:4:2],
        "list": lambda: layers.take(y, [4, 0, 4], 1),
        "computed": lambda: layers.take(y, layers.positions(x, 1).max(0), 1),
        "of the batch": lambda: y[0],
        "of the channels": lambda: layers.take(y, [1, 5], 2),
        "twice": lambda: draft.linear(layers.take(y, [0, 2, 3], 1), "head", 8)[:, 1],
    }
    for index in range(draft.pick("choosers", (1, 1, 1, 2))):
        draft.model.output(f"y{index}", choosers[draft.pick("chooser", choosers)]())
