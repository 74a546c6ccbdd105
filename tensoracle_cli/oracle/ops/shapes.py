"""Ops that make tensors or rearrange them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensoracle_cli.arrays import Array, beside, namespace
from tensoracle_cli.dtypes import is_float
from tensoracle_cli.oracle.ops.modes import along, require

Dims = Sequence[int]


def _either(dynamic: Array | None, static: Any) -> Any:
    return static if dynamic is None else dynamic.tolist()


def constant(*, shape: Dims, weights: Array | None) -> Array:
    return np.zeros(shape) if weights is None else weights.reshape(shape)


def fill(
    size: Array | None = None,
    start: Array | None = None,
    steps: Array | None = None,
    *,
    operation: str,
    shape: Dims | None,
    alpha: float | None,
    beta: float | None,
    types: Sequence[str],
) -> Array:
    require(operation, "LINSPACE")  # A random fill has no values that could be predicted.
    shape = _either(size, shape)
    dtype = np.float64 if is_float(types[-1]) else np.int64
    assert shape is not None
    total = np.full(shape, _either(start, alpha), dtype)
    for axis, step in enumerate(np.broadcast_to(np.asarray(_either(steps, beta), dtype), len(shape))):
        total += (np.arange(shape[axis]) * step).reshape(along(axis, len(shape)))
    return total


def shape_of(x: Array) -> Array:
    return np.array(x.shape, np.int64)


def assertion(condition: Array, *, message: str) -> tuple[()]:
    if not condition.all():
        raise ValueError(message)
    return ()


def concatenation(*parts: Array, axis: int) -> Array:
    return np.concatenate(parts, axis)


def squeeze(x: Array, axes: Array | None = None) -> Array:
    return x.squeeze(None if axes is None else tuple(axes.reshape(-1).tolist()))


def unsqueeze(x: Array, axes: Array) -> Array:
    return np.expand_dims(x, tuple(axes.reshape(-1).tolist()))


def shuffle(
    x: Array,
    shape: Array | None = None,
    *,
    first_transpose: Dims,
    second_transpose: Dims,
    zero_is_placeholder: bool,
    reshape_dims: Dims | None,
) -> Array:
    x = x.transpose(first_transpose[: x.ndim])  # A permutation always has eight entries.
    if (sizes := _either(shape, reshape_dims)) is not None:
        x = x.reshape([x.shape[axis] if size == 0 and zero_is_placeholder else size for axis, size in enumerate(sizes)])
    return x.transpose(second_transpose[: x.ndim])


def padding(x: Array, *, pre_padding_nd: Dims, post_padding_nd: Dims) -> Array:
    for axis, before, after in zip((-2, -1), pre_padding_nd, post_padding_nd, strict=True):
        x = _sample(x, axis % x.ndim, np.arange(-before, x.shape[axis] + after), "FILL", None)
    return x


def strided_slice(
    x: Array,
    starts: Array | None = None,
    sizes: Array | None = None,
    strides: Array | None = None,
    filler: Array | None = None,
    which: Array | None = None,
    *,
    mode: str,
    start: Dims | None,
    shape: Dims | None,
    stride: Dims | None,
    axes: Dims | None,
) -> Array:
    cuts = _either(starts, start), _either(sizes, shape), _either(strides, stride)
    for axis, first, count, step in zip(_either(which, axes) or range(len(cuts[0])), *cuts, strict=True):
        if count < 0:
            raise ValueError(f"a slice cannot have the size {count}")
        axis = axis % x.ndim
        last = first + (count - 1) * step
        if step > 0 and first >= 0 and last < x.shape[axis]:
            x = x[(slice(None),) * axis + (slice(first, first + count * step, step),)]
        else:
            x = _sample(x, axis, first + np.arange(count) * step, mode, filler)
    return x


def _sample(x: Array, axis: int, positions: Array, mode: str, filler: Array | None) -> Array:
    require(mode, "STRICT_BOUNDS", "WRAP", "CLAMP", "REFLECT", "FILL")
    size = x.shape[axis]
    outside = (positions < 0) | (positions >= size)
    if mode == "STRICT_BOUNDS" and outside.any():
        raise IndexError(f"the slice reaches {positions[outside][0]} on axis {axis}, whose size is {size}")
    if mode == "FILL":
        end = namespace(x).full(
            (*x.shape[:axis], 1, *x.shape[axis + 1 :]), 0 if filler is None else filler.item(), x.dtype
        )
        return np.concatenate([x, end], axis).take(beside(x, np.where(outside, size, positions)), axis)
    if mode == "REFLECT":
        positions = size - 1 - np.abs(positions % max(2 * size - 2, 1) - (size - 1))
    positions = positions % max(size, 1) if mode == "WRAP" else positions.clip(0, size - 1)
    return x.take(beside(x, positions), axis)
