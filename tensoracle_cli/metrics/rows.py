"""Taking the row metrics over blocks of rows."""

import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from tensoracle_cli.arrays import Array
from tensoracle_cli.metrics.row_metrics import ROW_METRICS
from tensoracle_cli.metrics.row_metrics.metric import State

BLOCK = 1 << 15  # Elements.
ALWAYS_UP_TO = 1 << 22  # Elements. A larger array gets its row metrics only where one is limited.


class Block(NamedTuple):
    """Some columns of some rows. The blocks of a row come one after another, in order."""

    candidate: Array
    reference: Array
    rows: Array  # Their numbers, in C order.
    column: int  # The first.


def row_length(shape: tuple[int, ...]) -> int:
    return shape[-1] if shape else 1


def cuts(shape: tuple[int, ...]) -> Iterator[tuple[range, range]]:
    """Rows and columns, such that the blocks follow one another in C order."""
    count = math.prod(shape[:-1])
    length = row_length(shape)
    step = max(1, BLOCK // max(length, 1))
    for first in range(0, count if length else 0, step):
        for column in range(0, length, BLOCK):
            yield range(first, min(first + step, count)), range(column, min(column + BLOCK, length))


def blocks_of(candidate: Array, reference: Array) -> Iterator[Block]:
    ours, theirs = (side.reshape(math.prod(side.shape[:-1]), row_length(side.shape)) for side in (candidate, reference))
    for rows, columns in cuts(reference.shape):
        where = slice(rows.start, rows.stop), slice(columns.start, columns.stop)
        yield Block(ours[where], theirs[where], np.arange(rows.start, rows.stop), columns.start)


def positions_of(block: Block, length: int, indices: Array) -> Array:
    """Where some of a block's elements lie in the whole array. Both are counted flat, in C order."""
    rows, columns = np.divmod(indices, block.reference.shape[1])
    return block.rows[rows] * length + block.column + columns


def kept_in(block: Block, mask: Array, shape: tuple[int, ...]) -> Array | None:
    """Which of a block's elements a mask of the array's leading axes keeps. None where it keeps them all."""
    if mask.ndim < len(shape):
        by_row = mask.reshape(-1)[block.rows // math.prod(shape[mask.ndim : -1])]
        return None if by_row.all() else np.broadcast_to(by_row[:, None], block.reference.shape)
    columns = slice(block.column, block.column + block.reference.shape[1])
    return mask.reshape(-1, row_length(shape))[block.rows, columns]


class RowFigures:
    def __init__(self, wanted: Collection[str] | None = None) -> None:
        """`wanted` has the limits' keys of the metrics to take, if not all. The total of any other is NaN."""
        self.count = 0
        self.longest = 0
        self._metrics = {slot: each for slot, each in enumerate(ROW_METRICS) if wanted is None or each.limit in wanted}
        self.totals = [math.nan] * len(ROW_METRICS)
        for slot, metric in self._metrics.items():
            self.totals[slot] = math.inf if metric.of_worst_row else 0.0
        self._states: list[State] = []
        self._seen: Array = np.zeros(0, bool)

    def add(self, block: Block, length: int, kept: Array | None, agreed: Array | None) -> None:
        """`kept` is false where a mask leaves an element out. `agreed` marks equal infinities."""
        ours = block.candidate.astype(np.float64)
        theirs = block.reference.astype(np.float64)
        metrics = self._metrics.values()
        states = []
        for metric in metrics:
            # An infinity means something to a softmax, and nothing to a cosine.
            used = kept if agreed is None or math.isinf(metric.neutral) else ~agreed & (True if kept is None else kept)
            states.append(
                metric.start(*(x if used is None else np.where(used, x, metric.neutral) for x in (ours, theirs)))
            )
        seen = np.ones(len(ours), bool) if kept is None else np.asarray(kept.any(1))
        if block.column:
            states = [metric.join(*pair) for metric, *pair in zip(metrics, self._states, states, strict=True)]
            seen |= self._seen
        self._states = states
        self._seen = seen
        self.longest = max(self.longest, length)
        if block.column + ours.shape[1] == length and seen.any():
            self.count += int(seen.sum())
            for (slot, metric), state in zip(self._metrics.items(), states, strict=True):
                values = metric.finish(state)[seen]
                total = self.totals[slot]
                self.totals[slot] = float(values.min(initial=total) if metric.of_worst_row else total + values.sum())

    def merge(self, other: "RowFigures") -> None:
        self.count += other.count
        self.longest = max(self.longest, other.longest)
        for slot, (metric, total) in enumerate(zip(ROW_METRICS, other.totals, strict=True)):
            ours = self.totals[slot]
            self.totals[slot] = float(np.minimum(ours, total)) if metric.of_worst_row else ours + total

    def result(self) -> dict[str, float]:
        figures = {
            metric.figure: total if metric.of_worst_row else total / self.count
            for metric, total in zip(ROW_METRICS, self.totals if self.count else (), strict=False)
        }
        return {name: value for name, value in figures.items() if math.isfinite(value)}
