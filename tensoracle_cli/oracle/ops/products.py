"""Matrix products, through BLAS."""

import math

import numpy as np

from tensoracle_cli.arrays import Array


def matrix_multiply(a: Array, b: Array, *, op0: str, op1: str) -> Array:
    a = a.swapaxes(-1, -2) if op0 == "TRANSPOSE" else a[..., None, :] if op0 == "VECTOR" else a
    b = b.swapaxes(-1, -2) if op1 == "TRANSPOSE" else b[..., None] if op1 == "VECTOR" else b
    if math.prod(b.shape[:-2]) == 1:  # One large product is far faster than one for each batch.
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        product = (rows @ b.reshape(b.shape[-2:])).reshape(*a.shape[:-1], b.shape[-1])
    else:
        product = a @ b
    return product.squeeze(tuple(axis for axis, op in ((-2, op0), (-1, op1)) if op == "VECTOR"))


def einsum(*operands: Array, equation: str) -> Array:
    return np.einsum(equation.replace(" ", ""), *operands, optimize=True)
