"""Rounding weights so that their errors cancel on the data: GPTQ (Frantar and others, 2022)."""

from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
from threadpoolctl import threadpool_limits

from tensoracle_cli.arrays import Array, beside, carrier, is_on_gpu, namespace, on_host
from tensoracle_cli.ir.grids import over_blocks, row_runs
from tensoracle_cli.ir.rounding import quantize
from tensoracle_cli.process import progress

_DAMPING = 0.1  # Of the mean diagonal. It also makes the matrix definite, however few the rows were.
_COLUMNS_AT_ONCE = 64
_FACTORED_AT_ONCE = 256


def damped(hessian: Array) -> Array | None:
    """X^T X with a mean diagonal near 1, in place. None where the data was all zeros, or too large to square."""
    mean = on_host(np.diag(hessian)).mean(dtype=np.float64)
    if not np.finfo(np.float32).tiny < mean < np.inf:
        return None
    hessian /= np.float32(mean)
    diagonal = namespace(hessian).arange(len(hessian))
    hessian[diagonal, diagonal] += _DAMPING
    return hessian


def best_scales(weights: Array, candidates: Sequence[Array], hessian: Array, dtype: str) -> Array:
    """The scale of each block: the candidate whose plain rounding errs least on the data."""
    blocks = candidates[0].shape[1]
    size = weights.shape[1] // blocks
    best = np.empty_like(candidates[0])
    each = namespace(hessian).arange(blocks)
    own = hessian.reshape(blocks, size, blocks, size)[each, :, each]

    def damage(some: Array, scales: Array) -> Array:
        rounded = over_blocks(quantize(over_blocks(some, scales, np.divide), dtype), scales, np.multiply)
        errors = (some - rounded).reshape(len(some), blocks, size).swapaxes(0, 1)
        return np.einsum("bni,bni->nb", errors @ own, errors)

    for rows in row_runs(weights):
        tried = np.stack([scales[rows] for scales in candidates])
        least = np.stack([damage(weights[rows], scales) for scales in tried]).argmin(0)
        best[rows] = np.take_along_axis(tried, least[None], 0)[0]
    return best


def factored(hessian: Array) -> tuple[Array, Array]:
    """The order of the columns, busiest first; and at [k, i], how much of column i's error column k takes.

    With X^T X = U U^T and U upper triangular, column k of (errors U) depends on no later column, and is brought as
    near to zero as the codes allow. That is GPTQ's result, with one factorization and no inverse. It is done in
    blocks and in place, since NumPy's own would hold the whole matrix three times in float64.
    """
    order = beside(hessian, np.argsort(-on_host(np.diag(hessian)), kind="stable"))
    _permute(hessian, order)
    # A GPU leaves the host only small blocks. Threads gain nothing on those, and on busy cores take ten times as long.
    with threadpool_limits(1, "blas") if is_on_gpu(hessian) else nullcontext():
        for stop in range(len(order), 0, -_FACTORED_AT_ONCE):
            some = slice(max(0, stop - _FACTORED_AT_ONCE), stop)  # These rows of U^T.
            rows = hessian[some, :stop] - hessian[stop:, some].T @ hessian[stop:, :stop]
            upper = np.linalg.cholesky(on_host(rows[:, some])[::-1, ::-1].astype(np.float64))[::-1, ::-1]
            hessian[some, :stop] = beside(rows, np.linalg.inv(upper).astype(np.float32)) @ rows
    hessian /= np.diag(hessian).copy()[:, None]
    return order, hessian


def _permute(matrix: Array, order: Array) -> None:
    for rows in row_runs(matrix):
        matrix[rows] = matrix[rows][:, order]
    for columns in row_runs(matrix):
        matrix[:, columns] = matrix[order, columns]


def compensated_codes(weights: Array, scales: Array, order: Array, shares: Array, dtype: str) -> Array:
    """Round the weights so that each column makes up for the errors of those that were rounded before it."""
    xp = namespace(weights)
    steps = xp.ascontiguousarray(scales.T)
    block = len(order) // scales.shape[1]
    errors = xp.ascontiguousarray(weights.T[order])  # Each row is a column of weights until it has been rounded.
    codes = xp.empty(errors.shape, carrier(dtype))
    starts = range(0, len(order), _COLUMNS_AT_ONCE)
    for start in progress.counted("rounding weights", starts, len(starts), has_bar=False):
        some = slice(start, start + _COLUMNS_AT_ONCE)
        targets = errors[some] + shares[some, :start] @ errors[:start]
        codes[order[some]] = _round_in_turn(
            targets, errors[some], steps[order[some] // block], shares[some, some], dtype
        )
    return codes.T


def _round_in_turn(targets: Array, errors: Array, steps: Array, shares: Array, dtype: str) -> Array:
    """The codes of a few columns, each a row here. `errors` comes with their weights, and is left with their errors."""
    if is_on_gpu(targets):
        from tensoracle_cli import gpu_arrays

        return gpu_arrays.round_in_turn(targets, errors, steps, shares, dtype).astype(carrier(dtype))
    codes = np.empty(targets.shape, carrier(dtype))
    for k, (target, step) in enumerate(zip(targets, steps, strict=True)):
        codes[k] = quantize((target + shares[k, :k] @ errors[:k]) / step, dtype)
        errors[k] -= codes[k] * step
    return codes
