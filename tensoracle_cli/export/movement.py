"""Writers of the layers that make tensors, rearrange them, or pick from them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx_ir import Value

from tensoracle_cli.export.scope import Scope
from tensoracle_cli.ir.operators import Binary

Dims = Sequence[int]
_BEFORE_THE_START = np.iinfo(np.int64).min
_PAD_MODES = {"FILL": "constant", "CLAMP": "edge"}


def shuffle(
    s: Scope,
    x: int,
    shape: int | None = None,
    *,
    first_transpose: Dims,
    second_transpose: Dims,
    zero_is_placeholder: bool,
    reshape_dims: Dims | None,
) -> Value:
    value = s.transpose(s[x], first_transpose[: len(s.shape(x))])
    if shape is not None or reshape_dims is not None:
        sizes = reshape_dims if shape is None else s.known(shape)
        literal: dict[str, Any] = {"allowzero": 1} if not zero_is_placeholder and (sizes is None or 0 in sizes) else {}
        s.need(14 if literal else 0)
        value = s.add("Reshape", value, s.integers(shape, reshape_dims), **literal)
    return s.transpose(value, second_transpose[: len(s.shape(s.layer.outputs[0]))])


def squeeze(s: Scope, x: int, axes: int | None = None) -> Value:
    return s.add("Squeeze", s[x], None if axes is None else s.integers(axes, shape=[-1]))


def unsqueeze(s: Scope, x: int, axes: int) -> Value:
    return s.add("Unsqueeze", s[x], s.integers(axes, shape=[-1]))


def concatenation(s: Scope, *parts: int, axis: int) -> Value:
    return s.add("Concat", *map(s.__getitem__, parts), axis=axis)


def padding(s: Scope, x: int, *, pre_padding_nd: Dims, post_padding_nd: Dims) -> Value:
    none = [0] * (len(s.shape(x)) - len(pre_padding_nd))
    return s.add("Pad", s[x], s.constant([*none, *pre_padding_nd, *none, *post_padding_nd], "int64"))


def fill(
    s: Scope,
    size: int | None = None,
    start: int | None = None,
    steps: int | None = None,
    *,
    operation: str,
    shape: Dims | None,
    alpha: float | None,
    beta: float | None,
) -> Value:
    dtype = s.dtype(result := s.layer.outputs[0])
    rank = len(s.shape(result))
    sizes = s.integers(size, shape)
    first = s.constant(alpha, dtype) if start is None else s.cast(s[start], dtype)
    if operation != "LINSPACE":
        if start is not None or steps is not None:
            raise s.refusal("ONNX's random numbers take only constant parameters")
        names = ("low", "high") if operation == "RANDOM_UNIFORM" else ("mean", "scale")
        parameters = dict[str, Any](zip(names, (alpha, beta), strict=True))
        return s.add(f"{operation.title().replace('_', '')}Like", s.add("Expand", first, sizes), **parameters)
    step = s.constant([beta] * rank, dtype) if steps is None else s.cast(s[steps], dtype)
    for axis in range(rank):
        counts = s.add("Mul", s.cast(s.count_to(s.item(sizes, axis)), dtype), s.item(step, axis))
        first = s.add("Add", first, s.unsqueeze(counts, range(1, rank - axis)))
    return first


def strided_slice(s: Scope, x: int, *inputs: int | None, mode: str, **attrs: Dims | None) -> Value:
    start, size, stride, filler, which = (*inputs, *[None] * 5)[:5]
    rank = len(s.shape(x))
    given = attrs["axes"] if which is None else s.known(which)
    if which is not None and given is None:
        raise s.refusal("its axes are not constant")
    axes = [int(axis) % rank for axis in (given if given is not None and len(given) else range(rank))]
    firsts, steps = (attrs[name] if t is None else s.known(t) for name, t in (("start", start), ("stride", stride)))
    starts = s.integers(start, attrs["start"])
    sizes = s.integers(size, attrs["shape"])
    is_whole = axes == list(range(rank))
    from_zero = firsts is not None and not np.any(firsts)
    if not axes:
        return s[x]
    if mode == "STRICT_BOUNDS" and is_whole and from_zero and _broadcasts(s, x, stride, steps):
        return s.add("Expand", s[x], sizes)
    if mode == "STRICT_BOUNDS" and steps is not None and np.all(steps):
        counts = attrs["shape"] if size is None else s.known(size)
        return _within_bounds(s, s[x], (starts, firsts), (sizes, counts), np.asarray(steps), axes)
    filling = None if filler is None else s.reshape(s.cast(s[filler], s.dtype(x)), [])
    if mode in _PAD_MODES and steps is not None and np.all(np.equal(steps, 1)) and (mode == "FILL" or from_zero):
        return _padded(s, x, starts, sizes, axes, filling, _PAD_MODES[mode])
    value = s[x]
    strides = s.integers(stride, attrs["stride"])
    for at, axis in enumerate(axes):
        positions = s.add("Add", s.item(starts, at), s.add("Mul", s.count_to(s.item(sizes, at)), s.item(strides, at)))
        value = _sampled(s, value, axis, rank, positions, s.size(x, axis), mode, filling)
    return value


def _broadcasts(s: Scope, x: int, stride: int | None, steps: Any) -> bool:
    """The parser writes Expand as a slice whose strides are min(1, size - 1)."""
    if steps is not None:
        pairs = zip(s.shape(x), s.shape(s.layer.outputs[0]), steps, strict=True)
        return all((step, size) == (0, 1) or (step == 1 and size == new > 0) for size, new, step in pairs)
    least = s.graph.producer.get(stride or -1)
    less = s.graph.producer.get(least.reads[1]) if least and least.operator is Binary.MIN else None
    is_parsers = least and less and less.operator is Binary.SUB and s.layer.onnx_node is not None
    return bool(is_parsers and least and less and all(np.all(s.known(t) == 1) for t in (least.reads[0], less.reads[1])))


def _within_bounds(
    s: Scope, x: Value, start: tuple[Value, Any], size: tuple[Value, Any], steps: Any, axes: Dims
) -> Value:
    strides = s.constant(steps, "int64")
    if start[1] is not None and size[1] is not None:
        last = np.add(start[1], np.multiply(size[1], steps), dtype=np.int64)
        ends = s.constant(np.where(last < 0, _BEFORE_THE_START, last), "int64")
    else:
        ends = s.add("Add", start[0], size[0] if np.all(steps == 1) else s.add("Mul", size[0], strides))
        if np.any(steps < 0):  # An end of -1 would count from the other side.
            ends = s.add("Where", s.add("Less", ends, s.like(0, ends)), s.like(-(1 << 31), ends), ends)
    return s.add("Slice", x, start[0], ends, s.constant(axes, "int64"), strides)


def _padded(s: Scope, x: int, starts: Value, sizes: Value, axes: Dims, filling: Value | None, mode: str) -> Value:
    rank = len(s.shape(x))
    zero = s.constant([0], "int64")
    static = [s.shape(x)[axis] for axis in axes]
    lengths = (
        s.constant(static, "int64") if -1 not in static else s.add("Gather", s.add("Shape", s[x]), s.like(axes, zero))
    )
    both = s.add("Concat", s.add("Neg", starts), s.add("Sub", s.add("Add", starts, sizes), lengths), zero, axis=0)
    order = [
        side * len(axes) + axes.index(axis) if axis in axes else 2 * len(axes)
        for side in (0, 1)
        for axis in range(rank)
    ]
    return s.add("Pad", s[x], s.add("Gather", both, s.like(order, zero)), filling, mode=mode)


def _sampled(
    s: Scope, x: Value, axis: int, rank: int, at: Value, size: Value, mode: str, filling: Value | None
) -> Value:
    last = s.add("Sub", size, s.like(1, at))
    chosen = at
    if mode == "WRAP":
        chosen = s.add("Mod", at, size)
    elif mode == "REFLECT":
        period = s.add("Max", s.add("Add", last, last), s.like(1, at))
        chosen = s.add("Sub", last, s.add("Abs", s.add("Sub", s.add("Mod", at, period), last)))
    elif mode != "STRICT_BOUNDS":
        chosen = s.add("Max", s.add("Min", at, last), s.like(0, at))
    taken = s.add("Gather", x, chosen, axis=axis)
    if mode != "FILL":
        return taken
    is_inside = s.unsqueeze(s.add("Equal", chosen, at), range(1, rank - axis))
    return s.add("Where", is_inside, taken, filling or s.like(0, x))


def gather(s: Scope, x: int, indices: int, *, axis: int, mode: str, num_elementwise_dims: int) -> Value:
    if mode == "ND":
        return s.add("GatherND", s[x], s.integers(indices), batch_dims=num_elementwise_dims)
    if mode == "DEFAULT" and num_elementwise_dims:
        raise s.refusal("ONNX's Gather has no batch axes")
    return s.add("GatherElements" if mode == "ELEMENT" else "Gather", s[x], s[indices], axis=axis)


def scatter(s: Scope, x: int, indices: int, updates: int, *, axis: int, mode: str) -> Value:
    if mode == "ND":
        return s.add("ScatterND", s[x], s.integers(indices), s[updates])
    return s.add("ScatterElements", s[x], s[indices], s[updates], axis=axis)


def one_hot(s: Scope, indices: int, values: int, depth: int, *, axis: int) -> Value:
    return s.add(
        "OneHot", s.integers(indices), s.integers(depth, shape=()), s[values], dtype=s.dtype(values), axis=axis
    )


def reverse_sequence(s: Scope, x: int, lengths: int, *, batch_axis: int, sequence_axis: int) -> Value:
    order = [batch_axis, sequence_axis]
    order += [axis for axis in range(len(s.shape(x))) if axis not in order]
    turned = s.add("ReverseSequence", s.transpose(s[x], order), s.integers(lengths), batch_axis=0, time_axis=1)
    return s.transpose(turned, np.argsort(order).tolist())


def nms(
    s: Scope, boxes: int, scores: int, most: int, *bounds: int | None, bounding_box_format: str, **_: Any
) -> Sequence[Value]:
    if len(s.shape(boxes)) != 3:
        raise s.refusal("ONNX's classes share their boxes")
    overlap, floor = (
        s.constant(0, "float32") if t is None else s.cast(s[t], "float32") for t in (*bounds, None, None)[:2]
    )
    inputs = [s.cast(s[boxes], "float32"), s.transpose(s.cast(s[scores], "float32"), [0, 2, 1]), s.integers(most)]
    is_centred = int(bounding_box_format == "CENTER_SIZES")
    chosen = s.add("NonMaxSuppression", *inputs, overlap, floor, dtype="int64", center_point_box=is_centred)
    return chosen, s.item(s.add("Shape", chosen), 0)
