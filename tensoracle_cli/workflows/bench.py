"""`bench`: each precision's speed on the GPU, beside its error."""

import math
import shlex
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from tensoracle_cli import activity
from tensoracle_cli.arrays import Array
from tensoracle_cli.comparison.regression import Change, Earlier
from tensoracle_cli.comparison.tally import tally
from tensoracle_cli.declaration import InputShape, Shape, format_shape
from tensoracle_cli.engine.profiling import Kernel, profile
from tensoracle_cli.engine.runner import Runner
from tensoracle_cli.errors import InputError, TensoracleError
from tensoracle_cli.events import Listener
from tensoracle_cli.ir.precision import FP16, FP32, AnyPrecision
from tensoracle_cli.model.cached_plans import obtain
from tensoracle_cli.model.engines import load_plan, running
from tensoracle_cli.model.judging import is_skippable
from tensoracle_cli.model.model import Model, Variant
from tensoracle_cli.model.plan_requests import request_for_variant
from tensoracle_cli.model.records import Record, record_of
from tensoracle_cli.model.samples import GENERATED, Data, generated
from tensoracle_cli.model.source import Device, Source, choose_device
from tensoracle_cli.passes.formats import FAST_FORMS, PASS_DEFAULT, faster_forms
from tensoracle_cli.passes.policy import owner

_MUCH_WIDER = 4  # Times the data's size, for a range of shapes to be worth a word.
_SLOWER = 1.02  # Times are not good to less than this.
_PROFILED_RUNS = 10


@dataclass(frozen=True)
class Timing:
    median_ms: float
    p90_ms: float
    p99_ms: float

    @classmethod
    def of(cls, milliseconds: Sequence[float]) -> "Timing":
        return cls(*np.percentile(milliseconds, [50, 90, 99]).tolist())


@dataclass
class Measured:
    gpu: Timing
    host_to_host: Timing
    inferences_per_second: float  # Host to host, one after another.
    device_bytes: int
    plan_bytes: int
    relative_l2_error: float | None  # Of the worst output, against the first row's. None where it is not finite.
    speedup: float = 1.0  # Of the median GPU time, over the first row's.
    speedup_over_fp16: float | None = None
    kernels: list[Kernel] | None = None


@dataclass
class Benched:
    source: Path
    device: Device
    iterations: int
    shapes: dict[str, Shape] = field(default_factory=dict)
    measured: dict[AnyPrecision, Measured] = field(default_factory=dict)
    skipped: dict[AnyPrecision, str] = field(default_factory=dict)
    errors: dict[AnyPrecision, TensoracleError] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    gpu: str = ""
    record: Record | None = None
    changes: dict[AnyPrecision, Change] = field(default_factory=dict)  # In GPU time, since an earlier result.

    baseline_error: TensoracleError | None = None  # Nothing could be compared with that result.

    @property
    def passed(self) -> bool | None:
        return not any(change.regressed for change in self.changes.values()) if self.changes else None

    @property
    def error(self) -> TensoracleError | None:
        return next(iter(self.errors.values()), self.baseline_error)


def bench(
    source: Source,
    asked: Sequence[AnyPrecision],
    data: Data,
    warmup: int,
    iterations: int,
    listener: Listener,
    *,
    kernels: bool = False,
    earlier: Earlier | None = None,
) -> Benched:
    target = source.target()
    benched = Benched(source.recipe, choose_device("gpu", target, [*asked, FP16]), iterations)
    benched.gpu = target.require_gpu().name
    if earlier:
        earlier.require_same("another kind of GPU", "gpu", now=benched.gpu)
    model = Model(source, target, data)
    timer, placed = _Timer(model, warmup, iterations, listener, kernels), []
    precisions = dict.fromkeys(_precisions(model, asked))
    for precision in activity.counted("precisions", precisions, precisions):
        try:
            target.require([precision])
            with activity.part(str(precision)):
                variant = model.at(precision)
                benched.measured[variant.precision] = benched.measured.get(variant.precision) or timer.measure(variant)
            placed += [precision] if variant.placement else []
        except TensoracleError as error:
            if is_skippable(error) and precision not in asked:
                benched.skipped[precision] = error.message
            elif isinstance(error, InputError) and not benched.measured:
                raise  # The recipe or the data is at fault, and would be at every precision.
            else:
                benched.errors[precision] = error
    if benched.error and not benched.measured:
        raise benched.error
    benched.shapes = {name: array.shape for name, array in timer.inputs.items()}
    _compare_times(benched.measured)
    advice = (*_slower(benched.measured), faster_forms(placed), _wide_range(timer.ranges, benched.shapes))
    benched.notes = list(filter(None, (*advice, None if data else GENERATED)))
    benched.record = record_of("bench", model, [timer.inputs])
    if earlier:
        hold_against(earlier, benched)
    return benched


def hold_against(earlier: Earlier, benched: Benched) -> None:
    assert benched.record
    earlier.require_same("other data", "digests", "data", now=benched.record.digests["data"])
    for precision, row in benched.measured.items():
        if (old := earlier.number("precisions", str(precision), "gpu", "median_ms")) is None:
            benched.notes.append(f"{earlier.path} has no time for {precision}")
        else:
            benched.changes[precision] = earlier.change(None, "GPU ms", old, row.gpu.median_ms)
    for precision, reason in benched.skipped.items():
        if earlier.at("precisions", str(precision)):
            benched.errors[precision] = InputError(f"{earlier.path} has {precision}, which is now skipped: {reason}")
    if not benched.changes:
        benched.baseline_error = earlier.nothing_in_common()


def _precisions(model: Model, asked: Sequence[AnyPrecision]) -> list[AnyPrecision]:
    """fp32 and fp16 are what the others are compared with."""
    if asked:
        return [FP32, *([FP16] if set(asked) != {FP32} else []), *asked]
    if model.widens(FP32):  # A narrow file is timed as it is written.
        return [model.at(None).precision]
    offered = model.offered()
    return [FP32, *offered, *(FAST_FORMS if offered is PASS_DEFAULT else ())]


class _Timer:
    """Gives every precision the inputs of the first, and compares its outputs with the first's."""

    def __init__(self, model: Model, warmup: int, iterations: int, listener: Listener, kernels: bool) -> None:
        self._model, self._listener, self._kernels = model, listener, kernels
        self._warmup, self._iterations = warmup, iterations
        self.inputs: dict[str, Array] = {}
        self.ranges: Mapping[str, InputShape] = {}
        self._first: dict[str, Array] | None = None

    def measure(self, variant: Variant) -> Measured:
        entry = obtain(request_for_variant(self._model, variant), self._listener, load=True).entry
        assert entry.content is not None
        if self._first is None:
            io, self.ranges, data = entry.manifest.io, entry.manifest.profile, self._model.data
            values = self._model.source.values
            self.inputs = next(data.arrays(io, self.ranges)) if data else generated(io, self.ranges, values)
        plan = load_plan(entry.content, self._model.target, entry.folder)
        with running(variant.precision), Runner(plan) as runner:
            outputs = {name: array.copy() for name, array in runner.run(self.inputs).items()}
            self._first = self._first or outputs
            times = [self._host_milliseconds(runner) for _ in range(self._warmup + self._iterations)][self._warmup :]
            measured = Measured(
                gpu=Timing.of(runner.gpu_milliseconds(self._iterations)),
                host_to_host=Timing.of(times),
                inferences_per_second=1e3 * len(times) / sum(times),
                device_bytes=runner.device_bytes(),
                plan_bytes=entry.manifest.plan_bytes,
                relative_l2_error=_worst_error(outputs, self._first),
            )
        if self._kernels:
            with running(variant.precision):
                found = profile(plan, self.inputs, _PROFILED_RUNS)
            measured.kernels = [replace(each, layers=list(dict.fromkeys(map(owner, each.layers)))) for each in found]
        return measured

    def _host_milliseconds(self, runner: Runner) -> float:
        start = time.perf_counter()
        runner.run(self.inputs)
        return 1e3 * (time.perf_counter() - start)


def _worst_error(outputs: Mapping[str, Array], baseline: Mapping[str, Array]) -> float | None:
    errors = [verdict.comparison.relative_l2_error for verdict in tally([outputs], [baseline]).values()]
    return None if None in errors else max(error or 0.0 for error in errors)


def _compare_times(measured: Mapping[AnyPrecision, Measured]) -> None:
    rows, fp16 = list(measured.values()), measured.get(FP16)
    for row in rows:
        row.speedup = rows[0].gpu.median_ms / row.gpu.median_ms
        row.speedup_over_fp16 = fp16.gpu.median_ms / row.gpu.median_ms if fp16 else None


def _slower(measured: Mapping[AnyPrecision, Measured]) -> Iterator[str]:
    for precision, row in measured.items():
        wider, speedup = (FP16, row.speedup_over_fp16) if precision != FP16 else (FP32, row.speedup)
        if precision != FP32 and wider in measured and speedup and speedup * _SLOWER < 1:
            yield f"{precision} is slower than {wider} here: it takes {1 / speedup:.2f} times as long"


def _wide_range(ranges: Mapping[str, InputShape], shapes: Mapping[str, Shape]) -> str | None:
    def is_wide(name: str) -> bool:
        smallest, given, largest = (math.prod(shape) for shape in (ranges[name].min, shapes[name], ranges[name].max))
        return largest >= _MUCH_WIDER * given or given >= _MUCH_WIDER * max(smallest, 1)

    if not any(map(is_wide, shapes)):
        return None
    dynamic = [name for name in shapes if ranges[name].min != ranges[name].max]
    flags = shlex.join(word for name in dynamic for word in ("--shape", f"{name}={format_shape(shapes[name])}"))
    return f"the range of shapes is far wider than the data, which costs time; try {flags}"
