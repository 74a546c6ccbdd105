"""Finding rows and channels that are wholly wrong. A figure of the whole array misses them if they are small."""

import numpy as np

from tensoracle_cli.arrays import Array
from tensoracle_cli.metrics.limits import Limit
from tensoracle_cli.metrics.rows import Block

_WHOLLY = 0.9**2  # The error's sum of squares over the reference's.
_DEAD = 1e-12**2  # Of the largest channel. Training has driven a smaller one to zero.
_FEWEST = 8  # Values. A shorter row or channel may be wrong by chance.
_MOST_CHANNELS = 1 << 18


class LostParts:
    """A row is the last axis, and a channel is one position on it in every row."""

    def __init__(self) -> None:
        self._rows = 0
        self._lost_rows = 0
        self._row_sums: Array = np.zeros((2, 0))  # Of the squared errors and references, for the rows under way.
        self._channel_sums: Array | None = None

    def add(self, block: Block, length: int, kept: Array | None) -> None:
        reference = block.reference.astype(np.float64)
        squares = np.stack([block.candidate - reference, reference]) ** 2
        if kept is not None:
            squares = np.where(kept, squares, 0)
        columns = slice(block.column, block.column + reference.shape[1])
        self._row_sums = squares.sum(2) + (self._row_sums if block.column else 0)
        if columns.stop == length:
            self._rows += len(reference) if kept is None else int(kept.any(1).sum())
            self._lost_rows += int(_are_lost(self._row_sums).sum()) if length >= _FEWEST else 0
        if self._channel_sums is None:
            self._channel_sums = np.zeros((2, length if length <= _MOST_CHANNELS else 0))
        if self._channel_sums.shape[1] == length:
            self._channel_sums[:, columns] += squares.sum(1)
        else:  # The last axis changes from one sample to the next, so it holds no channels.
            self._channel_sums = np.zeros((2, 0))

    def note(self, limit: Limit) -> str | None:
        """What to say of an output that has passed this limit."""
        if self._lost_rows and "min_row_cosine" not in limit.rows:
            found = f"{self._lost_rows:,} of {self._rows:,} rows are wholly wrong"
            return f"{found}, which these limits do not see; --min-row-cosine 0.9 would"
        if self._channel_sums is None or self._rows < _FEWEST:
            return None
        sizes = self._channel_sums[1]
        lost = _are_lost(self._channel_sums) & (sizes > _DEAD * sizes.max(initial=0))
        if not lost.any():
            return None
        size = np.sqrt(self._channel_sums[1, lost].max() / self._rows)
        found = f"{lost.sum():,} of {lost.size:,} channels on the last axis are wholly wrong"
        return f"{found}, which these limits do not see; --rtol 0.5 --atol {size / 4:.2g} would"


def _are_lost(sums: Array) -> Array:
    wrong, size = sums
    return (size > 0) & np.isfinite(size) & (wrong >= _WHOLLY * size)
