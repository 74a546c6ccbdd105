"""The layers that models are made of."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from tensoracle_cli.declaration import format_shape
from tensoracle_cli.errors import InputError, listing
from tensoracle_cli.layers.tensors import Operand, Tensor, activation, aligned, binary, unary

HIDDEN = -3e4  # Its softmax weight is exactly 0, and fp16 can hold it.


def linear(x: Tensor, name: str, *, weight: str | None = None) -> Tensor:
    """x @ W.T + b, from `name.weight` and, if there is one, `name.bias`. `weight` names a tied weight instead."""
    model = x.model
    operation = x.model._trt.MatrixOperation
    model._enter(name)
    matrix = model._parameter("weight", model._weight(weight or f"{name}.weight"), x.ndim)
    y = model._add(None, model.network.add_matrix_multiply(x.raw, operation.NONE, matrix.raw, operation.TRANSPOSE))
    return binary("bias", "SUM", y, model._weight(f"{name}.bias")) if f"{name}.bias" in model.weights else y


def conv(x: Tensor, name: str, *, stride: int = 1, padding: int | None = None, dilation: int = 1) -> Tensor:
    """The kernel's size and the groups come from `name.weight`. The default padding keeps the size at stride 1."""
    model = x.model
    model._enter(name)
    kernel = model._weight(f"{name}.weight")
    bias = [model._weight(f"{name}.bias")] if f"{name}.bias" in model.weights else []
    sizes = kernel.shape[2:]
    layer = model.network.add_convolution_nd(x.raw, len(kernel), sizes, kernel, *bias)
    layer.stride_nd = [stride] * len(sizes)
    layer.dilation_nd = [dilation] * len(sizes)
    layer.padding_nd = [dilation * (size - 1) // 2 if padding is None else padding for size in sizes]
    layer.num_groups = max(1, x.shape[1] // kernel.shape[1])
    return model._add(None, layer)


def embedding(ids: Tensor, name: str) -> Tensor:
    model = ids.model
    model._enter(name)
    table = model._parameter("weight", model._weight(f"{name}.weight"), 2)
    return model._add(None, model.network.add_gather(table.raw, ids.raw, 0))


def layer_norm(x: Tensor, name: str, *, eps: float = 1e-5) -> Tensor:
    """Over the last axis. Old checkpoints call the weight and bias gamma and beta."""
    model = x.model
    model._enter(name)
    keys = ("gamma", "beta") if f"{name}.gamma" in model.weights else ("weight", "bias")
    scale, shift = (model._parameter(key, model._weight(f"{name}.{key}"), x.ndim) for key in keys)
    layer = model.network.add_normalization_v2(x.raw, scale.raw, shift.raw, 1 << x.ndim - 1)
    layer.epsilon = eps
    return model._add(None, layer)


def rms_norm(x: Tensor, name: str, *, eps: float = 1e-5) -> Tensor:
    x.model._enter(name)
    return x / sqrt((x * x).mean(-1, keepdims=True) + eps) * x.model._weight(f"{name}.weight")


def batch_norm(x: Tensor, name: str, *, eps: float = 1e-5) -> Tensor:
    """Batch normalization with the running statistics, over axis 1."""
    model = x.model
    model._enter(name)
    weight, bias, mean, variance = (
        model._weight(f"{name}.{key}") for key in ("weight", "bias", "running_mean", "running_var")
    )
    scale = weight / np.sqrt(variance + np.float32(eps))
    mode = model._trt.ScaleMode.CHANNEL
    no_power = model._trt.Weights(model._trt.float32)
    return model._add(None, model.network.add_scale_nd(x.raw, mode, bias - mean * scale, scale, no_power, 1))


def max_pool(x: Tensor, size: int, *, stride: int, padding: int = 0) -> Tensor:
    axes = x.ndim - 2
    layer = x.model.network.add_pooling_nd(x.raw, x.model._trt.PoolingType.MAX, [size] * axes)
    layer.stride_nd = [stride] * axes
    layer.padding_nd = [padding] * axes
    return x.model._add("max_pool", layer)


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    if x.ndim == 1:  # TensorRT's needs two axes.
        return softmax(x.reshape(1, -1)).reshape(-1)
    layer = x.model.network.add_softmax(x.raw)
    layer.axes = 1 << axis % x.ndim
    return x.model._add("softmax", layer)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """softmax(scale * Q K^T) V, on (batch, heads, tokens, width). Keys and values may have fewer heads.

    A bool mask is true where a query sees a key, and a float one is added to the scores. With `causal`, query i sees
    the keys up to i. The scale is 1 / sqrt(width) unless it is given.
    """
    require_heads(query, key, value)
    heads = query.shape[1]
    groups = key.shape[1]

    def grouped(x: Tensor) -> Tensor:
        """(batch, groups, heads in a group, ...), so that a key broadcasts over its group."""
        count = min(groups, x.shape[1])
        split = (0, 0, 0, count, x.shape[1] // count)
        return x if heads == groups else x.transpose(0, 2, 3, 1).reshape(*split).transpose(0, 3, 4, 1, 2)

    future = positions(key, 2) > positions(query, 2).reshape(-1, 1) if causal else None
    scores = grouped(query) @ grouped(key.transpose(0, 1, 3, 2)) * (query.shape[3] ** -0.5 if scale is None else scale)
    mask = None if mask is None else grouped(mask._ranked(4))
    if mask is not None and mask.raw.dtype.name != "BOOL":
        scores = scores + mask
        mask = None
    if mask is not None:
        scores = where(mask if future is None else binary("and", "AND", mask, unary("NOT", future)), scores, HIDDEN)
    elif future is not None:
        scores = where(future, HIDDEN, scores)
    mixed = softmax(scores) @ grouped(value)
    return mixed if heads == groups else mixed.reshape(0, heads, -1, value.shape[3])


def require_heads(query: Tensor, key: Tensor, value: Tensor) -> None:
    shapes = [part.shape for part in (query, key, value)]
    if any(len(shape) != 4 or min(shape[1], shape[3]) < 1 for shape in shapes) or shapes[0][1] % shapes[1][1]:
        raise InputError(
            f"attention cannot take a query, key and value of the shapes {listing(map(format_shape, shapes))}",
            hint="Each is (batch, heads, tokens, width), with static heads and width, and whole groups of heads.",
        )


def relu(x: Tensor) -> Tensor:
    return activation("relu", "RELU", x)


def gelu(x: Tensor, *, approximate: bool = False) -> Tensor:
    """GELU with erf, or with tanh where `approximate` is set."""
    return activation("gelu", "GELU_TANH" if approximate else "GELU_ERF", x)


def sigmoid(x: Tensor) -> Tensor:
    return activation("sigmoid", "SIGMOID", x)


def tanh(x: Tensor) -> Tensor:
    return activation("tanh", "TANH", x)


def silu(x: Tensor) -> Tensor:
    return x * sigmoid(x)


def sqrt(x: Tensor) -> Tensor:
    return unary("SQRT", x)


def maximum(a: Tensor, b: Operand) -> Tensor:
    return binary("maximum", "MAX", a, b)


def where(condition: Tensor, then: Operand, otherwise: Operand) -> Tensor:
    model = condition.model
    like = next((each for each in (then, otherwise) if isinstance(each, Tensor)), None)
    parts = aligned(condition, then, otherwise, like=model.constant(0.0) if like is None else like)
    return model._add("where", model.network.add_select(*(part.raw for part in parts)))


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    layer = parts[0].model.network.add_concatenation([part.raw for part in parts])
    layer.axis = axis % parts[0].ndim
    return parts[0].model._add("concat", layer)


def take(x: Tensor, indices: "Tensor | ArrayLike", axis: int) -> Tensor:
    """Gather along an axis, as np.take does. An index on a dynamic axis must not be negative."""
    chosen = indices if isinstance(indices, Tensor) else x.model.constant(indices)
    return x.model._add("take", x.model.network.add_gather(x.raw, chosen.raw, axis % x.ndim))


def positions(x: Tensor, axis: int) -> Tensor:
    """0, 1, 2 and so on, as many as the axis is long at run time."""
    model = x.model
    length = take(model._add("shape", model.network.add_shape(x.raw)), [axis % x.ndim], 0)
    layer = model.network.add_fill((1,), model._trt.FillOperation.LINSPACE, model._trt.int32)
    for position, part in enumerate((length, model.constant(np.int32(0)), model.constant(np.ones(1, np.int32)))):
        layer.set_input(position, part.raw)
    return model._add("positions", layer)
