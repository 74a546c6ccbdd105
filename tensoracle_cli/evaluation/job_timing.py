"""Timing the whole job, from items to answers, and each of its stages."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tensoracle_cli.engine.profiles import Serving
from tensoracle_cli.engine.stepping import Stepper
from tensoracle_cli.evaluation.timing import Batch, Timer, times_in_turns, traffic_of
from tensoracle_cli.runtime import batching
from tensoracle_cli.runtime.engines import Engine
from tensoracle_cli.runtime.prediction import Predictor
from tensoracle_cli.runtime.program import Arrays, Program
from tensoracle_cli.tasks.task import Task

_SECONDS = 0.25  # Of one round.
_ROUNDS = 3
_FIRST_ITEMS = 64
_MOST_WINDOWS = 8
_MOST_CALLS = 500
_TIMED_BATCHES = 12


class Goal(StrEnum):
    """What `optimize` minimizes."""

    THROUGHPUT = "throughput"  # `predict` on many items.
    LATENCY = "latency"  # `predict` on one.
    GPU = "gpu"  # The plan alone, on the samples' own batches.


class Traffic(NamedTuple):
    batches: Sequence[Batch]  # Some of those that are sent, from the smallest to the largest.
    items: float  # How many items a batch has, on average.


@dataclass(frozen=True)
class JobTimes:
    items_per_second: float
    latency_ms: float  # The median, for one item a call.
    latency_p99_ms: float
    stages: Mapping[str, float]  # Each one's milliseconds for an item, when it runs alone. In a job they overlap.

    @property
    def shares(self) -> dict[str, float]:
        return {name: ms / sum(self.stages.values()) for name, ms in self.stages.items()}


class _Replay(Program):
    """A program that runs each shape once, and then gives those outputs at once. It leaves only the host's work."""

    def __init__(self, program: Program) -> None:
        super().__init__(program.serving, program.precision)
        self.device = program.device
        self._program = program
        self._outputs: dict[object, Arrays] = {}

    @property
    def stepper(self) -> Stepper:
        return self._program.stepper

    def _submit(self, inputs: Mapping[str, ArrayLike]) -> Callable[[], Arrays]:
        shapes = tuple(array.shape for array in self.serving.conformed(inputs).values())
        if shapes not in self._outputs:
            self._outputs[shapes] = {name: array.copy() for name, array in self._program.run(inputs).items()}
        return lambda: self._outputs[shapes]

    def close(self) -> None:
        """The program is the caller's."""


class Job:
    """A task with some of the user's own items, which are repeated to make as many as a timing needs."""

    def __init__(self, task: Task, items: Sequence[Any], prompt: str | None) -> None:
        self._task = task
        self._processor = task.processor.with_prompt(prompt)
        self._items = items

    def traffic(self, serving: Serving, goal: Goal) -> Traffic:
        """Give the batches that `predict` would send to a plan."""
        processor = self._processor
        calls = (
            [[item] for item in self._items[:_FIRST_ITEMS]] if goal is Goal.LATENCY else [self._many(processor.window)]
        )
        batches = [
            {name: np.asarray(it) for name, it in batching.collated(batch, group, processor, serving.io).items()}
            for items in calls
            for group in processor.encode(items, "item {}".format)
            for batch in batching.sorted_batches(serving, processor, group)
        ]
        return Traffic([batches[at] for at in traffic_of(batches, _TIMED_BATCHES)], sum(map(len, calls)) / len(batches))

    def host_ms(self, program: Program, goal: Goal) -> float:
        """Time the job for one item, with a GPU that takes no time."""
        predictor = Predictor(_Replay(program), self._task)
        return statistics.median(self._calls_ms(predictor)) if goal is Goal.LATENCY else self._item_ms(predictor)

    def times(self, engine: Engine) -> JobTimes:
        predictor = Predictor(engine, self._task)
        item_ms = self._item_ms(predictor)
        calls = sorted(self._calls_ms(predictor))
        items = self._enough(item_ms, predictor)
        windows = [window for window, _ in predictor.encoded(items, self._processor)]
        replayed = Predictor(_Replay(engine), self._task)
        traffic = self.traffic(engine.serving, Goal.THROUGHPUT)
        stages = {
            "encode": _median_ms(lambda: list(predictor.encoded(items, self._processor))) / len(items),
            "gpu": statistics.median(*times_in_turns([Timer(engine, traffic.batches)], _ROUNDS)) / traffic.items,
            "batch_and_decode": _median_ms(lambda: [replayed.answers_of(it, {}) for it in windows]) / len(items),
        }
        return JobTimes(1e3 / item_ms, statistics.median(calls), calls[len(calls) * 99 // 100], stages)

    def _many(self, count: int) -> list[Any]:
        return list(islice(cycle(self._items), count))

    def _enough(self, item_ms: float, predictor: Predictor) -> list[Any]:
        return self._many(int(min(max(1e3 * _SECONDS / item_ms, _FIRST_ITEMS), _MOST_WINDOWS * predictor.window)))

    def _predict(self, predictor: Predictor, items: Sequence[Any]) -> None:
        for _ in predictor.answers(items, self._processor, {}, warn=lambda _: None):
            pass

    def _item_ms(self, predictor: Predictor) -> float:
        """Time many items in one call. A small call shows how many fit in a round, and gets everything ready."""
        few = self._many(_FIRST_ITEMS)
        items = self._enough(_median_ms(lambda: self._predict(predictor, few)) / len(few) / 2, predictor)
        return _median_ms(lambda: self._predict(predictor, items)) / len(items)

    def _calls_ms(self, predictor: Predictor) -> list[float]:
        items = self._items[:_FIRST_ITEMS]
        for item in items:
            self._predict(predictor, [item])
        times: list[float] = []
        for item in islice(cycle(items), _MOST_CALLS):
            start = time.perf_counter()
            self._predict(predictor, [item])
            times.append(1e3 * (time.perf_counter() - start))
            if len(times) >= len(items) and sum(times) > 1e3 * _SECONDS:
                break
        return times


def _median_ms(work: Callable[[], object]) -> float:
    """The median of a few rounds, which leaves out a slow first one."""
    times = []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        work()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)
