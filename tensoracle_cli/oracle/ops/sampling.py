"""Ops that interpolate."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from tensoracle_cli.arrays import Array, beside
from tensoracle_cli.oracle.ops.modes import along, pick, require

Taps = list[tuple[Array, Array]]  # Integer positions, each with its weight.

_NEAREST: dict[str, Callable[[Array], Array]] = {
    "FLOOR": np.floor,
    "CEIL": np.ceil,
    "HALF_UP": lambda at: np.floor(at + 0.5),
    "HALF_DOWN": lambda at: np.ceil(at - 0.5),
}


def _taps(at: Array, mode: str, nearest: Callable[[Array], Array], cubic: float) -> Taps:
    require(mode, "NEAREST", "LINEAR", "CUBIC")
    if mode == "NEAREST":
        return [(nearest(at).astype(np.int64), np.ones_like(at))]
    base = np.floor(at).astype(np.int64)
    if mode == "LINEAR":
        return [(base, 1 - (at - base)), (base + 1, at - base)]

    def weight(d: Array) -> Array:
        return np.where(d <= 1, ((cubic + 2) * d - cubic - 3) * d * d + 1, cubic * (((d - 5) * d + 8) * d - 4))

    return [(base + step, weight(np.abs(at - base - step))) for step in (-1, 0, 1, 2)]


def _sources(size: int, new: int, transformation: str, single_pixel: str) -> Array:
    """The place in the input where each output position falls."""
    require(transformation, "ALIGN_CORNERS", "ASYMMETRIC", "HALF_PIXEL")
    at = np.arange(new, dtype=np.float64)
    if new == 1 and (single_pixel == "UPPER" or transformation == "ALIGN_CORNERS"):
        return at
    if transformation == "ALIGN_CORNERS":
        return at * (size - 1) / (new - 1)
    return at * size / new if transformation == "ASYMMETRIC" else (at + 0.5) * size / new - 0.5


def _nearest_inside(x: Array, positions: Array, axis: int) -> Array:
    return x.take(beside(x, positions.clip(0, x.shape[axis] - 1)), axis)


def resize(
    x: Array,
    sizes: Array | None = None,
    *,
    resize_mode: str,
    coordinate_transformation: str,
    selector_for_single_pixel: str,
    nearest_rounding: str,
    cubic_coeff: float,
    exclude_outside: bool,
    shape: Sequence[int] | None,
    scales: Sequence[float] | None,
) -> Array:
    if sizes is not None:
        shape = sizes.tolist()
    elif scales:
        shape = [math.floor(np.float32(size) * np.float32(scale)) for size, scale in zip(x.shape, scales, strict=True)]
    for axis, (size, new) in enumerate(zip(x.shape, shape or (), strict=True)):
        if new == size:
            continue
        at = _sources(size, new, coordinate_transformation, selector_for_single_pixel)
        taps = _taps(at, resize_mode, pick(_NEAREST, nearest_rounding), cubic_coeff)
        if resize_mode == "NEAREST":
            x = _nearest_inside(x, taps[0][0], axis)
            continue
        if exclude_outside:
            taps = [(index, weight * ((index >= 0) & (index < size))) for index, weight in taps]
        total = sum(weight for _, weight in taps)
        factors = (beside(x, (weight / total).astype(np.float32).reshape(along(axis, x.ndim))) for _, weight in taps)
        terms = (_nearest_inside(x, index, axis) * factor for (index, _), factor in zip(taps, factors, strict=True))
        x = reduce(np.add, terms)
    return x


def _folded(at: Array, size: int, mode: str, align_corners: bool) -> Array:
    if mode == "REFLECT":
        low, width = (0.0, size - 1) if align_corners else (-0.5, size)
        at = low + width - np.abs((at - low) % (2 * width) - width) if width else np.zeros_like(at)
    return at.clip(0, size - 1)


def grid_sample(x: Array, grid: Array, *, align_corners: bool, interpolation_mode: str, sample_mode: str) -> Array:
    require(sample_mode, "FILL", "CLAMP", "REFLECT")
    axes = []
    for size, unit in zip(x.shape[2:], np.moveaxis(grid, -1, 0)[::-1], strict=True):
        at = (unit + 1) / 2 * (size - 1) if align_corners else ((unit + 1) * size - 1) / 2
        if sample_mode != "FILL" and interpolation_mode != "CUBIC":
            at = _folded(at, size, sample_mode, align_corners)
        taps = _taps(at, interpolation_mode, np.rint, -0.75)
        if sample_mode == "FILL":
            taps = [(index, weight * ((index >= 0) & (index < size))) for index, weight in taps]
        axes.append([(_folded(i, size, sample_mode, align_corners).astype(np.int64), weight) for i, weight in taps])
    batch = np.arange(len(x)).reshape(along(0, grid.ndim - 1))
    pixels = np.moveaxis(x, 1, -1)
    terms = (
        pixels[(batch, *(index for index, _ in corner))] * reduce(np.multiply, (w for _, w in corner))[..., None]
        for corner in itertools.product(*axes)
    )
    return np.moveaxis(reduce(np.add, terms), -1, 1)
