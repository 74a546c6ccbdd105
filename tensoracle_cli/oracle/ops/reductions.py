"""Ops that combine values along axes."""

from collections.abc import Callable

import numpy as np

from tensoracle_cli.arrays import Array
from tensoracle_cli.oracle.ops.modes import axes_of, pick, require


def _ends(x: Array) -> tuple[float, float]:
    if x.dtype.kind in "iu":
        return np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    return (-np.inf, np.inf) if x.dtype.kind == "f" else (False, True)


def _max(x: Array, axes: tuple[int, ...]) -> Array:
    """CuPy has no `initial`, and is given no empty array."""
    return x.max(axes, keepdims=True) if x.size else x.max(axes, keepdims=True, initial=_ends(x)[0])


def _min(x: Array, axes: tuple[int, ...]) -> Array:
    return x.min(axes, keepdims=True) if x.size else x.min(axes, keepdims=True, initial=_ends(x)[1])


def _sum(x: Array, axes: tuple[int, ...]) -> Array:
    """NumPy sums in pairs only along contiguous memory; in any other direction float32 would drift."""
    trailing = x.flags.c_contiguous and axes == tuple(range(x.ndim - len(axes), x.ndim))
    short = all(x.shape[axis] <= 16 for axis in axes) and len(axes) == 1
    return x.sum(axes, keepdims=True, dtype=None if trailing or short or x.dtype.kind != "f" else np.float64)


def _mean(x: Array, axes: tuple[int, ...]) -> Array:
    total = _sum(x, axes)
    return (total / (x.size // max(total.size, 1))).astype(x.dtype, copy=False)


_REDUCE: dict[str, Callable[[Array, tuple[int, ...]], Array]] = {
    "SUM": _sum,
    "AVG": _mean,
    "PROD": lambda x, axes: x.prod(axes, keepdims=True),
    "MAX": _max,
    "MIN": _min,
}


def reduce(x: Array, *, op: str, axes: int, keep_dims: bool) -> Array:
    reduced = pick(_REDUCE, op)(x, axes_of(axes))
    return reduced if keep_dims else reduced.squeeze(axes_of(axes))


def softmax(x: Array, *, axes: int) -> Array:
    weights = x - _max(x, axes_of(axes))
    np.exp(weights, out=weights)
    weights /= _sum(weights, axes_of(axes))
    return weights


def ragged_softmax(x: Array, bounds: Array) -> Array:
    inside = np.arange(x.shape[-1]) < bounds
    return np.where(inside, softmax(np.where(inside, x, -np.inf), axes=1 << x.ndim - 1), 0)


def normalization(x: Array, scale: Array, bias: Array, *, axes: int, epsilon: float, num_groups: int) -> Array:
    over = axes_of(axes)
    grouped = x
    # With groups the mask names the axes after the channels, and each group's channels are pooled as well.
    if num_groups > 1:
        over = (2,)
        grouped = x.reshape(len(x), num_groups, -1)
        scale, bias = (np.repeat(part, x.shape[1] // part.shape[1], axis=1) for part in (scale, bias))
    centred = grouped - _mean(grouped, over)
    centred /= np.sqrt(_mean(centred * centred, over) + epsilon)
    return centred.reshape(x.shape) * scale + bias


def lrn(x: Array, *, alpha: float, beta: float, k: float, window_size: int) -> Array:
    squares = np.moveaxis(x * x, -3, -1)
    padded = np.pad(squares, [(0, 0)] * (x.ndim - 1) + [((window_size - 1) // 2, window_size // 2)])
    total = np.lib.stride_tricks.sliding_window_view(padded, window_size, axis=-1).sum(-1)
    return x / (k + alpha / window_size * np.moveaxis(total, -1, -3)) ** beta


def cumulative(x: Array, axis: Array, *, op: str, exclusive: bool, reverse: bool) -> Array:
    require(op, "SUM")
    forward = np.moveaxis(x, axis.item(), 0)[:: -1 if reverse else 1]
    if exclusive:
        forward = np.concatenate([np.zeros_like(forward[:1]), forward[:-1]])
    total = forward.cumsum(0, dtype=np.float64 if x.dtype.kind == "f" else None)
    return np.moveaxis(total[:: -1 if reverse else 1], 0, axis.item())


def top_k(x: Array, count: Array | None = None, *, op: str, axes: int, k: int | None) -> tuple[Array, Array]:
    (axis,) = axes_of(axes)
    wanted = k if count is None else count.item()
    # Of equal values the lower index comes first. ~x reverses integers without overflow.
    keys = x if op == "MIN" else -x if x.dtype.kind == "f" else ~x
    indices = np.argsort(keys, axis, kind="stable").take(np.arange(wanted or 0), axis)
    return np.take_along_axis(x, indices, axis), indices
