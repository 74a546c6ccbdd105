"""The error figures of one output, accumulated chunk by chunk in float64."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Context, Decimal, localcontext

import numpy as np
from numpy.typing import ArrayLike

from tensoracle_cli.arrays import Array, widen
from tensoracle_cli.comparison.limits import checked_limit
from tensoracle_cli.declaration import format_shape
from tensoracle_cli.errors import InputError

CHUNK = 1 << 15  # Elements: the three float64 buffers then stay in the CPU's cache.
_ORDINARY = (1e-200, 1e200)  # Sums of squares in this range have neither overflowed nor lost their terms.
_WIDE = Context(prec=40)

# Maps positions in a stream of values to flat C-order positions in the array. None: the stream is in C order.
Locate = Callable[[Array], Array] | None


@dataclass(frozen=True, kw_only=True)
class OutputComparison:
    """How far a candidate is from a reference. A figure that has no meaning is None."""

    element_count: int = 0
    candidate_nonfinite_count: int = 0
    reference_nonfinite_count: int = 0
    max_absolute_error: float | None = None
    relative_l2_error: float | None = None
    cosine_similarity: float | None = None
    outside_tolerance_count: int | None = None
    outside_tolerance_fraction: float | None = None
    mismatch_count: int | None = None
    # The first non-finite element, or else the first with the largest error. None where the arrays are equal.
    worst_index: tuple[int, ...] | None = None
    worst_candidate: float | None = None
    worst_reference: float | None = None
    # The smallest atol that would leave no element outside at the given rtol, where some are outside.
    passing_atol: float | None = None


class Accumulator:
    """Takes any number of array pairs, each in any number of chunks."""

    def __init__(self, atol: float | None = None, rtol: float | None = None, *, histogram: bool = False) -> None:
        self._has_tolerance = atol is not None or rtol is not None
        self._atol = 0.0 if atol is None else checked_limit("atol", atol)
        self._rtol = 0.0 if rtol is None else checked_limit("rtol", rtol)
        self._exponents = np.zeros(2048, np.int64) if histogram else None
        self._buffers = np.empty((3, CHUNK))
        self._count = self._outside = self._mismatches = self._pair = 0
        self._nonfinite = [0, 0]
        self._integers = True
        self._shape: tuple[int, ...] = ()
        self._largest = self._passing_atol = 0.0
        # Sums of d*d, r*r, c*c and c*r: in floats while that is safe, and otherwise with no limit of range.
        self._sums = [0.0] * 4
        self._wide_sums = [Decimal(0)] * 4
        self._worst_rank: tuple[float, int, int] = (0.0, 0, 0)
        self._worst: tuple[tuple[int, ...], float, float] | None = None

    def begin(self, shape: tuple[int, ...]) -> None:
        self._shape = shape
        self._pair += 1

    def add_arrays(self, candidate: Array, reference: Array) -> None:
        self.begin(reference.shape)
        self.add(widen(candidate).reshape(-1), widen(reference).reshape(-1))

    def add(self, candidate: Array, reference: Array, locate: Locate = None, start: int = 0) -> None:
        """Take flat values; `locate` is given their positions counted from `start`."""
        self._count += reference.size
        self._integers &= candidate.dtype.kind != "f" and reference.dtype.kind != "f"
        with np.errstate(all="ignore"):
            for at in range(0, reference.size, CHUNK):
                self._chunk(candidate[at : at + CHUNK], reference[at : at + CHUNK], locate, start + at)

    def _chunk(self, candidate: Array, reference: Array, locate: Locate, start: int) -> None:
        c, r, d = self._buffers[:, : reference.size]
        c[...] = candidate
        r[...] = reference
        if _loses_digits(candidate) or _loses_digits(reference):
            (c_high, c_low), (r_high, r_low) = _halves(candidate), _halves(reference)
            np.add(c_high - r_high, c_low - r_low, out=d)
        else:
            np.subtract(c, r, out=d)
        sums = [float(a.dot(b)) for a, b in ((d, d), (r, r), (c, c), (c, r))]
        if not math.isfinite(sums[1] + sums[2]) and (bad := self._count_nonfinite(c, r)).any():
            self._consider(math.nan, bad, candidate, reference, locate, start)
            c[bad] = r[bad] = d[bad] = 0
        largest = max(float(d.max()), -float(d.min()))
        if all(_ORDINARY[0] < total < _ORDINARY[1] for total in sums[0 if largest else 1 : 3]):
            self._sums = [total + part for total, part in zip(self._sums, sums, strict=True)]
        else:
            self._add_scaled(c, r, d)
        # Of equal errors the first in C order is shown, whatever order the files hold them in.
        if largest > self._largest or (largest == self._largest > 0 and locate):
            self._largest = largest
            self._consider(largest, np.abs(d) == largest, candidate, reference, locate, start)
        if self._exponents is not None:
            self._exponents += np.bincount(d.view(np.int64) >> 52 & 2047, minlength=2048)
        if self._integers:
            self._mismatches += int(np.count_nonzero(d))
        if self._has_tolerance and largest > self._atol:
            self._count_outside(d, r)

    def _consider(
        self, error: float, where: Array, candidate: Array, reference: Array, locate: Locate, start: int
    ) -> None:
        positions = np.flatnonzero(where)
        flat = locate(positions + start) if locate else positions + start
        first = int(flat.argmin())
        # A non-finite value outranks any error, an infinite difference of finite values included.
        rank = (math.inf if math.isnan(error) else min(error, np.finfo(float).max), -self._pair, -int(flat[first]))
        if rank > self._worst_rank:
            self._worst_rank = rank
            index = tuple(int(i) for i in np.unravel_index(flat[first], self._shape))
            self._worst = (index, _number(candidate[positions[first]]), _number(reference[positions[first]]))

    def _count_nonfinite(self, c: Array, r: Array) -> Array:
        masks = [~np.isfinite(c), ~np.isfinite(r)]
        self._nonfinite = [count + int(mask.sum()) for count, mask in zip(self._nonfinite, masks, strict=True)]
        either = masks[0] | masks[1]
        self._outside += int(either.sum())
        return either

    def _add_scaled(self, c: Array, r: Array, d: Array) -> None:
        doubled = int(not np.isfinite(d).all())  # Two finite values can differ by more than float64 holds.
        (d, d_power), (r, r_power), (c, c_power) = map(_normalized, (c / 2 - r / 2 if doubled else d, r, c))
        parts = (
            (d @ d, 2 * (d_power + doubled)),
            (r @ r, 2 * r_power),
            (c @ c, 2 * c_power),
            (c @ r, c_power + r_power),
        )
        with localcontext(_WIDE):
            for slot, (total, power) in enumerate(parts):
                self._wide_sums[slot] += Decimal(float(total)) * Decimal(2) ** power

    def _count_outside(self, d: Array, r: Array) -> None:
        error = np.abs(d, out=d)
        allowance = np.multiply(np.abs(r, out=r), self._rtol, out=r) if self._rtol else 0.0
        outside = int(np.count_nonzero(error > self._atol + allowance))
        if outside:
            self._outside += outside
            self._passing_atol = max(self._passing_atol, float((error - allowance if self._rtol else error).max()))

    def result(self) -> OutputComparison:
        if not self._count:
            return OutputComparison()
        finite = not any(self._nonfinite)
        relative, cosine = self._ratios() if finite else (None, None)
        index, candidate, reference = self._worst or (None, None, None)
        return OutputComparison(
            element_count=self._count,
            candidate_nonfinite_count=self._nonfinite[0],
            reference_nonfinite_count=self._nonfinite[1],
            max_absolute_error=_finite(self._largest) if finite else None,
            relative_l2_error=relative,
            cosine_similarity=cosine,
            outside_tolerance_count=self._outside if self._has_tolerance else None,
            outside_tolerance_fraction=self._outside / self._count if self._has_tolerance else None,
            mismatch_count=self._mismatches if self._integers else None,
            worst_index=index,
            worst_candidate=candidate,
            worst_reference=reference,
            passing_atol=_finite(self._passing_atol) if finite and self._outside else None,
        )

    def histogram(self) -> dict[int, int]:
        """p -> how many errors lie from 2^p up to 2^(p + 1). Errors of zero are left out."""
        if self._exponents is None:
            return {}
        return {biased - 1023: count for biased, count in enumerate(self._exponents.tolist()) if biased and count}

    def _ratios(self) -> tuple[float | None, float | None]:
        with localcontext(_WIDE):
            dd, rr, cc, cr = (Decimal(plain) + wide for plain, wide in zip(self._sums, self._wide_sums, strict=True))
            relative = 0.0 if not dd else _finite(float((dd / rr).sqrt())) if rr else None
            cosine = max(-1.0, min(1.0, float(cr / (cc * rr).sqrt()))) if cc and rr else None
        return relative, cosine


def _loses_digits(values: Array) -> bool:
    return values.dtype.kind in "iu" and values.dtype.itemsize == 8


def _halves(values: Array) -> tuple[Array, Array | float]:
    """Two float64 parts whose sum is exactly the value."""
    if not _loses_digits(values):
        return values.astype(np.float64), 0.0
    low = values & values.dtype.type(0xFFFFFFFF)
    return (values - low).astype(np.float64), low.astype(np.float64)


def _normalized(values: Array) -> tuple[Array, int]:
    power = math.frexp(float(np.abs(values).max()))[1]
    return np.ldexp(values, -power), power


def _number(value: np.generic) -> float:
    return float(value) if value.dtype.kind == "f" else int(value)


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def compare_outputs(
    candidate: ArrayLike, reference: ArrayLike, *, atol: float | None = None, rtol: float | None = None
) -> OutputComparison:
    """Compare two arrays of one shape. An element is outside when |c - r| > atol + rtol * |r|."""
    ours, theirs = widen(np.asarray(candidate)), widen(np.asarray(reference))
    for side, array in (("candidate", ours), ("reference", theirs)):
        if array.dtype.kind not in "biuf":
            raise InputError(f"the {side} holds {array.dtype} values, not real numbers")
    if problem := shape_problem(ours.shape, theirs.shape):
        raise InputError(problem)
    accumulator = Accumulator(atol, rtol)
    accumulator.add_arrays(ours, theirs)
    return accumulator.result()


def shape_problem(candidate: tuple[int, ...], reference: tuple[int, ...]) -> str | None:
    if candidate == reference:
        return None
    return f"the candidate has shape {format_shape(candidate)} and the reference {format_shape(reference)}"
