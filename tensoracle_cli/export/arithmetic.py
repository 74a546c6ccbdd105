"""Writers of the layers that compute. Each takes the scope, the layer's inputs by number, and its attributes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx_ir import Value

from tensoracle_cli.arrays import Array
from tensoracle_cli.dtypes import is_float
from tensoracle_cli.export.scope import Scope
from tensoracle_cli.ir.operators import Op
from tensoracle_cli.oracle.ops.modes import axes_of

# The others are TensorRT's names, with a capital.
_NAMES = {
    "SUM": "Add",
    "PROD": "Mul",
    "RECIP": "Reciprocal",
    "ISINF": "IsInf",
    "ISNAN": "IsNaN",
    "LEAKY_RELU": "LeakyRelu",
    "HARD_SIGMOID": "HardSigmoid",
    "THRESHOLDED_RELU": "ThresholdedRelu",
}
_PARAMETERS = {
    **dict.fromkeys(("LEAKY_RELU", "ELU", "THRESHOLDED_RELU"), ("alpha",)),
    "SELU": ("alpha", "gamma"),
    "HARD_SIGMOID": ("alpha", "beta"),
}


def _named(name: str) -> str:
    return _NAMES.get(name, name.capitalize())


def _times(s: Scope, x: Value, factor: float) -> Value:
    return x if factor == 1 else s.add("Mul", x, s.like(factor, x))


def elementwise(s: Scope, a: int, b: int, *, op: str) -> Value:
    if op != "FLOOR_DIV":
        return s.add(_named(op), s[a], s[b])
    if is_float(s.dtype(a)):
        return s.add("Floor", s.add("Div", s[a], s[b]))
    return s.add("Div", s.add("Sub", s[a], s.add("Mod", s[a], s[b])), s[b])


def unary(s: Scope, x: int, *, op: str) -> Value:
    return s.add(_named(op), s[x])


def activation(s: Scope, x: int, *, type: str, alpha: float, beta: float) -> Value:
    value = s[x]
    if type == "CLIP":
        if is_float(s.dtype(x)):
            return s.add("Clip", value, s.like(alpha, value), s.like(beta, value))
        ends = np.iinfo(s.dtype(x))
        low, high = (s.like(int(min(max(each, ends.min), ends.max)), value) for each in (alpha, beta))
        return s.add("Max", s.add("Min", value, high), low)
    if type in ("SOFTPLUS", "SCALED_TANH"):
        return _times(s, s.add(_named(type.removeprefix("SCALED_")), _times(s, value, beta)), alpha)
    if not type.startswith("GELU"):
        return s.add(_named(type), value, **dict[str, Any](zip(_PARAMETERS.get(type, ()), (alpha, beta), strict=False)))
    if s.file.opset >= 20:
        return s.add("Gelu", value, approximate="tanh" if type == "GELU_TANH" else "none")
    if type == "GELU_ERF":
        gate = s.add("Erf", s.add("Div", value, s.like(math.sqrt(2), value)))
    else:
        cube = s.add("Mul", value, s.add("Mul", value, value))
        gate = s.add("Tanh", _times(s, s.add("Add", value, _times(s, cube, 0.044715)), math.sqrt(2 / math.pi)))
    return _times(s, s.add("Mul", value, s.add("Add", gate, s.like(1, value))), 0.5)


def scale(s: Scope, x: int, *, mode: str, channel_axis: int, **terms: Array | None) -> Value:
    sizes = s.shape(x)[channel_axis:]
    value = s[x]
    shape = {"UNIFORM": (), "CHANNEL": (-1, *[1] * (len(sizes) - 1)), "ELEMENTWISE": sizes}[mode]
    for role, op_type in (("scale", "Mul"), ("shift", "Add"), ("power", "Pow")):
        if (values := terms[role]) is not None:
            value = s.add(op_type, value, s.like(np.asarray(values).reshape(shape), value))
    return value


def reduce(s: Scope, x: int, *, op: str, axes: int, keep_dims: bool) -> Value:
    op_type = f"Reduce{'Mean' if op == 'AVG' else op.capitalize()}"
    return s.reduce(op_type, s[x], axes_of(axes), keep=keep_dims) if axes else s[x]


def softmax(s: Scope, x: int, *, axes: int) -> Value:
    return s.add("Softmax", s[x], axis=axes_of(axes)[0])


def cumulative(s: Scope, x: int, axis: int, *, op: str, exclusive: bool, reverse: bool) -> Value:
    return s.add("CumSum", s[x], s.integers(axis, shape=()), exclusive=int(exclusive), reverse=int(reverse))


def top_k(s: Scope, x: int, count: int | None = None, *, op: str, axes: int, k: int | None) -> Sequence[Value]:
    inputs = s[x], s.integers(count, k, shape=[1])
    return s.several("TopK", inputs, [s.dtype(x), "int64"], axis=axes_of(axes)[0], largest=int(op == "MAX"))


def lrn(s: Scope, x: int, *, alpha: float, beta: float, k: float, window_size: int) -> Value:
    return s.add("LRN", s[x], alpha=alpha, beta=beta, bias=k, size=window_size)


def normalization(s: Scope, x: int, scale: int, bias: int, *, axes: int, epsilon: float, num_groups: int) -> Value:
    shape = s.shape(x)
    over = axes_of(axes)
    value = s[x]
    parameters = {s.shape(scale), s.shape(bias)}

    def flat(tensor: int, sizes: Sequence[int]) -> Value:
        if (values := s.known(tensor)) is None:
            return s.reshape(s[tensor], sizes)
        return s.constant(values.reshape(sizes), name=s.graph.constant_name(tensor))

    if num_groups == 1 and over == tuple(range(over[0], len(shape))):
        if parameters == {(*[1] * over[0], *shape[over[0] :])} and -1 not in shape[over[0] :]:
            inputs = (flat(each, shape[over[0] :]) for each in (scale, bias))
            return s.add("LayerNormalization", value, *inputs, axis=over[0], epsilon=epsilon)
        if over[0] == 2 and parameters == {(1, shape[1], *[1] * len(over))}:
            return s.add("InstanceNormalization", value, flat(scale, [-1]), flat(bias, [-1]), epsilon=epsilon)
    if num_groups > 1:
        if any(sizes[1] not in (1, shape[1]) for sizes in parameters):
            raise s.refusal("its scale and bias are for each group")
        plain = (s.like([each] * num_groups, value) for each in (1, 0))
        grouped = s.add("InstanceNormalization", s.reshape(value, [0, num_groups, -1]), *plain, epsilon=epsilon)
        normal = s.add("Reshape", grouped, s.add("Shape", value))
    else:
        wide = s.cast(value, "float32")
        centred = s.add("Sub", wide, s.reduce("ReduceMean", wide, over))
        variance = s.add("Add", s.reduce("ReduceMean", s.add("Mul", centred, centred), over), s.like(epsilon, wide))
        normal = s.cast(s.add("Div", centred, s.add("Sqrt", variance)), s.dtype(x))
    return s.add("Add", s.add("Mul", normal, s[scale]), s[bias])


def matrix_multiply(s: Scope, a: int, b: int, *, op0: str, op1: str) -> Value:
    keeps_rank = "VECTOR" not in (op0, op1)
    left = _operand(s, a, op0, -2, may_flatten=False)
    product = s.add("MatMul", left, _operand(s, b, op1, -1, may_flatten=keeps_rank))
    vectors = [axis for axis, op in ((-2, op0), (-1, op1)) if op == "VECTOR"]
    return s.add("Squeeze", product, s.constant(vectors, "int64")) if vectors else product


def _operand(s: Scope, tensor: int, op: str, new_axis: int, *, may_flatten: bool) -> Value:
    """Weights lose the leading axes that only TensorRT needs. Codes stay N x K, which is three times as fast."""
    if op == "VECTOR":
        return s.unsqueeze(s[tensor], [new_axis])
    node = s.graph.producer.get(tensor)
    shape = s.shape(tensor)
    if node and may_flatten and tensor in s.graph.constants and math.prod(shape[:-2]) == 1:
        if s.is_stored(tensor) and len(s.graph.consumers[tensor]) == 1:
            return s.stored(
                tensor, lambda values: values.reshape(shape[-2:]).transpose((1, 0) if op == "TRANSPOSE" else (0, 1))
            )
        if node.op is Op.SHUFFLE and s.shape(node.reads[0]) == shape[-2:] and _only_reshapes(node.attrs):
            tensor = node.reads[0]
            shape = shape[-2:]
    last = len(shape) - 1
    return s.transpose(s[tensor], [*range(last - 1), last, last - 1]) if op == "TRANSPOSE" else s[tensor]


def _only_reshapes(attrs: Any) -> bool:
    return all(list(attrs[name]) == sorted(attrs[name]) for name in ("first_transpose", "second_transpose"))


def einsum(s: Scope, *operands: int, equation: str) -> Value:
    return s.add("Einsum", *map(s.__getitem__, operands), equation=equation)
