"""Running the search's jobs. Outputs come from engines where there is a GPU, and otherwise from the oracle."""

import math
import statistics
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cache, partial, reduce
from pathlib import Path

from tensoracle_cli.engine.device import Device
from tensoracle_cli.errors import BuildError, ExecutionError, InputError, OracleLacksError, TensoracleError
from tensoracle_cli.evaluation.defects import overflow_matters
from tensoracle_cli.evaluation.gate import Gate, is_skippable
from tensoracle_cli.evaluation.job_timing import Goal
from tensoracle_cli.evaluation.judge import Judge
from tensoracle_cli.ir.graph import Node
from tensoracle_cli.ir.operators import MATMULS
from tensoracle_cli.ir.precision import FP16, FP32, AnyPrecision, Precision
from tensoracle_cli.metrics.limits import Limits
from tensoracle_cli.metrics.task_limits import TaskLimits
from tensoracle_cli.model.config import Detour
from tensoracle_cli.model.variant import Variant
from tensoracle_cli.oracle.added_inputs import with_added_inputs
from tensoracle_cli.process import progress
from tensoracle_cli.process.time_limit import TimeLimit
from tensoracle_cli.quantization.gains import time_over_fp16
from tensoracle_cli.search.policies import Judgement, PolicySearch, judgement_of
from tensoracle_cli.search.repairs import Repairs
from tensoracle_cli.search.samples import Split, require_searchable
from tensoracle_cli.search.standings import (
    FAR_OUT,
    FIT_GAIN,
    NEARLY,
    SAME_SPEED,
    SearchOutcome,
    SearchSettings,
    Standings,
    outcome_of,
)
from tensoracle_cli.search.strategy import next_jobs
from tensoracle_cli.search.trial_engines import TrialEngines
from tensoracle_cli.search.trials import Action, Job, Status, Trial
from tensoracle_cli.search.variations import PLAIN_FORM, Variation, kind_changes, lowering_changes

_MARGINS = (0.8, 0.6)  # Of the limits. Within the first, a trial has room to spare. Widening aims at each in turn.
_FIRST_PART = 4  # One that misses by this many times on this part of the samples cannot pass on them all.
_WIDENING_GUESSES = 30
_ROUNDS = 3
_FINAL_ROUNDS = 5
Changed = Sequence[Trial]  # The job's own trial, as it now is, and then others that it has changed or made.


class Executor:
    def __init__(
        self,
        split: Split,
        limits: Limits,
        device: Device,
        engines: TrialEngines,
        folder: Path,
        profiles: Callable[[], Sequence[Variation]],
    ) -> None:
        """Scales are written in `folder`. `profiles` gives the changes of profiles that are worth timing."""
        assert split.held_out
        self._split = split
        self._judge = split.whole
        self._held_out = split.held_out
        self._limits = limits
        self._device = device
        self._on_gpu = device.kind == "gpu"
        self._engines = engines
        self._repairs = Repairs(split, limits, folder)
        self._profiles = cache(profiles)
        self._trials: list[Trial] = []

    def search(
        self,
        precisions: Sequence[AnyPrecision],
        time_limit: TimeLimit,
        *,
        is_thorough: bool,
        named: Collection[AnyPrecision],
    ) -> SearchOutcome:
        """The precisions start with fp32, and each comes after those that its layers may be widened to.

        Those that are `named` by the user are tried even where they cannot make the job faster.
        """
        may_spare = self._on_gpu and self._engines.goal is Goal.THROUGHPUT and not (named or is_thorough)
        is_exact = not self._judge.references
        settings = SearchSettings(self._on_gpu, is_thorough, time_limit.has_deadline, is_exact, may_spare)
        is_by_passes = not self._judge.plain.definition.has_own_types
        for number, precision in enumerate(precisions):
            trial = Trial(precision, self._judge.config.at(precision), number, is_by_passes=is_by_passes)
            self._trials.append(replace(trial, is_named=precision in named))
        written = self._repairs.as_written()
        if written and written.precision and written.precision not in precisions:
            self._trials.append(Trial(written.precision, written, len(self._trials), is_as_written=True))
        while True:
            # The limit is met inside a job, which is how a search knows that it was cut short.
            seconds_left = 0 if time_limit.has_stopped else max(time_limit.seconds_left, 1e-9)
            is_interrupted = time_limit.is_interrupted and not time_limit.has_deadline
            jobs = next_jobs(self._trials, settings, seconds_left, is_interrupted=is_interrupted)
            if not jobs:
                return outcome_of(self._trials, settings)
            best = Standings(self._trials, settings).fastest
            with nullcontext() if jobs[0].is_required else time_limit.running():
                for job in progress.counted(jobs[0].action.value, jobs, len(jobs), has_bar=len(jobs) > 1):
                    self._run(job, f"Best so far: {best.precision}" if best else "")

    def _run(self, job: Job, so_far: str) -> None:
        """Run a job, and record what it finds. An error costs only its trial, and so does a crash."""
        trial = replace(job.trial, done=job.trial.done | {job.action})
        try:
            with progress.step(f"{job.action.value} {trial}", remark=so_far), progress.part(str(trial)):
                changed = _ACTIONS[job.action](self, job._replace(trial=trial))
        except TensoracleError as error:
            is_at_fault_everywhere = (
                trial.precision == FP32 and isinstance(error, InputError) and not is_skippable(error)
            )
            if is_at_fault_everywhere or job.action is Action.CHECK_SAMPLES:
                raise
            status = Status.FAILED if trial.judged else Status.UNJUDGED
            changed = [replace(trial, status=status, reason=error.message, failure=error)]
        for each in changed:
            if each.number < 0:
                self._trials.append(replace(each, number=len(self._trials)))
            else:
                self._trials[each.number] = each

    def _prepare(self, job: Job) -> Changed:
        trial = job.trial
        if trial.is_as_written:
            self._judge.model.target.require([trial.precision])
        elif trial.parent is None:
            needs_scales = self._repairs.needs_scales(trial.format)
            config = self._repairs.base_config(trial.precision, trial.placed)
            if needs_scales and trial.format and (given := self._repairs.with_given_scales(config, trial.format)):
                config, needs_scales = given, False
            if needs_scales and self._on_gpu:
                config = replace(config, scales=(*config.scales, self._repairs.placeholder_scales()))
            trial = replace(trial, config=config, needs_scales=needs_scales)
            if needs_scales and trial.placed:  # At best, every layer that it covers gets the format.
                trial = replace(trial, estimate=self._estimate(trial.placed, partial(_at_best, trial.placed)))
        if self._on_gpu:
            self._engines.start_building(trial.config, is_alone=job.is_alone)
        return [trial]

    def _describe(self, job: Job) -> Changed:
        shares, weight_bytes = self._engines.size_of(job.trial.config)
        estimate = job.trial.estimate
        if not self._on_gpu and job.trial.is_by_passes:
            placement = self._judge.variant(job.trial.config).placement
            is_all_widened = job.trial.rules and not (shares.narrow or shares.quantized)
            estimate = self._estimate(
                FP32 if is_all_widened else job.trial.placed or FP32, placement.of if placement else lambda _: FP32
            )
        elif job.trial.is_as_written:
            estimate = self._estimate(FP16, lambda _: FP32)  # Such a file takes two or three times as long as our form.
        return [replace(job.trial, shares=shares, weight_bytes=weight_bytes, estimate=estimate)]

    def _estimate(self, precision: Precision, precision_of: Callable[[Node], Precision]) -> float | None:
        if self._on_gpu:
            return None
        plain = self._judge.plain
        return time_over_fp16(
            plain.definition.graph, self._judge.model.multiplications(plain), precision.floats, precision_of
        )

    def _judge_one_sample(self, job: Job) -> Changed:
        one = self._held_out.on_samples([0])
        (trial,) = self._describe(job)
        trial = self._judged(trial, one, replace(self._limits, tasks=TaskLimits()))  # One sample says little of those.
        return [self._held_to_the_oracle(trial, one) if trial.passed and self._on_gpu else trial]

    def _check_samples(self, job: Job) -> Changed:
        require_searchable(self._judge, self._limits, [each.precision for each in self._trials])
        return [job.trial]

    def _predict(self, job: Job) -> Changed:
        if self._judge.backend.kind == "gpu":  # On the CPU, the oracle confirms only one sample.
            with suppress(OracleLacksError):
                self._judge.outputs(job.trial.config)
        return [job.trial]

    def _judge_held_out(self, job: Job) -> Changed:
        """Judge a trial on the held-out samples, or on the first of them if it is far out on those."""
        (trial,) = self._describe(job)
        samples = self._held_out
        first = samples.on_samples(range(math.ceil(len(samples.numbers) / _FIRST_PART)))
        if len(samples.numbers) >= _FIRST_PART and self._is_beyond(trial, first, _FIRST_PART):
            samples = first
        trial = self._judged(trial, samples, self._limits)
        for factor in (NEARLY, FIT_GAIN, NEARLY * FIT_GAIN):
            if trial.passed or not self._is_beyond(trial, samples, factor):
                break
            trial = replace(trial, misses_by=factor)
        if self._on_gpu and trial.placed and not trial.format and trial.misses_by and not trial.changes:
            held = self._held_to_the_oracle(trial, samples.on_samples([0]))  # A float is seldom that far out.
            trial = held if held.is_engine_wrong else trial
        return [trial]

    def _confirm(self, job: Job) -> Changed:
        """Judge a trial that has passed on the other samples too, and hold its engine to the oracle."""
        trial = job.trial
        is_of_the_whole_set = any(each.metric.settle for each in self._limits.tasks.of(str(trial.precision)))
        others = self._judge if is_of_the_whole_set else self._split.unjudged
        has_margin = self._judgement(trial, others, self._limits.tightened(_MARGINS[0])).passed
        if not (has_margin or self._judgement(trial, others, self._limits).passed):
            return [_failed(trial, "it meets the limits on the held-out samples, and misses them on the others")]
        trial = replace(trial, status=Status.CONFIRMED, has_margin=has_margin)
        if not self._on_gpu:
            return [trial]
        if self._judge.backend.kind == "cpu":  # The oracle is slow there, so it gets the engine's worst sample.
            worst = max(trial.judged.values(), key=lambda verdict: verdict.severity).worst_sample
            index = self._held_out.samples.names.index(worst) if worst else 0
            return [self._held_to_the_oracle(trial, self._held_out.on_samples([index]))]
        trial = self._held_to_the_oracle(trial, self._held_out)
        variant = self._judge.variant(trial.config)
        if trial.passed and variant.graph.narrow_arithmetic:  # An engine may survive an overflow by luck.
            outputs = others.outputs(trial.config)
            if outputs.overflow and overflow_matters(others, variant, "fused", outputs, self._limits):
                return [_failed(trial, outputs.overflow)]
        return [trial]

    def _time(self, job: Job) -> Changed:
        """Time a trial. One with changes takes turns with its parent, so that a drift in speed touches both alike."""
        trial = job.trial
        if trial.parent is None or not trial.changes:
            ((gpu_ms,),) = self._engines.times([trial.config], 1)
            return [replace(trial, gpu_ms=gpu_ms, host=self._engines.host_time(trial.config))]
        parent = self._trials[trial.parent]
        if self._engines.plan(trial.config).entry.manifest.key == self._engines.plan(parent.config).entry.manifest.key:
            return [trial]  # It has changed nothing in this graph.
        before, after = self._engines.times([parent.config, trial.config], _ROUNDS)
        gain = statistics.median(before) / statistics.median(after)
        is_beyond_noise = gain > SAME_SPEED and max(after) < min(before)
        reason = None if is_beyond_noise else "it is slower" if gain < 1 / SAME_SPEED else "it is no faster"
        gpu_ms = (parent.gpu_ms or statistics.median(before)) / gain
        return [replace(trial, gpu_ms=gpu_ms, host=self._engines.host_time(trial.config), gain=gain, reason=reason)]

    def _retime(self, job: Job) -> Changed:
        trials = [job.trial, *job.others]
        with suppress(ExecutionError):  # If they do not fit together, the first times stand.
            times = self._engines.times([each.config for each in trials], _FINAL_ROUNDS)
            return [replace(it, gpu_ms=statistics.median(found)) for it, found in zip(trials, times, strict=True)]
        return trials

    def _fit(self, job: Job) -> Changed:
        """Where nothing can be timed, int8 convolutions first get the pairs that NVIDIA advises."""
        trial = job.trial
        assert trial.format
        self._judge.free()
        scales = self._repairs.fitted_scales(trial.format)
        base = self._repairs.base_config(trial.precision, trial.placed)
        fused = None if self._on_gpu or trial.has_fused_pairs else self._repairs.with_fused_pairs(base, trial.format)
        config = replace(fused or base, scales=(*base.scales, scales))
        self._engines.note_like(config, trial.config)
        return [trial, replace(_child_of(trial), config=config, scales=scales, has_fused_pairs=fused is not None)]

    def _widen(self, job: Job) -> Changed:
        trial = job.trial
        search = PolicySearch(self._split, trial.config, self._limits)
        search.calibration.rejected.add(())
        float_rules = next((rules for rules, wide in job.ladder if trial.format and not wide.format), ())
        is_near = search.calibration.judgement(float_rules, self._limits.tightened(NEARLY)).passed
        if trial.format and not is_near:
            return [replace(trial, reason=FAR_OUT)]
        found = search.widen(job.ladder, _MARGINS, _WIDENING_GUESSES, f"widening {trial.precision}")
        if found is None:
            return [replace(trial, reason="it misses the limits, however it is widened")]
        config = trial.config.keeping(found.rules)
        self._engines.note_like(config, trial.config)
        return [trial, replace(_child_of(trial), config=config, rules=found.rules)]

    def _vary_profiles(self, job: Job) -> Changed:
        return [job.trial, *(_varied(job.trial, [change]) for change in self._profiles())]

    def _try_plain_form(self, job: Job) -> Changed:
        return [job.trial, _varied(job.trial, [PLAIN_FORM])]

    def _find_detour(self, job: Job) -> Changed:
        from tensoracle_cli.evaluation.wrong_engines import wrong_engine
        from tensoracle_cli.plans.faults.detours import find_detour

        trial = job.trial
        one = self._held_out.on_samples([0])
        model = one.model

        def is_right(variant: Variant) -> bool:
            row = Gate(one, self._device, self._limits, is_sparing=True).row(variant.config, required=True)
            return not (row.error or row.is_engine_wrong)

        variant = model.at(trial.config)
        batch = with_added_inputs(variant.graph, one.batch(0))
        file = model.source.onnx_file()
        detour = find_detour(variant, model.at, is_right, file, model.target, wrong_engine, batch, one.backend)
        if detour is None:
            return [trial]
        return [trial, replace(_child_of(trial), config=detour.applied_to(trial.config), detour=detour)]

    def as_built(self, chosen: Trial) -> Trial:
        """Build the choice. If TensorRT needed a way round a fault, put that in its config, and judge it again."""
        if self._judge.model.target.builds_later:
            return chosen
        found = self._engines.plan(chosen.config).entry.manifest.record["outcome"].get("detour")
        if not found:
            return chosen
        detour = Detour(**found)
        trial = replace(chosen, config=detour.applied_to(chosen.config), detour=detour)
        if not self._judgement(trial, self._judge, self._limits).passed:
            raise BuildError(f"{chosen} can be built only as with {detour}, and then it misses the limits")
        return trial

    def _vary_lowerings(self, job: Job) -> Changed:
        variant = self._judge.variant(job.trial.config)
        changes = [*lowering_changes(variant.definition.graph, variant.config), *kind_changes(variant)]
        return [job.trial, *(_varied(job.trial, [change]) for change in changes if variant.placement)]

    def _combine(self, job: Job) -> Changed:
        by_subject = {each.changes[0].subject: each.changes[0] for each in job.others}  # The last gains most.
        return [job.trial, _varied(job.trial, list(by_subject.values()))] if len(by_subject) > 1 else [job.trial]

    def _judged(self, trial: Trial, samples: Judge, limits: Limits) -> Trial:
        passed, verdicts = self._judgement(trial, samples, limits, is_shown=True)
        limited = [each for each in verdicts.values() if each.limit or verdicts.has_task_bounds]
        errors = [each.comparison.relative_l2_error for each in limited]
        trial = replace(
            trial,
            status=Status.PASSED,
            predicted=None if self._on_gpu else verdicts,
            measured=verdicts if self._on_gpu else None,
            samples_judged=len(samples.numbers),
            error=None if not errors or None in errors else max(error or 0.0 for error in errors),
        )
        return trial if passed else _failed(trial, "it misses the limits")

    def _is_beyond(self, trial: Trial, samples: Judge, factor: float) -> bool:
        """Whether a trial's errors surely are over this many times the limits."""
        return any(
            each.surely_fails for each in self._judgement(trial, samples, self._limits.tightened(factor))[1].every
        )

    def _judgement(self, trial: Trial, samples: Judge, limits: Limits, *, is_shown: bool = False) -> Judgement:
        """Only a judgement that is shown gets the figures that have no limit."""
        outputs = self._engines.outputs(samples, trial.config) if self._on_gpu else samples.outputs(trial.config)
        return judgement_of(samples, trial.config, outputs, limits, is_brief=not is_shown)

    def _held_to_the_oracle(self, trial: Trial, samples: Judge) -> Trial:
        row = Gate(samples, self._device, self._limits, is_sparing=True).row(trial.config, required=True)
        trial = replace(trial, predicted=row.predicted, failure=row.error, is_engine_wrong=row.is_engine_wrong)
        return _failed(trial, f"on the GPU, {row.reason}") if row.error or row.defects else trial


_ACTIONS: dict[Action, Callable[[Executor, Job], Changed]] = {
    Action.PREPARE: Executor._prepare,
    Action.DESCRIBE: Executor._describe,
    Action.JUDGE_ONE_SAMPLE: Executor._judge_one_sample,
    Action.CHECK_SAMPLES: Executor._check_samples,
    Action.PREDICT: Executor._predict,
    Action.JUDGE: Executor._judge_held_out,
    Action.TIME: Executor._time,
    Action.CONFIRM: Executor._confirm,
    Action.RETIME: Executor._retime,
    Action.FIT: Executor._fit,
    Action.DROP_FUSED_PAIRS: Executor._fit,
    Action.WIDEN: Executor._widen,
    Action.VARY_PROFILES: Executor._vary_profiles,
    Action.TRY_PLAIN_FORM: Executor._try_plain_form,
    Action.FIND_DETOUR: Executor._find_detour,
    Action.VARY_LOWERINGS: Executor._vary_lowerings,
    Action.COMBINE: Executor._combine,
}


def _at_best(precision: Precision, product: Node) -> Precision:
    is_covered = product.op in MATMULS or (precision.format and precision.format.convolutions)
    return precision if is_covered else precision.unquantized


def _failed(trial: Trial, reason: str) -> Trial:
    return replace(trial, status=Status.FAILED, reason=reason)


def _child_of(trial: Trial) -> Trial:
    """Make a new trial that has this one's config and repairs, and none of its results."""
    inherited = ("is_by_passes", "is_as_written", "is_named", "scales", "rules", "detour", "estimate")
    repairs = {name: getattr(trial, name) for name in inherited}
    return Trial(trial.precision, trial.config, -1, trial.number, **repairs)


def _varied(trial: Trial, changes: Sequence[Variation]) -> Trial:
    config = reduce(lambda config, change: change.apply(config), changes, trial.config)
    return replace(_child_of(trial), config=config, changes=changes)
