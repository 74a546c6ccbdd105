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


@contextmanager
def timer_for(built: Built, target: Target, inputs: Mapping[str, Array]) -> Iterator[Timer]:
    """Put a plan on the GPU for the length of the block. It must have been obtained with its bytes."""
    assert built.entry.content is not None
    plan = load_plan(built.entry.content, target, built.entry.folder, built.remote)
    with running(built.entry.manifest.precision), Runner(plan) as runner:
        yield Timer(runner, plan, inputs)
