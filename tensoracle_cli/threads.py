"""Work on several cores, for NumPy and the picture libraries. They would use one, but let go of the GIL."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")
_AT_ONCE = 1 << 20  # Values. It bounds each thread's temporary arrays.
_FEWEST_RUNS = 4  # For a thread to be worth starting.
_MOST_THREADS = min(8, os.cpu_count() or 1)  # More would only wait for memory.


def in_runs(work: Callable[[slice], object], rows: int, row_size: int = 1) -> None:
    """Calls `work` on runs that cover the rows. np.errstate does not reach it."""
    step = max(1, _AT_ONCE // max(1, row_size))
    runs = [slice(start, start + step) for start in range(0, rows, step)]
    in_threads(work, runs, len(runs) // _FEWEST_RUNS)


def in_threads(work: Callable[[T], R], items: Sequence[T], most: int = _MOST_THREADS) -> list[R]:
    """Give the result of `work` on each item. Of several errors, the first item's is raised."""
    threads = min(most, len(items), _MOST_THREADS)
    if threads < 2:
        return list(map(work, items))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, items))
