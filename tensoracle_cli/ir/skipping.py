"""Skipping padding: the two inputs that a graph gains for it, and how they follow from the mask."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tensoracle_cli.arrays import Array

POSITIONS = "token_positions"  # (tokens,): where each token lies in the flattened batch.
ROWS = "token_rows"  # (batch, length): which token each position is.
TOKENS = "tokens"  # The name of the first one's axis.


@dataclass(frozen=True)
class Skipping:
    mask: str  # The input that is 0 at padding.
    outputs: Sequence[str] = ()  # Those that have the mask's positions. They are zeros at padding.
    reads_first: bool = False  # The model reads the first position even where that is padding, as a classifier does.

    def computed(self, mask: Array) -> Array:
        """True at the positions that are computed."""
        real = mask != 0
        if self.reads_first:
            real |= ~real.any(1, keepdims=True)  # An empty row's first position attends to all the others.
            real[:, :1] = True
        return real


def token_count(computed: Array) -> int:
    import numpy as np

    return max(1, int(np.count_nonzero(computed)))


def token_indices(computed: Array, count: int) -> dict[str, Array]:
    """The two inputs, for a plan that takes `count` tokens. Padding repeats the token before it."""
    import numpy as np  # A cache hit imports this module, and needs no NumPy.

    found = np.flatnonzero(computed)
    positions = np.zeros(count, np.int32)
    positions[: len(found)] = found
    rows = np.maximum(np.cumsum(computed, dtype=np.int32) - 1, 0)
    return {POSITIONS: positions, ROWS: rows.reshape(computed.shape)}
