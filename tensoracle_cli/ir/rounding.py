"""How values become those of a narrower type."""

import numpy as np

from tensoracle_cli.arrays import Array, beside, carrier, is_on_gpu, largest_magnitude, namespace, numpy_dtype, on_host
from tensoracle_cli.dtypes import LARGEST, QUANTIZED_RANGE, is_float, largest_code
from tensoracle_cli.threads import in_runs

# The bits of mantissa, and the lowest normal exponent.
_LAYOUTS = {"float16": (10, -14), "float8_e4m3fn": (3, -6), "float4_e2m1fn": (1, 0)}
_FEWEST = 1 << 15  # Below this, NumPy's own conversion is as fast.
_BLOCK = 1 << 17  # Elements that stay in the CPU's cache. With fewer, threads mostly wait for Python's lock.


def round_to(x: Array, dtype: str) -> Array:
    """Round half to even. fp16 and bf16 overflow to infinity; the quantized types saturate."""
    if dtype == "float32" or not is_float(dtype):
        return x
    if dtype in QUANTIZED_RANGE:
        x = np.clip(x, *QUANTIZED_RANGE[dtype])  # ml_dtypes would turn an fp8 overflow into NaN.
    if is_on_gpu(x):
        return _round_on_gpu(x, dtype)
    x = np.asarray(x)
    with np.errstate(all="ignore"):
        if dtype in _LAYOUTS and x.dtype == np.float32 and x.size >= _FEWEST:
            given = x.transpose(order := np.argsort(x.strides)[::-1]).reshape(-1)  # As it lies in memory.
            result = np.empty_like(given)
            in_runs(lambda run: _round_by_adding(given[run], result[run], *_LAYOUTS[dtype]), x.size)
            return result.reshape([x.shape[axis] for axis in order]).transpose(np.argsort(order))
        return x.astype(numpy_dtype(dtype)).astype(np.float32)


def _round_on_gpu(x: Array, dtype: str) -> Array:
    from tensoracle_cli import gpu_arrays

    if x.dtype == np.float32 and dtype in (*_LAYOUTS, "bfloat16"):
        return gpu_arrays.round_to(x, dtype)
    return beside(x, np.asarray(round_to(on_host(x), dtype)))


@np.errstate(all="ignore")
def _round_by_adding(x: Array, result: Array, mantissa: int, lowest_exponent: int) -> None:
    """Several times faster than NumPy's conversions, which would take most of the oracle's time.

    Adding a number whose last bit is worth one step of the narrow type makes float32 do the rounding.
    """
    scratch = np.empty(_BLOCK, np.float32)
    reach = np.float32(2.0**lowest_exponent), np.float32(2.0**16)
    with np.nditer(
        [x, result], ["external_loop", "buffered"], [["readonly"], ["writeonly"]], buffersize=_BLOCK
    ) as parts:
        for part, out in parts:
            large = scratch[: part.size]
            given, bits, out_bits = (each.view(np.uint32) for each in (part, large, out))
            np.bitwise_and(given, 0x7F800000, out=bits)  # Two to the value's exponent.
            large.clip(*reach, out=large)
            large *= 1.5 * 2.0 ** (23 - mantissa)
            np.add(part, large, out=out)
            out -= large
            out *= 2.0**112  # From 2^16 up, where fp16 overflows, so does this.
            out *= 2.0**-112
            out_bits |= np.bitwise_and(given, 0x80000000, out=bits)  # Zero keeps its sign.


def overflows(x: Array, dtype: str) -> Array | None:
    """The places where finite values would become infinite in this type; None where there are none."""
    largest = LARGEST.get(dtype)
    if largest is None or largest_magnitude(x, largest, only_finite=True) <= largest:
        return None
    lost = np.isinf(round_to(x, dtype)) & np.isfinite(x)
    return lost if lost.any() else None


def quantize(x: Array, dtype: str) -> Array:
    """The codes of values that are already divided by their scale."""
    if is_float(dtype):
        return round_to(x, dtype)
    return np.rint(np.clip(x, *QUANTIZED_RANGE[dtype])).astype(carrier(dtype))


def scale_for(peaks: Array, dtype: str) -> Array:
    """The scale that takes a peak to the largest code. A peak of 0 gets a positive one, as TensorRT needs."""
    scale = namespace(peaks).asarray(peaks, np.float32) / np.float32(largest_code(dtype))
    return np.where(scale >= np.finfo(np.float32).tiny, scale, np.float32(1))
