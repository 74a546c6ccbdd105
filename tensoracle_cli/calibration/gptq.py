"""Rounding weights so that their errors cancel on the data: GPTQ (Frantar and others, 2022)."""

from collections.abc import Iterable

import numpy as np

from tensoracle_cli.arrays import Array, carrier
from tensoracle_cli.ir.grids import over_blocks
from tensoracle_cli.ir.rounding import quantize

_DAMPING = 0.1  # Of the mean diagonal. It also makes the matrix definite, however few the rows were.
_COLUMNS_AT_ONCE = 64


def damped(gram: Array) -> Array | None:
    """X^T X with a mean diagonal near 1. None where the data was all zeros, or too large to square."""
    mean = np.diag(gram).mean(dtype=np.float64)
    if not np.finfo(np.float32).tiny < mean < np.inf:
        return None
    gram = gram / np.float32(mean)
    gram[np.diag_indices_from(gram)] += _DAMPING
    return gram


def best_scales(weights: Array, candidates: Iterable[Array], gram: Array, dtype: str) -> Array:
    """For each block, the candidate whose plain rounding errs least on the data."""
    best, least = np.float32(1), np.float32(np.inf)
    for scales in candidates:
        blocks, size = scales.shape[1], weights.shape[1] // scales.shape[1]
        own = gram.reshape(blocks, size, blocks, size)[range(blocks), :, range(blocks)]
        rounded = over_blocks(quantize(over_blocks(weights, scales, np.divide), dtype), scales, np.multiply)
        errors = (weights - rounded).reshape(len(weights), blocks, size).swapaxes(0, 1)
        damage = np.einsum("bni,bni->nb", errors @ own, errors)
        best, least = np.where(damage < least, scales, best), np.minimum(damage, least)  # type: ignore[assignment]
    return np.asarray(best)


def compensated_codes(weights: Array, scales: Array, gram: Array, dtype: str) -> Array:
    """Columns are rounded busiest first, and each makes up for the errors of those before it.

    With X^T X = U U^T and U upper triangular, column k of (errors U) depends on no later column, and is brought as
    near to zero as the codes allow. That is GPTQ's result, with one factorization and no inverse.
    """
    order = np.argsort(-np.diag(gram), kind="stable")
    upper = np.linalg.cholesky(gram[np.ix_(order[::-1], order[::-1])])[::-1, ::-1]
    shares = np.ascontiguousarray((upper / np.diag(upper)).T)  # [k, i]: how much of column i's error column k takes.
    steps, block = np.ascontiguousarray(scales.T), len(order) // scales.shape[1]
    errors = weights.T[order]  # Each row is a column of weights until it has been rounded.
    codes = np.empty(errors.shape, carrier(dtype))
    for start in range(0, len(order), _COLUMNS_AT_ONCE):
        some = slice(start, start + _COLUMNS_AT_ONCE)
        for k, target in enumerate(errors[some] + shares[some, :start] @ errors[:start], start):
            step = steps[order[k] // block]
            codes[order[k]] = rounded = quantize((target + shares[k, start:k] @ errors[start:k]) / step, dtype)
            errors[k] -= rounded * step
    return np.ascontiguousarray(codes.T)
