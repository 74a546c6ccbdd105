"""Weights that are made whenever a layer needs them.

Large ones are then not kept in memory. Narrow ones still know their fp32 values, so a graph can be evaluated without
its rounding.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import xxhash

from tensoracle_cli.arrays import Array, numpy_dtype

FEWEST = 1 << 14  # Values. Fewer are not worth deferring, and TensorRT may read them to infer a shape.
FLOATS = ("float32", "float16", "bfloat16")


class Deferred:
    """Stands where a layer has a flat array of floats. `np.asarray` gives that array."""

    def __init__(self, dtype: str, size: int, unrounded: Callable[[], Array], digest: str | None = None) -> None:
        """`unrounded` gives the values in fp32, in any shape."""
        self.dtype = numpy_dtype(dtype)
        self.size = size
        self.unrounded = unrounded
        self.known_digest = digest
        self.nbytes = size * self.dtype.itemsize

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        values = self.unrounded().astype(self.dtype, order="C", copy=False).reshape(-1)
        return np.array(values, dtype, copy=copy or None)


def narrowed(size: int, unrounded: Callable[[], Array], dtype: str) -> Deferred:
    """fp32 values as flat weights of a narrower float type. A few values are computed once, and kept."""
    if size >= FEWEST:
        return Deferred(dtype, size, unrounded)
    values = np.array(unrounded(), np.float32)
    return Deferred(dtype, size, lambda: values)


def as_unrounded(weights: "Array | Deferred") -> Array:
    """Float weights as flat fp32, from before any pass rounded them."""
    values = weights.unrounded() if isinstance(weights, Deferred) else weights
    return values.astype(np.float32, copy=False).reshape(-1)


def digest_of(weights: "Array | Deferred") -> str:
    """The digest of an array's bytes, in C order."""
    if isinstance(weights, Deferred):
        weights.known_digest = weights.known_digest or digest_of(np.asarray(weights))
        return weights.known_digest
    return xxhash.xxh3_128_hexdigest(weights.ravel().view(np.uint8).data)


def described(attribute: object) -> str:
    """A layer's attribute as text that is equal for equal values."""
    if isinstance(attribute, np.ndarray | Deferred):
        return f"{attribute.dtype} {digest_of(attribute)}"
    return repr(attribute)
