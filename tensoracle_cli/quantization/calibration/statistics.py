"""What fitting needs to know of one activation, in memory that does not grow with the data."""

import numpy as np

from tensoracle_cli.arrays import Array

HELD_OUT = 256  # Rows, and at most one in _ONE_IN.
_ONE_IN = 8


class Statistics:
    """A random few of the rows are held out of X^T X, so that they can judge what is fitted to it."""

    def __init__(self, depth: int) -> None:
        self.count = 0
        self.peaks = np.zeros(depth, np.float32)
        self.hessian = np.zeros((depth, depth), np.float32)
        self.held_out = np.zeros((0, depth), np.float32)
        self._lots = np.zeros(0)
        self._random = np.random.default_rng(0)

    @staticmethod
    def bytes_for(depth: int) -> int:
        return 4 * depth * (depth + HELD_OUT)

    def add(self, rows: Array) -> None:
        self.count += len(rows)
        np.maximum(self.peaks, np.abs(rows).max(0, initial=0), out=self.peaks)
        rows, lots = np.concatenate([self.held_out, rows]), np.append(self._lots, self._random.random(len(rows)))
        held = lots < min(1 / _ONE_IN, np.partition(lots, HELD_OUT)[HELD_OUT] if len(lots) > HELD_OUT else 1)
        self.held_out = rows[held]
        self._lots = lots[held]
        rows = rows[~held]
        with np.errstate(over="ignore", invalid="ignore"):
            self.hessian += rows.T @ rows
