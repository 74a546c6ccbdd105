"""Elementwise work on large arrays, on several cores. NumPy would use one."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

_AT_ONCE = 1 << 20  # Values. It bounds each thread's temporary arrays.
_FEWEST_RUNS = 4  # For a thread to be worth starting.
_MOST_THREADS = 8  # More would only wait for memory.


def in_runs(work: Callable[[slice], object], rows: int, row_size: int = 1) -> None:
    """Calls `work` on runs that cover the rows. np.errstate does not reach it."""
    step = max(1, _AT_ONCE // max(1, row_size))
    runs = [slice(start, start + step) for start in range(0, rows, step)]
    threads = min(len(runs) // _FEWEST_RUNS, os.cpu_count() or 1, _MOST_THREADS)
    if threads < 2:
        for run in runs:
            work(run)
        return
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, runs))
