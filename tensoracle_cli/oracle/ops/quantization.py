"""Quantize and Dequantize."""

from collections.abc import Sequence

import numpy as np

from tensoracle_cli.arrays import Array, beside, namespace, on_host
from tensoracle_cli.dtypes import QUANTIZED_RANGE
from tensoracle_cli.ir import rounding
from tensoracle_cli.ir.grids import padded
from tensoracle_cli.oracle.ops.modes import along


def spread(scale: Array, shape: tuple[int, ...], axis: int) -> Array:
    """A scale for the tensor, for each channel or for each block, made to broadcast against the data."""
    if scale.size == 1:
        return scale.reshape(())
    if scale.ndim == 1 and scale.size == shape[axis]:
        return scale.reshape(along(axis, len(shape)))
    for index, (blocks, size) in enumerate(zip(scale.shape, shape, strict=True)):
        if blocks not in (1, size):
            scale = np.repeat(scale, -(-size // blocks), index).take(namespace(scale).arange(size), index)
    return scale


def _require_symmetric(zero: Array | None) -> None:
    if zero is not None and zero.any():
        raise ValueError("TensorRT takes only zero points of 0")


def quantize(x: Array, scale: Array, zero: Array | None = None, *, axis: int, types: Sequence[str]) -> Array:
    _require_symmetric(zero)
    # A true division in the input's type: multiplying by 1 / scale gives other codes than the builder's.
    return rounding.quantize(rounding.round_to(x / spread(scale, x.shape, axis), types[0]), types[1])


def dequantize(codes: Array, scale: Array, zero: Array | None = None, *, axis: int) -> Array:
    _require_symmetric(zero)
    return np.multiply(codes, spread(scale, codes.shape, axis), dtype=np.float32)


def clipped_share(x: Array, scale: Array, axis: int, dtype: str) -> float:
    """The share of values that lie beyond what rounding alone would bring into the type's range."""
    low, high = QUANTIZED_RANGE[dtype]
    slack = 0.5 if dtype.startswith(("int", "uint")) else high / 28
    ratio = x / spread(beside(x, on_host(scale)), x.shape, axis)
    return int(((ratio < low - slack) | (ratio > high + slack)).sum()) / max(x.size, 1)


def _block_maxima(magnitudes: Array, axis: int, block: int) -> Array:
    """The largest value in each block along an axis. The last block may be short."""
    if block == 1:
        return magnitudes
    moved = padded(np.moveaxis(magnitudes, axis, -1), -(-magnitudes.shape[axis] // block) * block)
    return np.moveaxis(moved.reshape(*moved.shape[:-1], moved.shape[-1] // block, block).max(-1), -1, axis)


def dynamic_quantize(
    x: Array,
    outer: Array | None = None,
    *,
    axis: int,
    block_size: int,
    block_shape: Sequence[int] | None,
    types: Sequence[str],
) -> tuple[Array, Array]:
    """Quantize in blocks, each scaled by its peak over the largest code. `outer` is the scale of those scales."""
    _, code_type, scale_type = types
    blocks = block_shape or [block_size if other == axis % x.ndim else 1 for other in range(x.ndim)]
    peaks = np.abs(x)
    for index, block in enumerate(blocks):
        peaks = _block_maxima(peaks, index, block if block > 0 else x.shape[index])
    unit = np.float32(1 if outer is None else outer.item())
    scales = peaks / QUANTIZED_RANGE[code_type][1] / unit
    if scale_type == "float8_e8m0fnu":
        scales = np.exp2(np.ceil(np.log2(scales)).clip(-127, 127))
    scales = rounding.round_to(scales, scale_type)
    divisor = spread(scales * unit, x.shape, axis)
    return rounding.quantize(np.where(divisor > 0, x / divisor, 0), code_type), scales
