"""T-MAC's table-lookup matmul in NumPy. docs/lut.md derives it.

x is N x K, the weights are M x K, and y = x W^T. A table covers a quad of 4 activations, a block of activations
shares one table scale and one bias, and a group of a row's weights shares one scale and one offset.
"""

from typing import NamedTuple

import numpy as np

from tensoracle_cli.arrays import Array
from tensoracle_cli.errors import InputError

__all__ = ["Tables", "WeightCodes", "dequantize", "make_tables", "matmul", "quantize_weights"]

BLOCK = 64
GROUP = 128
# SIGNS[c, t] = 2 bit_t(c) - 1
SIGNS = (2 * (np.arange(16)[:, None] >> np.arange(4) & 1) - 1).astype(np.float32)


class WeightCodes(NamedTuple):
    """w = scales * (codes - 2^(bits - 1)) - offsets"""

    codes: Array  # M x K, uint8
    scales: Array  # M x groups
    offsets: Array  # M x groups
    bits: int


class Tables(NamedTuple):
    entries: Array  # N x K/4 x 16: T-MAC's QLUT
    scales: Array  # N x blocks: LUT_Scales
    biases: Array  # N x blocks: LUT_Biases


def quantize_weights(weights: Array, bits: int, *, group: int = GROUP) -> WeightCodes:
    """Even levels from each group's minimum to its maximum; for one bit, the sign times the mean magnitude."""
    if bits not in (1, 2, 3, 4) or weights.ndim != 2 or weights.shape[1] % group:
        raise InputError(f"weights must be M x K with K a multiple of {group}, and bits from 1 to 4")
    w = weights.astype(np.float32).reshape(len(weights), -1, group)
    if bits == 1:
        high = np.abs(w).mean(-1, keepdims=True)
        low = -high
    else:
        low = w.min(-1, keepdims=True)
        high = w.max(-1, keepdims=True)
    step = (high - low) / (2**bits - 1)
    codes = w >= 0 if bits == 1 else np.rint((w - low) / np.where(step > 0, step, 1))
    offsets = -(low + step * 2 ** (bits - 1))
    return WeightCodes(codes.astype(np.uint8).reshape(weights.shape), step[..., 0], offsets[..., 0], bits)


def dequantize(weights: WeightCodes) -> Array:
    codes = weights.codes.reshape(*weights.scales.shape, -1).astype(np.float32)
    values = weights.scales[..., None] * (codes - 2 ** (weights.bits - 1)) - weights.offsets[..., None]
    return values.reshape(weights.codes.shape)


def make_tables(x: Array, *, block: int = BLOCK, rule: str = "abs-then-sum", rounded: bool = True) -> Tables:
    """Make the lookup tables of an activation.

    Each sum is in T-MAC's order, so that float32 gives its bits. `rounded=False` leaves the entries exact.
    """
    if x.ndim != 2 or block % 32 or x.shape[1] % block or rule not in ("abs-then-sum", "sum-then-abs"):
        raise InputError(
            "x must be N x K, block a multiple of 32 that divides K, and rule abs-then-sum or sum-then-abs"
        )
    x0, x1, x2, x3 = np.moveaxis(x.astype(np.float32).reshape(len(x), -1, block // 4, 4, 1), 3, 0)
    table = ((SIGNS[:, 0] * x0 + SIGNS[:, 1] * x1) + SIGNS[:, 2] * x2) + SIGNS[:, 3] * x3
    peaks = (abs(x0) + abs(x1)) + (abs(x2) + abs(x3)) if rule == "abs-then-sum" else abs(table[..., 15:])
    sigma = peaks.max(axis=2, keepdims=True) / np.float32(127)
    entries = table * np.divide(1, sigma, out=np.zeros_like(sigma), where=sigma >= np.finfo(np.float32).tiny)
    if rounded:
        entries = np.rint(entries).clip(-128, 127).astype(np.int8)
    v = np.moveaxis(table[..., 0].reshape(*table.shape[:2], -1, 8), -1, 0)
    beta = (((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7]))).cumsum(-1)[..., -1]
    beta += 0  # T-MAC starts its sum from +0, so it never gives -0.
    return Tables(entries.reshape(len(x), -1, 16), sigma[..., 0, 0], beta)


def plane_weights(bits: int) -> Array:
    """alpha_i = 2^(i - 1)"""
    return np.exp2(np.arange(bits, dtype=np.float32) - 1)


def table_rows(weights: WeightCodes) -> Array:
    """bits x M x K/4: which entry of all the tables, laid end to end, each quad of each bit plane looks up."""
    quads = weights.codes.reshape(len(weights.codes), -1, 4)
    index = np.stack([sum((quads[..., t] >> plane & 1) << t for t in range(4)) for plane in range(weights.bits)])
    return index + 16 * np.arange(quads.shape[1], dtype=np.int32)


def matmul(tables: Tables, weights: WeightCodes) -> Array:
    """y = the sum over blocks of s (sigma sum_i alpha_i sum_j Q_j[index] + beta / 2) + z beta"""
    blocks = tables.scales.shape[1]
    if 4 * tables.entries.shape[1] != weights.codes.shape[1] or blocks % weights.scales.shape[1]:
        raise InputError("the tables and the weights need one K, and a whole number of blocks in each group")
    rows = table_rows(weights).reshape(weights.bits, len(weights.codes), blocks, -1)
    s, z = (np.repeat(part, blocks // part.shape[1], axis=1) for part in (weights.scales, weights.offsets))
    y = np.empty((len(tables.entries), len(weights.codes)), np.float32)
    for n, (entries, sigma, beta) in enumerate(zip(*tables, strict=True)):
        sums = np.tensordot(plane_weights(weights.bits), entries.ravel()[rows].sum(-1, dtype=np.float64), 1)
        y[n] = (s * (sigma * sums + beta / 2) + z * beta).sum(-1)
    return y
