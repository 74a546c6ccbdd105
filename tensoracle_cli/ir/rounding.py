"""How values become those of a narrower type."""

import numpy as np

from tensoracle_cli.arrays import Array, carrier, numpy_dtype
from tensoracle_cli.dtypes import LARGEST, QUANTIZED_RANGE, is_float, largest_code


def round_to(x: Array, dtype: str) -> Array:
    """Round half to even. fp16 and bf16 overflow to infinity; the quantized types saturate."""
    if dtype == "float32" or not is_float(dtype):
        return x
    if dtype in QUANTIZED_RANGE:
        x = np.clip(x, *QUANTIZED_RANGE[dtype])  # ml_dtypes would turn an fp8 overflow into NaN.
    with np.errstate(all="ignore"):
        return np.asarray(x).astype(numpy_dtype(dtype)).astype(np.float32)


def overflows(x: Array, dtype: str) -> Array | None:
    """Where finite values would become infinite in this type; None where there are none."""
    largest = LARGEST.get(dtype)
    if largest is None or x.size == 0 or (-largest <= x.min() and x.max() <= largest):
        return None
    lost = np.isinf(round_to(x, dtype)) & np.isfinite(x)
    return lost if lost.any() else None


def quantize(x: Array, dtype: str) -> Array:
    """The codes of values that are already divided by their scale."""
    if is_float(dtype):
        return round_to(x, dtype)
    return np.rint(np.clip(x, *QUANTIZED_RANGE[dtype])).astype(carrier(dtype))


def scale_for(peaks: Array, dtype: str) -> Array:
    """Any scale gives zeros for values that are all zero, but TensorRT needs a positive one."""
    scale = np.asarray(peaks, np.float32) / np.float32(largest_code(dtype))
    return np.where(scale >= np.finfo(np.float32).tiny, scale, np.float32(1))
