"""`optimize`: from a model, samples and limits to the fastest plan that meets them."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tensoracle_cli.cache.manifest import Manifest, beside
from tensoracle_cli.declaration import AxisRanges, are_fixed
from tensoracle_cli.engine.device import Device, choose_device
from tensoracle_cli.engine.target import has
from tensoracle_cli.errors import BuildError, InputError, UnsupportedError, listing
from tensoracle_cli.evaluation.job_timing import Goal, Job, JobTimes
from tensoracle_cli.evaluation.judge import Judge, open_judge
from tensoracle_cli.evaluation.references import with_reference
from tensoracle_cli.files import write_whole
from tensoracle_cli.hub.file_names import USER_PROCESSOR
from tensoracle_cli.ir.precision import BF16, FP16, FP32, AnyPrecision, Calibration, Precision
from tensoracle_cli.metrics.limits import Limits
from tensoracle_cli.model.config_file import Setup, arguments_of, config_text
from tensoracle_cli.model.memory_estimate import weight_bytes
from tensoracle_cli.model.ranges import axis_ranges, open_axes, with_explicit_ranges
from tensoracle_cli.model.sampling import open_data
from tensoracle_cli.model.variant import Variant
from tensoracle_cli.oracle.backend import Backend
from tensoracle_cli.own_files import staging
from tensoracle_cli.plans.blueprints import Blueprint
from tensoracle_cli.plans.cached import PlanCache
from tensoracle_cli.plans.requests import request_for_variant
from tensoracle_cli.process import jobs
from tensoracle_cli.process.listener import Listener
from tensoracle_cli.process.time_limit import TimeLimit
from tensoracle_cli.quantization.formats import FAST_FORMS
from tensoracle_cli.quantization.policy import Policy, Rule, policy_text
from tensoracle_cli.runtime.folder import CONFIG, CONTENTS, GATE, KERNELS, ONNX, PLAN, POLICY, PROCESSOR, REPORT, SCALES
from tensoracle_cli.samples.options import SampleOptions
from tensoracle_cli.search.executor import Executor
from tensoracle_cli.search.job_profiles import with_job_profiles
from tensoracle_cli.search.samples import padding_mask, split_samples
from tensoracle_cli.search.side_builds import most_builders, side_builds
from tensoracle_cli.search.trial_engines import TrialEngines
from tensoracle_cli.search.trials import Trial
from tensoracle_cli.search.variations import ProfileChoices
from tensoracle_cli.ship import folder_writing
from tensoracle_cli.ship.folder_writing import copy_processor
from tensoracle_cli.ship.gate_file import gate_file_for
from tensoracle_cli.sources.source import Source
from tensoracle_cli.support import RTX
from tensoracle_cli.tasks.opening import open_task
from tensoracle_cli.tasks.task import Detection, suggested_limit
from tensoracle_cli.tasks.user_processor import UserProcessor

if TYPE_CHECKING:
    from tensoracle_cli.ship.onnx_files import Exported
    from tensoracle_cli.ship.triton_repository import Repository

_OLDEST_DEFAULT_SM = 80
_ONNX_WRITER = "tensoracle_cli.ship.onnx_files"  # It takes seconds to import, which is done while plans are built.


class SearchOptions(NamedTuple):
    """What the search may try."""

    precisions: Sequence[AnyPrecision] = ()  # By default all.
    is_thorough: bool = False
    is_portable: bool = False  # The plan must not need our runner, unless a flag asks for that.
    triton: Path | None = None  # The folder for a repository. It implies `is_portable`.
    reference: Path | None = None  # Stored outputs to judge against.
    goal: Goal | None = None  # By default throughput for texts and pictures, and otherwise the GPU's time.


@dataclass
class Optimized:
    source: Source
    folder: Path
    device: Device
    calibration: Sequence[int]  # The samples' numbers.
    held_out: Sequence[int]
    axes: dict[str, AxisRanges]  # The sizes that the plan serves, for each dynamic axis.
    axes_from_samples: list[str]  # Those whose range came from the samples alone.
    candidates: Sequence[Trial] = ()
    chosen: Trial | None = None
    arguments: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    earlier_files: list[str] = field(default_factory=list)  # An earlier run's, where this one has found no plan.
    manifest: Manifest | None = None  # Of the plan.
    stopped_early: bool = False
    steps: Sequence[Trial] = ()  # Of the search for speed.
    fp16_ms: float | None = None  # Before any search for speed.
    repository: "Repository | None" = None
    onnx: "Exported | None" = None
    kept: Sequence[Rule] = ()  # The layers that the choice keeps at another precision.
    notes: list[str] = field(default_factory=list)
    goal: Goal = Goal.GPU
    noun: str = "sample"  # What an item is.
    job: JobTimes | None = None  # Of the choice, where the goal is the whole job and there is a GPU.
    held_out_items: str = ""  # How many they are, as "80 held-out texts".
    against: str = "fp32"
    reference: Path | None = None

    @property
    def part(self) -> str | None:
        """The part of the model that the plan is, where it is not the whole."""
        return "encoder" if self.source.checkpoint and self.source.checkpoint.is_encoder_alone else None


def optimize(
    setup: Setup,
    options: SearchOptions,
    data: SampleOptions,
    limits: Limits,
    folder: Path,
    device: str,
    open_backend: Callable[[], Backend],
    time_limit: TimeLimit,
    listener: Listener,
    report: Callable[[Optimized], str],
) -> Optimized:
    """`report` gives the HTML page of a result, which is written with the other files."""
    setup = setup._replace(source=replace(setup.source, may_build_later=True))
    open_backend = cache(open_backend)
    with jobs.meanwhile(open_backend):  # Starting CuPy takes seconds, and an export takes longer.
        setup, samples = open_data(setup, data, listener)
    backend = open_backend()
    if len(samples.batches) < 2:
        raise _too_few_samples("two batches", is_raw=samples.is_raw)
    chosen_device = choose_device(device, setup.source.target(), [FP16], backend)
    judge = open_judge(setup, samples, listener, widens=True, backend=backend)
    if judge.plain.definition.is_as_written:
        raise InputError(f"{judge.plain.definition.name} places its own types, so there is nothing to choose")
    free_axes = open_axes(judge.plain)
    config, from_samples = with_explicit_ranges(judge.plain, samples, on_gpu=chosen_device.kind == "gpu")
    judge = replace(judge, plain=judge.model.at(config), plans=PlanCache(listener, explains_misses=False))
    limits = judge.fitted_to_the_model(limits)
    is_portable = options.is_portable or options.triton is not None
    goal = _goal(options.goal, judge, is_portable=is_portable)
    why_ranged = None
    if goal is not Goal.GPU and not is_portable:
        config, why_ranged = with_job_profiles(judge, free_axes, goal, data.batch_size)
        judge = replace(judge, plain=judge.model.at(config))
        free_axes = set() if config.profiles else free_axes
        from_samples = {name: it for name, it in from_samples.items() if name not in config.pad}
    judge = with_reference(judge, options.reference, limits)
    precisions = _precisions(judge, options.precisions)
    split = split_samples(judge)
    if not split.held_out:
        raise _too_few_samples("two batches that differ", is_raw=samples.is_raw)
    judge.plain.require_runnable_optimum()
    mask = next(iter(limits.masks), None) or padding_mask(judge)
    if mask and not limits.masks:
        listener.note(f"note: padding is fitted to and judged as well; --mask {mask} leaves it out")
    if from_samples:
        ranges = listing(f"{name}={sizes}" for name, sizes in from_samples.items())
        listener.warn(
            f"these ranges came from the samples alone, and the plan takes no other sizes: {ranges}. "
            "--axis NAME=MIN:OPT:MAX sets one"
        )
    numbers = (split.calibration.numbers, split.held_out.numbers)
    result = Optimized(setup.source, folder, chosen_device, *numbers, axis_ranges(judge.plain), list(from_samples))
    result.against, result.reference, result.notes = judge.against, options.reference, list(judge.notes)
    result.goal = goal
    result.noun = samples.noun
    result.held_out_items = split.held_out.samples.counted("held-out")
    may_pad = samples.is_raw and not is_portable and not config.profiles
    profiles = ProfileChoices(judge, free_axes, None if judge.graph.is_step else mask, may_pad=may_pad)
    with staging(folder) as scratch:
        staged = scratch / "staged"
        staged.mkdir()
        processor = samples.task.processor if samples.task else None
        copy_processor(setup.source, data, staged / PROCESSOR, processor, _class_axis(judge, limits))
        job = None
        if isinstance(processor, UserProcessor):
            _require_self_contained(staged / PROCESSOR / USER_PROCESSOR, processor, samples.items()[0])
        if goal is not Goal.GPU and chosen_device.kind == "gpu":
            job = Job(
                open_task(staged / PROCESSOR, judge.plain.serving, trust_code=True), samples.items(), data.prompt_name
            )
        folder_writing.require_usable(folder)  # The command may have read the processor that it would replace.
        judge.plain.definition.axis_names()  # The ONNX file needs them, and a build spends the network.
        builders = most_builders(judge.model.target, weight_bytes(judge.graph)) if chosen_device.kind == "gpu" else 0
        with (
            jobs.meanwhile(partial(import_module, _ONNX_WRITER)),
            side_builds(builders, listener) as builds,
            closing(TrialEngines(judge, builds, goal, job)) as engines,
        ):
            executor = Executor(split, limits, chosen_device, engines, scratch, profiles.changes)
            outcome = executor.search(precisions, time_limit, is_thorough=options.is_thorough, named=options.precisions)
            if searched := outcome.chosen:
                built = executor.as_built(searched)
                candidates = [built if each is searched else each for each in outcome.candidates]
                outcome = outcome._replace(chosen=built, candidates=candidates)
                if built.detour:
                    result.notes.append(f"to get round a fault in TensorRT, the config has {built.detour}")
            if outcome.chosen and chosen_device.kind == "gpu":
                (staged / KERNELS).mkdir()
                result.job = engines.job_times(outcome.chosen.config)
                for file in engines.kernel_files(outcome.chosen.config):
                    shutil.copyfile(file, staged / KERNELS / file.name)
        result.chosen, result.candidates, result.steps, result.fp16_ms = outcome
        result.stopped_early = time_limit.has_stopped
        if not (samples.is_raw or is_portable or result.stopped_early):
            with time_limit.running():
                result.notes += profiles.advice()
        if result.chosen is None:
            result.earlier_files = folder_writing.results_in(folder)
            result.files = [REPORT]
            folder_writing.write_report(folder, report(result))
            return result
        gate = gate_file_for(
            folder,
            setup.source,
            judge.plain.definition,
            data,
            limits,
            str(result.chosen.precision),
            judge.reference_digest,
        )
        write_whole(staged / GATE, gate.encode())
        _stage_results(result, result.chosen, judge, staged)
        result.notes += _cost_of_ranges(result, why_ranged)
        try:
            if options.triton:
                from tensoracle_cli.ship.triton_repository import write_repository

                variant = judge.variant(result.chosen.config)
                result.repository = write_repository(result.source.path, variant, options.triton)
        finally:  # A fault in the repository must not cost the search.
            folder_writing.replace_results(folder, staged, report(result), listener)
    return result


def _class_axis(judge: Judge, limits: Limits) -> int | None:
    """Give --class-axis where it makes a segmenter of a network that has one map for its output."""
    outputs = judge.graph.io.outputs
    is_a_map = judge.samples.noun != "text" and [len(spec.shape) for spec in outputs.values()] == [4]
    return limits.of(None, next(iter(outputs))).class_axis if is_a_map else None


def _require_self_contained(copy: Path, processor: UserProcessor, item: object) -> None:
    """Refuse a processor that needs the files beside it, since only it goes into the folder."""
    try:
        UserProcessor(copy, processor.inputs).encode([item], lambda _: "the first item")
    except InputError as error:
        hint = "Only that file goes into the folder, so it cannot import or open the files beside it."
        raise InputError(f"a copy of {processor.path} does not work: {error.message}", hint=hint) from error


def _goal(asked: Goal | None, judge: Judge, *, is_portable: bool) -> Goal:
    has_job = judge.samples.is_raw and not judge.graph.is_step
    if asked not in (None, Goal.GPU) and not has_job:
        why = "a plan that generates is timed by its step" if judge.graph.is_step else "these samples are arrays"
        raise InputError(f"--goal {asked} times `predict` on texts or pictures, and {why}", hint="Leave it out.")
    return asked or (Goal.THROUGHPUT if has_job and not is_portable else Goal.GPU)


def _cost_of_ranges(result: Optimized, reason: str | None) -> list[str]:
    """Say what a range of sizes costs a job, where the plan has one."""
    assert result.manifest
    if (
        result.goal is Goal.GPU
        or are_fixed(*result.manifest.profiles)
        or result.manifest.library.name != RTX
        or not result.manifest.plan_bytes
    ):
        return []
    why = f", as {reason}" if reason else ""
    return [
        f"the plan has a range of sizes{why}. The first call with each new shape waits some seconds for its kernels"
    ]


def require_usable(setup: Setup, options: SearchOptions, data: SampleOptions, limits: Limits, folder: Path) -> None:
    """Refuse what is lacking before a model is exported, or its samples are prepared."""
    if not limits:
        hint = "Pass one, such as --max-rel-l2 0.02 or --max-kl 0.01."
        if checkpoint := setup.source.checkpoint:
            suited = suggested_limit(checkpoint.task, checkpoint.folder)
            hint = f"For this model's task, {checkpoint.task.name}, try {suited}"
        elif setup.source.yolo and setup.source.yolo.task == "detect":
            hint = f"For a detector, try {Detection.limit}"
        raise InputError("optimize needs a limit to meet", hint=hint)
    if data.path is None:
        raise _too_few_samples("two batches", is_raw=False)
    folder_writing.require_usable(folder)
    if options.triton:
        from tensoracle_cli.ship.triton_repository import require_drivable

        require_drivable(setup, options.triton)


def _too_few_samples(needed: str, *, is_raw: bool) -> InputError:
    advice = "Pass --samples with texts, pictures, or a folder that has a file for each batch."
    if is_raw:
        advice = "Give more texts or pictures, or a smaller --batch-size."
    return InputError(
        f"optimize needs at least {needed}, so that it can judge on some that it did not fit to",
        hint=f"{advice} Thirty or more make its figures worth trusting.",
    )


def _precisions(judge: Judge, asked: Sequence[AnyPrecision]) -> list[AnyPrecision]:
    """The precisions to try: the cheapest first, and each after those that its layers may be widened to."""
    target = judge.model.target
    if judge.plain.definition.has_own_types:
        return list(dict.fromkeys([FP32, *(asked or judge.model.offered())]))
    usual = [
        each for each in (BF16, *FAST_FORMS) if has(min(target.sms, default=_OLDEST_DEFAULT_SM), each, target.library)
    ]

    def order(precision: AnyPrecision) -> tuple[bool, ...]:
        format = precision.format if isinstance(precision, Precision) else None
        return (not format.scales_of, format.calibration is not Calibration.NEEDED) if format else ()

    return list(dict.fromkeys([FP32, FP16, *sorted(asked or usual, key=order)]))


def _stage_plan(judge: Judge, variant: Variant, staged: Path) -> Manifest:
    """Write the plan and its manifest. Where another machine is to build it, the manifest alone says how."""
    if judge.model.target.builds_later:
        if not (staged / ONNX).exists():
            raise UnsupportedError(f"the plan cannot be built here, and with no {ONNX} it could not be built later")
        request = request_for_variant(judge.model, variant)
        blueprint = Blueprint(request, request.record())
        manifest = blueprint.manifest_of(b"", blueprint.record["outcome"]["target"])
    else:
        entry = judge.plan_of(variant.config).entry
        assert entry.content is not None
        write_whole(staged / PLAN, entry.content)
        manifest = entry.manifest
    write_whole(beside(staged / PLAN), manifest.encode())
    return manifest


def _stage_results(result: Optimized, chosen: Trial, judge: Judge, staged: Path) -> None:
    """Write the choice's files in the folder `staged`, and describe them in `result` as they will lie."""
    from tensoracle_cli.ship import onnx_files

    folder = result.folder
    variant = judge.variant(chosen.config)
    try:
        exported = onnx_files.export(variant, staged / ONNX, own_inputs=True)
        result.onnx = onnx_files.moved(exported, folder / ONNX, folder / "other.plan")
    except (BuildError, UnsupportedError) as error:
        judge.listener.warn(f"there is no {ONNX}: {error.message}")
    result.manifest = _stage_plan(judge, variant, staged)

    result.axes = axis_ranges(variant)
    result.kept = variant.config.rules
    config = replace(chosen.config, scales=judge.config.scales, policy=Policy(), keep=())
    # A narrow file at its own precision is built as it is written, unless a policy has it widened, as it was here.
    if variant.placement and (variant.config.rules or variant.config.widen):
        policy = Policy(variant.config.rules, variant.placement.precision, variant.definition.made_for, folder / POLICY)
        write_whole(staged / POLICY, policy_text(policy, folder_writing.POLICY_COMMENT).encode())
        config = replace(config, policy=policy)
    for made in set(chosen.config.scales) - set(judge.config.scales):  # One at most: fitted, or the file's own.
        shutil.copyfile(made, staged / SCALES)
        config = replace(config, scales=tuple(folder / SCALES if it == made else it for it in chosen.config.scales))
    gpu = judge.model.target.require_gpu().name if result.device.kind == "gpu" else None
    source = (
        replace(result.source, frame_processor=folder / PROCESSOR) if result.source.frame_processor else result.source
    )
    write_whole(staged / CONFIG, config_text(source, config, folder, gpu).encode())
    result.arguments = arguments_of(Setup(source, config), folder / CONFIG)
    result.files = [*folder_writing.staged_files(staged), CONTENTS, REPORT]
