"""Tensor types in NumPy. A float type narrower than fp32 is carried as the float32 values that it can hold.

The oracle's arrays may also be CuPy's, on a GPU. NumPy hands most of its functions on to CuPy for those.
"""

import math
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensoracle_cli.dtypes import is_float
from tensoracle_cli.threads import in_runs

Array = NDArray[Any]

FOUR_BIT = ("int4", "float4_e2m1fn")
_FROM_ML_DTYPES = ("bfloat16", "float8_", "float4_", "int4")


def is_on_gpu(x: object) -> bool:
    return type(x).__module__.startswith("cupy")


def namespace(x: object) -> Any:
    """The module that makes arrays like this one: NumPy or CuPy."""
    return sys.modules["cupy"] if is_on_gpu(x) else np


def on_host(x: Any) -> Any:
    return x.get() if is_on_gpu(x) else x


def beside(other: Array, x: Array) -> Array:
    """x, on the GPU if the other array is there."""
    return namespace(other).asarray(x) if is_on_gpu(other) else x


def largest_magnitude(x: Array, at_least: float = 0.0, *, only_finite: bool = False) -> float:
    """The largest magnitude in an array of floats. It is NaN where one is, unless `only_finite` is set."""
    if is_on_gpu(x):
        from tensoracle_cli import gpu_arrays

        return gpu_arrays.largest_magnitude(x, at_least, only_finite=only_finite)
    peak = float(np.maximum(x.max(initial=at_least), -x.min(initial=0)))
    if only_finite and not math.isfinite(peak):
        return float(np.abs(x).max(initial=at_least, where=np.isfinite(x)))
    return abs(peak)  # Not -0.


def is_finite(x: Array) -> bool:
    return x.dtype.kind != "f" or math.isfinite(largest_magnitude(x))


def sum_of_squares(x: Array) -> float:
    flat = x.astype(np.float64, copy=False).ravel()
    return float(flat @ flat)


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


def raw_bytes(array: Array) -> memoryview:
    """An array's bytes in C order. They are its own where it lies in that order."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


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


class Stack:
    """Contiguous arrays of one shape and type, as the rows of a batch. A copy would take longer than an inference."""

    def __init__(self, rows: list[Array]) -> None:
        self.rows = rows
        self.shape = (len(rows), *rows[0].shape)
        self.dtype = rows[0].dtype

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, chosen: Array | slice) -> "Stack":
        return Stack(self.rows[chosen] if isinstance(chosen, slice) else [self.rows[at] for at in chosen])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.stack(self.rows, dtype=dtype)
