"""Timing a plan on the GPU."""

import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from tensoracle_cli.arrays import Array
from tensoracle_cli.engine.loading import LoadedPlan
from tensoracle_cli.engine.profiling import Kernel, profile
from tensoracle_cli.engine.runner import Runner
from tensoracle_cli.engine.stepping import runner_for
from tensoracle_cli.engine.target import Target
from tensoracle_cli.plans.cached import Built
from tensoracle_cli.plans.engines import load_plan, running
from tensoracle_cli.quantization.policy import owner

_PROFILED_RUNS = 10
_ROUND_MILLISECONDS = 100
_FEWEST_RUNS = 3
_MOST_RUNS = 100
_RUNS_TO_CAPTURE = 2


@dataclass(frozen=True)
class Timing:
    median_ms: float
    p90_ms: float
    p99_ms: float
    mean_ms: float

    @classmethod
    def of(cls, milliseconds: Sequence[float]) -> "Timing":
        median, p90, p99 = np.percentile(milliseconds, [50, 90, 99]).tolist()
        return cls(median, p90, p99, statistics.fmean(milliseconds))


Batch = Mapping[str, Array]


def traffic_of(batches: Callable[[], Iterable[Batch]], most: int) -> list[Batch]:
    """The batches to time on, from the smallest to the largest. Past `most`, they are evenly spread over the sizes."""
    sizes = [sum(array.size for array in batch.values()) for batch in batches()]
    order = np.argsort(sizes, kind="stable")
    chosen = order[np.linspace(len(order) - 1, 0, min(most, len(order))).round().astype(int)[::-1]].tolist()
    found = {index: batch for index, batch in enumerate(batches()) if index in chosen}
    return [found[index] for index in chosen]


class Timer:
    """Times one plan on some batches. For a step of generation, a GPU time is that of one token."""

    def __init__(self, runner: Runner, plan: LoadedPlan, batches: Sequence[Batch]) -> None:
        self.runner = runner
        self.plan = plan
        self.batches = batches

    def gpu_milliseconds(self, warmup: int, iterations: int) -> list[list[float]]:
        """For each batch, its share of the inferences: each one's time between two CUDA events, with no copies."""
        warmup, iterations = self._shares(warmup, iterations)
        times = []
        for batch in self.batches:
            self.runner.stage(batch)
            times.append(self.runner.gpu_milliseconds(warmup + iterations)[warmup:])
        return times

    def host_milliseconds(self, warmup: int, iterations: int) -> list[float]:
        """The time of each inference from NumPy arrays to NumPy arrays. The batches take turns, as traffic does."""
        warmup, iterations = self._shares(warmup, iterations)
        times = []
        for batch in [*self.batches] * (warmup + iterations):
            start = time.perf_counter()
            self.runner.run(batch)
            times.append(1e3 * (time.perf_counter() - start))
        return times[warmup * len(self.batches) :]

    def _shares(self, warmup: int, iterations: int) -> tuple[int, int]:
        """Each batch's part of them. After another batch, its first two runs make its CUDA graph."""
        count = len(self.batches)
        return max(warmup // count, _RUNS_TO_CAPTURE if count > 1 else 0), -(-iterations // count)

    def kernels(self) -> list[Kernel]:
        """The time of each kernel on the middle batch, with the user's layers that it came from."""
        found = profile(self.plan, self.batches[len(self.batches) // 2], _PROFILED_RUNS)
        return [replace(kernel, layers=list(dict.fromkeys(map(owner, kernel.layers)))) for kernel in found]


def typical(times_by_batch: Iterable[Sequence[float]]) -> float:
    """The mean over the batches of each one's lower quartile, which other work on the GPU moves little."""
    return statistics.fmean(np.percentile(times, 25) for times in times_by_batch)


def times_in_turns(timers: Sequence[Timer], rounds: int) -> list[list[float]]:
    """Each plan's GPU time in each round. In a round every plan has a warm-up, and runs for a tenth of a second."""
    runs = []
    for timer in timers:
        once = min(map(min, timer.gpu_milliseconds(_RUNS_TO_CAPTURE, 1)))
        fewest = _FEWEST_RUNS * len(timer.batches)
        runs.append(max(fewest, min(_MOST_RUNS, int(_ROUND_MILLISECONDS / max(once, 1e-3)))))
    times: list[list[float]] = [[] for _ in timers]
    for _ in range(rounds):
        for timer, count, found in zip(timers, runs, times, strict=True):
            found.append(typical(timer.gpu_milliseconds(count // 4, count)))
    return times


def time_alone(timer: Timer) -> float:
    """One plan's GPU time, in one round."""
    return times_in_turns([timer], 1)[0][0]


def open_timer(built: Built, target: Target, batches: Sequence[Batch]) -> Timer:
    """Put a plan on the GPU, until its runner is closed. It must have been obtained with its bytes."""
    assert built.entry.content is not None
    plan = load_plan(built.entry.content, target, built.entry.folder, built.remote, built.entry.manifest)
    return Timer(runner_for(plan), plan, batches)


@contextmanager
def timer_for(built: Built, target: Target, batches: Sequence[Batch]) -> Iterator[Timer]:
    """Have a plan on the GPU for the length of the block."""
    timer = open_timer(built, target, batches)
    with running(built.entry.manifest.precision), timer.runner:
        yield timer
