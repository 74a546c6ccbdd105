"""Timing a plan on the GPU."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from tensoracle_cli.arrays import Array
from tensoracle_cli.engine.execution import LoadedPlan
from tensoracle_cli.engine.profiling import Kernel, profile
from tensoracle_cli.engine.runner import Runner
from tensoracle_cli.engine.target import Target
from tensoracle_cli.plans.cached import Built
from tensoracle_cli.plans.engines import load_plan, running
from tensoracle_cli.quantization.policy import owner

_PROFILED_RUNS = 10
_ROUND_MILLISECONDS = 100
_FEWEST_RUNS = 3
_MOST_RUNS = 100


@dataclass(frozen=True)
class Timing:
    median_ms: float
    p90_ms: float
    p99_ms: float

    @classmethod
    def of(cls, milliseconds: Sequence[float]) -> "Timing":
        return cls(*np.percentile(milliseconds, [50, 90, 99]).tolist())


class Timer:
    """Times one plan on one batch."""

    def __init__(self, runner: Runner, plan: LoadedPlan, inputs: Mapping[str, Array]) -> None:
        self.runner = runner
        self.outputs = runner.run(inputs)
        self._plan = plan
        self._inputs = inputs

    def gpu_milliseconds(self, warmup: int, iterations: int) -> list[float]:
        """The time of each inference between two CUDA events, with no copies."""
        self.runner.run(self._inputs)  # It may have run another batch since.
        return self.runner.gpu_milliseconds(warmup + iterations)[warmup:]

    def host_milliseconds(self, warmup: int, iterations: int) -> list[float]:
        """The time of each inference from NumPy arrays to NumPy arrays."""
        times = []
        for _ in range(warmup + iterations):
            start = time.perf_counter()
            self.runner.run(self._inputs)
            times.append(1e3 * (time.perf_counter() - start))
        return times[warmup:]

    def kernels(self) -> list[Kernel]:
        """The time of each kernel, with the user's layers that it came from."""
        found = profile(self._plan, self._inputs, _PROFILED_RUNS)
        return [replace(kernel, layers=list(dict.fromkeys(map(owner, kernel.layers)))) for kernel in found]


def median_in_turns(timers: Sequence[Timer], rounds: int) -> list[float]:
    """Each plan's median GPU time. In each round every plan has a warm-up, and then runs for a tenth of a second."""
    times: list[list[float]] = [[] for _ in timers]
    for _ in range(rounds):
        for timer, found in zip(timers, times, strict=True):
            once = min(timer.gpu_milliseconds(0, _FEWEST_RUNS))
            runs = int(np.clip(_ROUND_MILLISECONDS / max(once, 1e-3), _FEWEST_RUNS, _MOST_RUNS))
            found += timer.gpu_milliseconds(runs // 4, runs)
    return [Timing.of(found).median_ms for found in times]


@contextmanager
def timer_for(built: Built, target: Target, inputs: Mapping[str, Array]) -> Iterator[Timer]:
    """Put a plan on the GPU for the length of the block. It must have been obtained with its bytes."""
    assert built.entry.content is not None
    plan = load_plan(built.entry.content, target, built.entry.folder, built.remote, built.entry.manifest)
    with running(built.entry.manifest.precision), Runner(plan) as runner:
        yield Timer(runner, plan, inputs)
