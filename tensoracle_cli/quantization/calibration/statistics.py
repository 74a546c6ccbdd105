"""What fitting needs to know of one activation, in memory that does not grow with the data."""

from collections.abc import Mapping

import numpy as np

from tensoracle_cli.arrays import Array, beside, namespace, on_host

HELD_OUT = 256  # Rows, and at most one in _ONE_IN.
_ONE_IN = 8


class Statistics:
    """A random few of the rows are held out of X^T X, so that they can judge what is fitted to it.

    X^T X and those rows stay where the rows were computed. The peaks are on the host.
    """

    def __init__(self, depth: int) -> None:
        self.count = 0
        self.peaks = np.zeros(depth, np.float32)
        self.hessian: Array = np.zeros((depth, depth), np.float32)
        self.held_out: Array = np.zeros((0, depth), np.float32)
        self._lots = np.zeros(0)
        self._random = np.random.default_rng(0)

    @staticmethod
    def bytes_for(depth: int) -> int:
        return 4 * depth * (depth + HELD_OUT)

    def add(self, rows: Array) -> None:
        if not rows.size:
            return
        if not self.count:
            self.hessian = namespace(rows).zeros(self.hessian.shape, np.float32)
            self.held_out = rows[:0]
        self.count += len(rows)
        np.maximum(self.peaks, on_host(np.abs(rows).max(0)), out=self.peaks)
        lots = np.append(self._lots, self._random.random(len(rows)))
        rows = np.concatenate([self.held_out, rows])
        held = lots < min(1 / _ONE_IN, np.partition(lots, HELD_OUT)[HELD_OUT] if len(lots) > HELD_OUT else 1)
        self.held_out = rows[beside(rows, np.flatnonzero(held))]
        self._lots = lots[held]
        rows = rows[beside(rows, np.flatnonzero(~held))]
        with np.errstate(over="ignore", invalid="ignore"):
            self.hessian += rows.T @ rows

    def arrays(self) -> dict[str, Array]:
        """All that fitting reads, on the host."""
        arrays = {"count": np.array(self.count), "peaks": self.peaks}
        return arrays | {"hessian": on_host(self.hessian), "held_out": on_host(self.held_out)}

    @classmethod
    def of(cls, arrays: Mapping[str, Array]) -> "Statistics":
        found = cls(0)
        found.count = int(arrays["count"])
        found.peaks = arrays["peaks"]
        found.hessian = arrays["hessian"]
        found.held_out = arrays["held_out"]
        return found
