"""`optimize`: from a model, samples and limits to the fastest plan that meets them."""

import math
import statistics
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tensoracle_cli import activity
from tensoracle_cli.cache.manifest import beside
from tensoracle_cli.clock import Clock
from tensoracle_cli.comparison.limits import Limits
from tensoracle_cli.declaration import matching
from tensoracle_cli.engine.building import require_buildable
from tensoracle_cli.engine.runner import Runner
from tensoracle_cli.engine.target import has
from tensoracle_cli.errors import BuildError, InputError, TensoracleError, UnsupportedError
from tensoracle_cli.files import unwritable, write_whole
from tensoracle_cli.ir.precision import BF16, FP16, FP32, AnyPrecision, Calibration, Float, Precision
from tensoracle_cli.model import exports, result_folder
from tensoracle_cli.model.baseline import Baseline
from tensoracle_cli.model.cached_plans import obtain
from tensoracle_cli.model.candidates import Candidate, Trier
from tensoracle_cli.model.definition import TypedBy
from tensoracle_cli.model.engines import load_plan, running
from tensoracle_cli.model.judging import Judge, is_skippable
from tensoracle_cli.model.model import Model, Variant
from tensoracle_cli.model.plan_requests import request_for_variant
from tensoracle_cli.model.result_folder import ONNX, PLAN, POLICY, REPORT, SCALES
from tensoracle_cli.model.sample_checks import (
    padding_mask,
    require_finite_samples,
    require_limits_can_be_met,
    split_samples,
)
from tensoracle_cli.model.samples import Data
from tensoracle_cli.model.source import Device, Source, choose_device
from tensoracle_cli.passes.formats import FAST_FORMS
from tensoracle_cli.passes.policy import Policy, policy_text

_OLDEST_DEFAULT_SM = 80
_SAME_SPEED = 1.02
_WARMUP, _RUNS = 20, 200


@dataclass
class Optimized:
    source: Source
    folder: Path
    device: Device
    seen: list[int]  # The samples' indices.
    held_out: list[int]
    candidates: list[Candidate]
    chosen: Candidate | None = None
    arguments: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    earlier_files: list[str] = field(default_factory=list)  # An earlier run's, where this one has found no plan.
    key: str | None = None
    stopped_early: bool = False


def optimize(
    source: Source, asked: Sequence[AnyPrecision], data: Data, limits: Limits, folder: Path, device: str, clock: Clock
) -> Optimized:
    _require_usable(data, limits, folder)
    chosen = choose_device(device, source.target(), [FP16])
    baseline = _baseline(source, data, chosen, clock)
    baseline.require_usable(limits)
    candidates = list(map(Candidate, _precisions(baseline, asked)))
    seen, held_out = _usable_samples(baseline, limits, [each.precision for each in candidates])
    if not limits.masks and (mask := padding_mask(baseline)):
        clock.note(f"note: padding is fitted to and judged as well; --mask {mask} leaves it out")
    result = Optimized(baseline.model.source, folder, chosen, seen, held_out, candidates)
    try:
        with (
            tempfile.TemporaryDirectory(prefix=".optimize.", suffix=".partial", dir=folder.resolve().parent) as name,
            activity.scratch(scratch := Path(name)),
        ):
            trier = Trier(
                baseline, [baseline.on_samples(seen), baseline.on_samples(held_out)], limits, "fused", scratch, clock
            )
            _try(result, candidates[0], trier, limits)  # So that there is always a best so far.
            with clock.running():
                for done, candidate in enumerate(candidates[1:], 1):
                    best = _best(result)
                    so_far = f"the best so far is {best.precision}" if best else "nothing has passed so far"
                    with activity.step(f"trying {candidate.precision}; {so_far}"):
                        clock.progress("candidates", done, len(candidates))
                        _try(result, candidate, trier, limits)
            clock.progress("candidates", len(candidates), len(candidates))
            if chosen.kind == "gpu":
                _confirm_the_gate(result, limits)
            _choose(result, clock.has_stopped)
            _leave(result, scratch, clock)
    except OSError as error:
        raise unwritable(folder, error) from error
    return result


def _require_usable(data: Data, limits: Limits, folder: Path) -> None:
    if not limits:
        raise InputError("optimize needs a limit to meet", hint="Pass one, such as --max-rel-l2 0.02 or --max-kl 0.01.")
    if len(data.batches) < 2:
        raise _too_few_samples("two samples")
    result_folder.require_usable(folder)


def _too_few_samples(needed: str) -> InputError:
    return InputError(
        f"optimize needs at least {needed}, so that it can judge on some that it did not fit to",
        hint="Pass --samples DIR, with a file for each batch. Thirty or more make its figures worth trusting.",
    )


def _usable_samples(
    baseline: Baseline, limits: Limits, precisions: Sequence[AnyPrecision]
) -> tuple[list[int], list[int]]:
    """The indices of the samples to fit to, and of those to hold out. Raises for whatever would end the search late."""
    seen, held_out = split_samples(baseline)
    if not held_out:
        raise _too_few_samples("two samples that differ")
    baseline.plain.definition.require_runnable_optimum()
    require_limits_can_be_met(baseline, limits, precisions)
    require_finite_samples(baseline, limits)
    return seen, held_out


def _baseline(source: Source, data: Data, device: Device, clock: Clock) -> Baseline:
    """With each range of shapes spelt out that the model does not declare. A plan that is timed is for the samples'."""
    baseline = Baseline(source, data, clock, widens=True)
    graph, shapes = baseline.plain.graph, baseline.plain.definition.shapes
    if baseline.is_as_written:
        raise InputError(f"{source.recipe.name} places its own types, so there is nothing to choose")
    flagged = {name for pattern in source.shapes for name in matching(pattern, graph.inputs)}
    dynamic = [name for name, spec in graph.io.inputs.items() if -1 in spec.shape and name not in flagged]
    spans = {
        name: data.span(name, graph.inputs) for name in dynamic if device.kind == "gpu" or name in shapes.from_data
    }
    return Baseline(replace(source, shapes={**source.shapes, **spans}), data, clock, widens=True) if spans else baseline


def _precisions(baseline: Baseline, asked: Sequence[AnyPrecision]) -> list[AnyPrecision]:
    """The cheapest to try first, and each after those that its layers may be widened to."""
    target = baseline.model.target
    if baseline.plain.definition.typed_by is TypedBy.RECIPE:
        return list(dict.fromkeys([FP32, *(asked or baseline.model.offered())]))
    usual = [each for each in (BF16, *FAST_FORMS) if has(target.sm or _OLDEST_DEFAULT_SM, each, target.library)]

    def order(precision: AnyPrecision) -> int:
        format = precision.format if isinstance(precision, Precision) else None
        return 0 if not format else 1 if format.scales_of else 2 if format.calibration is Calibration.NEEDED else 3

    return list(dict.fromkeys([FP32, FP16, *sorted(asked or usual, key=order)]))


def _try(result: Optimized, candidate: Candidate, trier: Trier, limits: Limits) -> None:
    on_gpu, best = result.device.kind == "gpu", _best(result)
    try:
        with activity.part(str(candidate.precision)):
            trier.require_possible(candidate.precision)
            is_beaten = not on_gpu and best is not None and (best.shares.quantized or 0) > 0.99
            if trier.attempt(candidate, may_widen=not is_beaten):
                model, variant = _variant(candidate)
                model.target.require(variant.needs)
                require_buildable(variant.graph, model.target)
                candidate.passed = not on_gpu or _confirm_and_time(result, candidate, limits)
    except TensoracleError as error:
        if candidate.precision == FP32 and isinstance(error, InputError) and not is_skippable(error):
            raise  # The model or the data is at fault, and would be at every precision.
        candidate.reason = error.message


def _variant(candidate: Candidate) -> tuple[Model, Variant]:
    assert candidate.baseline
    model = candidate.baseline.model.keeping(candidate.rules) if candidate.rules else candidate.baseline.model
    return model, candidate.baseline.at(candidate.precision, model)


def _confirm_and_time(result: Optimized, candidate: Candidate, limits: Limits) -> bool:
    assert candidate.baseline
    (model, variant), whole = _variant(candidate), candidate.baseline
    judge = Judge(whole.on_samples(result.held_out), result.device, None, limits, "fused")
    row = candidate.confirmed = judge.row(model, candidate.precision, required=True)
    if row.passed is False or (row.passed is None and candidate.precision != FP32):
        candidate.reason = f"on the GPU, {row.reason}"
        return False
    entry = obtain(request_for_variant(model, variant), whole.listener, load=True).entry
    assert entry.content is not None
    largest = max(whole.batches(), key=lambda batch: sum(array.size for array in batch.values()))
    with running(candidate.precision), Runner(load_plan(entry.content, model.target, entry.folder)) as runner:
        runner.run(largest)
        candidate.gpu_ms = statistics.median(runner.gpu_milliseconds(_WARMUP + _RUNS)[_WARMUP:])
    return True


def _confirm_the_gate(result: Optimized, limits: Limits) -> None:
    """An engine errs more than predicted. So the best must also pass on the samples that only the oracle has run."""
    while (best := _best(result)) and best.baseline:
        judge = Judge(best.baseline, result.device, None, limits, "fused")
        row = judge.row(_variant(best)[0], best.precision, required=True)
        if row.passed is not False:
            return
        best.passed = False
        best.reason = f"on the GPU, over all the samples, {row.reason}"


def _best(result: Optimized) -> Candidate | None:
    return pick([each for each in result.candidates if each.passed])


def pick(passing: Sequence[Candidate]) -> Candidate | None:
    """The fastest, or the most accurate of those that are as fast. With no times, the narrowest, then smallest."""
    if times := [each.gpu_ms for each in passing if each.gpu_ms]:
        passing = [each for each in passing if each.gpu_ms and each.gpu_ms <= _SAME_SPEED * min(times)]
    elif passing:
        share = max(each.shares.quantized or 0 for each in passing)
        passing = [each for each in passing if (each.shares.quantized or 0) >= share - 0.01]
        size = min(each.weight_bytes for each in passing)
        passing = [each for each in passing if each.weight_bytes <= 1.05 * size]
    return min(passing, key=lambda each: math.inf if each.error is None else each.error, default=None)


def _choose(result: Optimized, stopped_early: bool) -> None:
    result.chosen, result.stopped_early = (chosen := _best(result)), stopped_early
    for each in result.candidates:
        if not each.passed:
            each.reason = each.reason or "the search was stopped before it was judged"
        elif chosen is None or each is chosen:
            each.reason = None
        elif each.gpu_ms and chosen.gpu_ms and each.gpu_ms > _SAME_SPEED * chosen.gpu_ms:
            each.reason = f"it takes {each.gpu_ms / chosen.gpu_ms:.2f} times as long"
        elif not each.gpu_ms and (each.shares.quantized or 0) < (chosen.shares.quantized or 0) - 0.01:
            each.reason = "less of it is below 16 bits"
        elif not each.gpu_ms and each.weight_bytes > 1.05 * chosen.weight_bytes:
            each.reason = "it is larger"
        else:
            each.reason = "it gains no more, and is less accurate"


def _leave(result: Optimized, scratch: Path, clock: Clock) -> None:
    """All are written in the scratch folder before any takes its place."""
    chosen = result.chosen
    if chosen is None:
        result.folder.mkdir(exist_ok=True)
        result.earlier_files = result_folder.results_in(result.folder)
        result.files = [REPORT]
        return
    staged = scratch / "staged"
    staged.mkdir()
    model, variant = _variant(chosen)
    # A narrow file at its own precision is built as it is written, unless a policy has it widened, as it was here.
    has_policy = variant.placement is not None and (bool(model.rules) or model.widens(FP32))
    result.arguments = _arguments(result, chosen, has_policy=has_policy)
    result.key = _write_plan(model, variant, staged / PLAN, clock)
    if has_policy and variant.placement:
        policy = Policy(model.rules, variant.placement.precision, variant.definition.made_for)
        write_whole(staged / POLICY, policy_text(policy, "Written by `tensoracle optimize`.").encode())
    try:
        exports.export(model, variant, staged / ONNX)
    except (BuildError, UnsupportedError) as error:
        clock.warn(f"there is no {ONNX}: {error.message}")
    if chosen.scales:
        chosen.scales.rename(staged / SCALES)
    result.files = [*result_folder.replace_results(result.folder, staged, clock), REPORT]


def _write_plan(model: Model, variant: Variant, path: Path, clock: Clock) -> str:
    entry = obtain(request_for_variant(model, variant), clock, load=True).entry
    assert entry.content is not None
    write_whole(path, entry.content)
    write_whole(beside(path), entry.manifest.encode())
    return entry.manifest.key


def _arguments(result: Optimized, chosen: Candidate, *, has_policy: bool) -> list[str]:
    source, folder = result.source, result.folder
    words = [*[str(folder / SCALES)] * bool(chosen.scales), "--precision", str(chosen.precision)]
    if has_policy:
        words += ["--policy", str(folder / POLICY)]
    pairs: tuple[tuple[str, Mapping[str, object]], ...] = (
        ("--shape", source.shapes),
        ("--values", source.values),
        ("--set", source.settings),
    )
    words += [word for flag, given in pairs for name, value in given.items() for word in (flag, f"{name}={value}")]
    single = {
        "--accumulate": source.sums is not Float.FP32 and source.sums,
        "--sm": source.sm,
        "--library": source.library,
    }
    words += [word for flag, value in single.items() if value for word in (flag, str(value))]
    words += [word for path in source.plugins for word in ("--plugin", str(path))]
    return words + ["--allow-untested-sm"] * source.allow_untested_sm
