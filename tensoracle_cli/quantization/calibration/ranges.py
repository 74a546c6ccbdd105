"""Choosing the magnitude at which an activation is clipped, from a histogram that any number of batches fill."""

import numpy as np

from tensoracle_cli.arrays import Array, largest_magnitude, on_host
from tensoracle_cli.dtypes import is_float, largest_code

# A bin is the top 16 bits of a float32: 128 bins to an octave. The edges never move, so batches need no second pass.
_BINS = 0x7F80


def _edges(bins: Array) -> Array:
    return (bins.astype(np.uint32) << 16).view(np.float32).astype(np.float64)


class Magnitudes:
    def __init__(self, *, has_histogram: bool) -> None:
        """The method `max` needs no histogram."""
        self.peak = 0.0
        self.counts = np.zeros(_BINS if has_histogram else 0, np.int64)

    def add(self, x: Array) -> None:
        """The values are finite float32."""
        self.peak = max(self.peak, largest_magnitude(x))
        if self.counts.size and x.size:
            self.counts += on_host(np.bincount(np.abs(x).ravel().view(np.int32) >> 16, minlength=_BINS))

    def limit(self, codes: str, method: str, percentile: float) -> float:
        if method == "max" or not self.peak:
            return self.peak
        bins = np.flatnonzero(self.counts)
        counts = self.counts[bins]
        tops = np.minimum(_edges(bins + 1), self.peak)
        if method == "percentile":
            found = np.searchsorted(counts.cumsum(), counts.sum() * (percentile / 100))
            return float(tops[found]) if bins[found] else self.peak  # Clipping at 0 would erase the tensor.
        values = (_edges(bins) + tops) / 2
        candidates = self.peak * 2 ** -np.arange(0, 10, 1 / 32)
        return float(min(candidates, key=lambda limit: counts @ _squared_error(values, limit, codes)))


def _squared_error(values: Array, limit: float, codes: str) -> Array:
    """A clipped value loses its excess. Any other is rounded, which errs by step^2 / 12 on average."""
    scale = limit / largest_code(codes)
    step = scale
    if is_float(codes):  # E4M3: three bits of mantissa, and subnormals below 2^-6.
        step = scale * 2 ** (np.floor(np.log2(np.maximum(values / scale, 2.0**-6))) - 3)
    return np.where(values > limit, (values - limit) ** 2, np.minimum(step**2 / 12, values**2))
