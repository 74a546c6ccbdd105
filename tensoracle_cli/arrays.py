"""Tensor types in NumPy. A float type narrower than fp32 is carried as the float32 values that it can hold."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensoracle_cli.dtypes import is_float
from tensoracle_cli.threads import in_runs

Array = NDArray[Any]

FOUR_BIT = ("int4", "float4_e2m1fn")
_FROM_ML_DTYPES = ("bfloat16", "float8_", "float4_", "int4")


def numpy_dtype(dtype: str) -> np.dtype[Any]:
    """The NumPy type with this type's own bits."""
    if dtype.startswith(_FROM_ML_DTYPES):
        import ml_dtypes  # Slow to import, and most runs need none of its types.

        return np.dtype(getattr(ml_dtypes, dtype))
    return np.dtype(dtype)


def carrier(dtype: str) -> np.dtype[Any]:
    """The NumPy type that the oracle computes this type's values in."""
    return np.dtype("float32" if is_float(dtype) else "int8" if dtype == "int4" else dtype)


def widen(x: Array) -> Array:
    """Exactly the same values, in a type that NumPy and TensorRT's bindings both know."""
    if x.dtype.type.__module__ == "numpy":
        return x
    return as_fp32(x) if is_float(x.dtype.name) else x.astype(np.int8)


def as_fp32(x: Array) -> Array:
    """A copy, in C order."""
    given = x.reshape(-1)
    made = np.empty(x.size, np.float32)
    in_runs(lambda run: np.copyto(made[run], given[run], "unsafe"), x.size)
    return made.reshape(x.shape)


def packed(array: Array) -> Array:
    """An array's bytes as TensorRT and ONNX want them: four-bit values go two to a byte, the first in the low half."""
    raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if array.dtype.name not in FOUR_BIT:
        return raw
    pairs = np.append(raw, np.zeros(raw.size % 2, np.uint8)).reshape(-1, 2) & 15
    return pairs[:, 0] | (pairs[:, 1] << 4)


def unpacked(raw: Array, dtype: str) -> Array:
    """Flat, and with one value too many where an odd number of four-bit ones were packed."""
    return (np.stack([raw & 15, raw >> 4], axis=-1) if dtype in FOUR_BIT else raw).reshape(-1).view(numpy_dtype(dtype))
