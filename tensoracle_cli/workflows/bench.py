"""`bench`: each precision's speed on the GPU, beside its error."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tensoracle_cli.arrays import Array
from tensoracle_cli.comparison.verdict import tally
from tensoracle_cli.engine.runner import Runner
from tensoracle_cli.errors import InputError, PrecisionUnavailableError, TensoracleError, UnsupportedError
from tensoracle_cli.events import Listener
from tensoracle_cli.ir.precision import FP16, FP32, AnyPrecision
from tensoracle_cli.model.cached_plans import Built, obtain, request_for_variant
from tensoracle_cli.model.engines import load_plan
from tensoracle_cli.model.model import Model
from tensoracle_cli.model.samples import GENERATED, Data, generated
from tensoracle_cli.model.source import Device, Source, choose_device
from tensoracle_cli.passes.formats import faster_forms


@dataclass(frozen=True)
class Timing:
    median_ms: float
    p90_ms: float
    p99_ms: float

    @classmethod
    def of(cls, milliseconds: Sequence[float]) -> "Timing":
        return cls(*np.percentile(milliseconds, [50, 90, 99]).tolist())


@dataclass(frozen=True)
class Measured:
    gpu: Timing
    host_to_host: Timing
    inferences_per_second: float  # Host to host, one after another.
    device_bytes: int
    plan_bytes: int
    speedup: float  # Of the median GPU time, over the first row's.
    relative_l2_error: float | None  # Of the worst output, against the first row's. None where it is not finite.


@dataclass
class Benched:
    source: Path
    device: Device
    iterations: int
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    measured: dict[AnyPrecision, Measured] = field(default_factory=dict)
    skipped: dict[AnyPrecision, str] = field(default_factory=dict)
    errors: dict[AnyPrecision, TensoracleError] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def error(self) -> TensoracleError | None:
        return next(iter(self.errors.values()), None)


def bench(
    source: Source, asked: Sequence[AnyPrecision], data: Data, warmup: int, iterations: int, listener: Listener
) -> Benched:
    target = source.target()
    device = choose_device("gpu", target, [*asked, FP16])
    model, benched = Model(source, target, data), Benched(source.recipe, device, iterations)
    benched.notes += [] if data else [GENERATED]
    inputs: dict[str, Array] = {}
    first, placed = None, []
    for precision in dict.fromkeys([FP32, *(asked or model.offered())]):
        try:
            target.require([precision])
            variant = model.at(precision)
            built = obtain(request_for_variant(model, variant), listener, load=True)
            placed += [precision] if variant.placement else []
            io, profile = built.entry.manifest.io, built.entry.manifest.profile
            inputs = inputs or (next(data.arrays(io, profile)) if data else generated(io, profile))
            assert built.entry.content is not None
            with Runner(load_plan(built.entry.content, target, built.entry.folder)) as runner:
                outputs = {name: array.copy() for name, array in runner.run(inputs).items()}
                first = first or outputs
                benched.measured[variant.precision] = _measure(
                    runner, built, inputs, warmup, iterations, benched.measured, _worst_error(outputs, first)
                )
        except TensoracleError as error:
            if isinstance(error, PrecisionUnavailableError | UnsupportedError) and precision not in asked:
                benched.skipped[precision] = error.message
            elif isinstance(error, InputError) and not benched.measured:
                raise  # The recipe or the data is at fault, and would be at every precision.
            else:
                benched.errors[precision] = error
    if benched.error and not benched.measured:
        raise benched.error
    benched.shapes = {name: array.shape for name, array in inputs.items()}
    benched.notes += filter(None, [faster_forms(placed)])
    return benched


def _measure(
    runner: Runner,
    built: Built,
    inputs: Mapping[str, Array],
    warmup: int,
    iterations: int,
    earlier: Mapping[AnyPrecision, Measured],
    error: float | None,
) -> Measured:
    times = []
    for _ in range(warmup + iterations):
        start = time.perf_counter()
        runner.run(inputs)
        times.append(1e3 * (time.perf_counter() - start))
    times, gpu = times[warmup:], Timing.of(runner.gpu_milliseconds(iterations))
    baseline = next((row.gpu for row in earlier.values()), gpu)
    return Measured(
        gpu=gpu,
        host_to_host=Timing.of(times),
        inferences_per_second=1e3 * len(times) / sum(times),
        device_bytes=runner.device_bytes(),
        plan_bytes=built.entry.manifest.plan_bytes,
        speedup=baseline.median_ms / gpu.median_ms,
        relative_l2_error=error,
    )


def _worst_error(outputs: Mapping[str, Array], baseline: Mapping[str, Array]) -> float | None:
    errors = [verdict.comparison.relative_l2_error for verdict in tally([outputs], [baseline]).values()]
    return None if None in errors else max(error or 0.0 for error in errors)
