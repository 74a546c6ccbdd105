"""Helpers for writing a recipe as plain fp32 mathematics.

A layer with weights is named after them: `encoder.layer.0.output.dense`. Each layer that follows is named after
the last such layer and what it does: `encoder.layer.0.output.dense:gelu`.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from tensoracle_cli.arrays import Array, carrier
from tensoracle_cli.declaration import TensorSpec, format_shape
from tensoracle_cli.dtypes import DTYPE_OF_TENSORRT
from tensoracle_cli.errors import InputError, listing
from tensoracle_cli.network.facade import facade, trt_dtype
from tensoracle_cli.network.slicing import Indexer
from tensoracle_cli.tensors.codes import decoded
from tensoracle_cli.tensors.weights import Weights

__all__ = [
    *("Model", "Tensor", "attention", "batch_norm", "concat", "conv", "embedding", "gelu", "layer_norm", "linear"),
    *("max_pool", "maximum", "positions", "relu", "rms_norm", "sigmoid", "silu", "softmax", "sqrt", "take", "tanh"),
    "where",
]

_HIDDEN = -3e4  # Its softmax weight is exactly 0, and fp16 can hold it.

Operand: TypeAlias = "Tensor | float | Array"


class Model:
    """A network under construction, and the weights that its layers take by name."""

    def __init__(self, network: Any, weights: Mapping[str, Array] | None = None) -> None:
        self.network = network
        self.weights: Mapping[str, Array] = {} if weights is None else weights
        self._trt = facade()
        self._owner = "input"
        self._used: Counter[str] = Counter()

    def input(self, name: str, dtype: Any, shape: Sequence[int | str]) -> "Tensor":
        """An axis given as -1 or by a name is dynamic. Axes of one name must be equal at run time."""
        spec = TensorSpec(dtype, [-1 if isinstance(size, str) else size for size in shape])
        raw = self.network.add_input(name, trt_dtype(spec.dtype), spec.shape)
        for axis, size in enumerate(shape):
            if isinstance(size, str):
                raw.set_dimension_name(axis, size)
        return Tensor(self, raw)

    def output(self, name: str, x: "Tensor") -> None:
        if x.raw.is_network_input or x.raw.is_network_output:
            x = self._add("copy", self.network.add_identity(x.raw))
        x.raw.name = name
        self.network.mark_output(x.raw)

    def constant(self, values: ArrayLike) -> "Tensor":
        """Floats become fp32."""
        array = np.asarray(values)
        array = array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array
        return self._add("constant", self.network.add_constant(array.shape, array))

    def _weight(self, key: str) -> Array:
        if isinstance(self.weights, Weights):
            return decoded(self.weights, key)
        return self.weights[key].astype(np.float32, copy=False)

    def _enter(self, name: str) -> None:
        self._owner = name

    def _add(self, role: str | None, layer: Any) -> "Tensor":
        name = self._owner if role is None else f"{self._owner}:{role}"
        self._used[name] += 1
        count = self._used[name]
        layer.name = name if count == 1 else f"{name}{':use' if role is None else ''}{count}"
        return Tensor(self, layer.get_output(0))

    def _parameter(self, role: str, values: Array, rank: int, trailing: int = 0) -> "Tensor":
        shaped = values.reshape([*[1] * (rank - values.ndim - trailing), *values.shape, *[1] * trailing])
        return self._add(role, self.network.add_constant(shaped.shape, shaped))


class Tensor:
    """A TensorRT tensor with NumPy's operators and broadcasting. `raw` is the ITensor."""

    __array_ufunc__ = None  # So that `array * tensor` comes here.
    __iter__ = None  # Python would iterate by indexing, without end.

    def __init__(self, model: Model, raw: Any) -> None:
        self.model = model
        self.raw = raw

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.raw.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, index: Any) -> "Tensor":
        """NumPy's basic indexing: integers, slices, None and `...`."""
        indexer = Indexer(self.model.network, lambda role, layer: self.model._add(role, layer).raw)
        return Tensor(self.model, indexer.index(self.raw, index))

    def __add__(self, other: Operand) -> "Tensor":
        return _binary("add", "SUM", self, other)

    def __sub__(self, other: Operand) -> "Tensor":
        return _binary("subtract", "SUB", self, other)

    def __rsub__(self, other: Operand) -> "Tensor":
        return _binary("subtract", "SUB", other, self)

    def __mul__(self, other: Operand) -> "Tensor":
        return _binary("multiply", "PROD", self, other)

    def __truediv__(self, other: Operand) -> "Tensor":
        return _binary("divide", "DIV", self, other)

    def __rtruediv__(self, other: Operand) -> "Tensor":
        return _binary("divide", "DIV", other, self)

    def __gt__(self, other: "Tensor | float") -> "Tensor":
        return _binary("greater", "GREATER", self, other)

    def __lt__(self, other: "Tensor | float") -> "Tensor":
        return _binary("less", "LESS", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> "Tensor":
        return _unary("NEG", self)

    def __bool__(self) -> bool:
        raise InputError("a tensor has no value while the network is defined", hint="Use layers.where.")

    def __matmul__(self, other: Operand) -> "Tensor":
        (a, b) = _aligned(self, other)
        plain = self.model._trt.MatrixOperation.NONE
        return self.model._add("matmul", self.model.network.add_matrix_multiply(a.raw, plain, b.raw, plain))

    def astype(self, dtype: Any) -> "Tensor":
        return self.model._add("cast", self.model.network.add_cast(self.raw, trt_dtype(TensorSpec(dtype, ()).dtype)))

    def reshape(self, *shape: int) -> "Tensor":
        """0 keeps the size of the axis at that position, and one -1 takes what is left."""
        layer = self.model.network.add_shuffle(self.raw)
        layer.reshape_dims = shape
        return self.model._add("reshape", layer)

    def transpose(self, *axes: int) -> "Tensor":
        layer = self.model.network.add_shuffle(self.raw)
        layer.first_transpose = [axis % self.ndim for axis in axes]
        return self.model._add("transpose", layer)

    def sum(self, axis: int | Sequence[int], *, keepdims: bool = False) -> "Tensor":
        return self._reduce("sum", "SUM", axis, keepdims)

    def mean(self, axis: int | Sequence[int], *, keepdims: bool = False) -> "Tensor":
        return self._reduce("mean", "AVG", axis, keepdims)

    def max(self, axis: int | Sequence[int], *, keepdims: bool = False) -> "Tensor":
        return self._reduce("max", "MAX", axis, keepdims)

    def _reduce(self, role: str, op: str, axis: int | Sequence[int], keepdims: bool) -> "Tensor":
        mask = sum(1 << each % self.ndim for each in ([axis] if isinstance(axis, int) else axis))
        operation = getattr(self.model._trt.ReduceOperation, op)
        return self.model._add(role, self.model.network.add_reduce(self.raw, operation, mask, keepdims))

    def _ranked(self, rank: int) -> "Tensor":
        if self.ndim == rank:
            return self
        axes = self.model.constant(np.arange(rank - self.ndim))
        return self.model._add("expand", self.model.network.add_unsqueeze(self.raw, axes.raw))


def _aligned(*operands: Operand, like: Tensor | None = None) -> list[Tensor]:
    """Tensors of one rank. Numbers and arrays take the type of `like`, or else of the first tensor."""
    like = like if like is not None else next(each for each in operands if isinstance(each, Tensor))
    rank = max(like.ndim, *(each.ndim if isinstance(each, Tensor) else np.ndim(each) for each in operands))
    dtype = DTYPE_OF_TENSORRT[like.raw.dtype.name]

    def lifted(values: float | Array) -> Tensor:
        array = np.asarray(values, carrier(dtype))
        if array.dtype.kind != "f" and not np.array_equal(array, values):
            raise InputError(f"{values} is not a value of the tensor's type, {dtype}", hint="Call astype first.")
        made = like.model._parameter("constant", array, rank)
        return made if array.dtype.name == dtype else made.astype(dtype)

    return [each._ranked(rank) if isinstance(each, Tensor) else lifted(each) for each in operands]


def _binary(role: str, op: str, first: Operand, second: Operand) -> Tensor:
    a, b = _aligned(first, second)
    return a.model._add(
        role, a.model.network.add_elementwise(a.raw, b.raw, getattr(a.model._trt.ElementWiseOperation, op))
    )


def _unary(op: str, x: Tensor) -> Tensor:
    return x.model._add(op.lower(), x.model.network.add_unary(x.raw, getattr(x.model._trt.UnaryOperation, op)))


def _activation(role: str, kind: str, x: Tensor) -> Tensor:
    return x.model._add(role, x.model.network.add_activation(x.raw, getattr(x.model._trt.ActivationType, kind)))


def linear(x: Tensor, name: str, *, weight: str | None = None) -> Tensor:
    """x @ W.T + b, from `name.weight` and, if there is one, `name.bias`. `weight` names a tied weight instead."""
    model = x.model
    operation = x.model._trt.MatrixOperation
    model._enter(name)
    matrix = model._parameter("weight", model._weight(weight or f"{name}.weight"), x.ndim)
    y = model._add(None, model.network.add_matrix_multiply(x.raw, operation.NONE, matrix.raw, operation.TRANSPOSE))
    return _binary("bias", "SUM", y, model._weight(f"{name}.bias")) if f"{name}.bias" in model.weights else y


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
    shapes = [part.shape for part in (query, key, value)]
    if any(len(shape) != 4 or min(shape[1], shape[3]) < 1 for shape in shapes) or shapes[0][1] % shapes[1][1]:
        raise InputError(
            f"attention cannot take a query, key and value of the shapes {listing(map(format_shape, shapes))}",
            hint="Each is (batch, heads, tokens, width), with static heads and width, and whole groups of heads.",
        )
    heads = shapes[0][1]
    groups = shapes[1][1]

    def grouped(x: Tensor) -> Tensor:
        """(batch, groups, heads in a group, ...), so that a key broadcasts over its group."""
        count = min(groups, x.shape[1])
        split = (0, 0, 0, count, x.shape[1] // count)
        return x if heads == groups else x.transpose(0, 2, 3, 1).reshape(*split).transpose(0, 3, 4, 1, 2)

    future = positions(key, 2) > positions(query, 2).reshape(-1, 1) if causal else None
    scores = grouped(query) @ grouped(key.transpose(0, 1, 3, 2)) * (shapes[0][3] ** -0.5 if scale is None else scale)
    mask = None if mask is None else grouped(mask._ranked(4))
    if mask is not None and mask.raw.dtype.name != "BOOL":
        scores = scores + mask
        mask = None
    if mask is not None:
        scores = where(mask if future is None else _binary("and", "AND", mask, _unary("NOT", future)), scores, _HIDDEN)
    elif future is not None:
        scores = where(future, _HIDDEN, scores)
    mixed = softmax(scores) @ grouped(value)
    return mixed if heads == groups else mixed.reshape(0, heads, -1, shapes[2][3])


def relu(x: Tensor) -> Tensor:
    return _activation("relu", "RELU", x)


def gelu(x: Tensor, *, approximate: bool = False) -> Tensor:
    """GELU with erf, or with tanh where `approximate` is set."""
    return _activation("gelu", "GELU_TANH" if approximate else "GELU_ERF", x)


def sigmoid(x: Tensor) -> Tensor:
    return _activation("sigmoid", "SIGMOID", x)


def tanh(x: Tensor) -> Tensor:
    return _activation("tanh", "TANH", x)


def silu(x: Tensor) -> Tensor:
    return x * sigmoid(x)


def sqrt(x: Tensor) -> Tensor:
    return _unary("SQRT", x)


def maximum(a: Tensor, b: Operand) -> Tensor:
    return _binary("maximum", "MAX", a, b)


def where(condition: Tensor, then: Operand, otherwise: Operand) -> Tensor:
    model = condition.model
    like = next((each for each in (then, otherwise) if isinstance(each, Tensor)), None)
    parts = _aligned(condition, then, otherwise, like=model.constant(0.0) if like is None else like)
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
