"""The verbs that make a plan, or a file that goes into one."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from tensoracle_cli.cli import options
from tensoracle_cli.cli.failures import INTERRUPTED
from tensoracle_cli.cli.flags import Flags
from tensoracle_cli.cli.output import Output
from tensoracle_cli.cli.quantities import SECONDS, quantity
from tensoracle_cli.cli.verbs.steps import (
    OUTSIDE_THE_LIMITS,
    backend_for,
    gate_code,
    one_reference,
    with_data,
    with_original,
    with_precision,
)
from tensoracle_cli.metrics.task_limits import TaskLimits
from tensoracle_cli.process.time_limit import TimeLimit
from tensoracle_cli.samples.options import SampleOptions

if TYPE_CHECKING:
    from tensoracle_cli.metrics.limits import Limits
    from tensoracle_cli.model.config_file import Setup


def optimize(
    setup: "Setup",
    output: Annotated[Path, options.output_option("DIR", "The folder for the plan, model.onnx and the report.")],
    precisions: Annotated[
        list[str] | None, options.precision_option("What to try beside fp32 and fp16. Repeatable. [default: all]")
    ] = None,
    *,
    data: SampleOptions,
    inputs: Annotated[list[str] | None, Option("--input", "-i", hidden=True)] = None,
    original: options.Original = None,
    reference: options.Reference = None,
    limits: "Limits",
    metrics: TaskLimits,
    queries: options.Queries = None,
    annotations: options.Annotations = None,
    goal: Annotated[
        Literal["throughput", "latency", "gpu"] | None,
        Option(
            help="What to make fast: predict on many items, predict on one, or the plan alone. "
            "[default: throughput for texts and pictures, and gpu for arrays]"
        ),
    ] = None,
    effort: Annotated[
        Literal["quick", "thorough"],
        Option(help="quick tries profiles and padding for speed. thorough also tries what is unlikely to win."),
    ] = "quick",
    portable: Annotated[
        bool, Option("--portable", help="Try no padding or skipping, which only tensoracle's runner does.")
    ] = False,
    triton: options.Triton = None,
    time_limit: options.TimeLimit = None,
    device: options.Device = "auto",
    oracle: options.Oracle = "auto",
    out: Output,
) -> int:
    """Find the fastest plan that meets the limits."""
    from tensoracle_cli.cli.reports import choice_page, choices, html
    from tensoracle_cli.evaluation.job_timing import Goal
    from tensoracle_cli.workflows.optimize import Optimized, SearchOptions, optimize, require_usable

    limit = TimeLimit(quantity("--time-limit", time_limit, SECONDS))
    limits = limits.with_metrics(metrics)
    one_reference(original, reference)
    setup = with_original(setup, original)
    data = replace(data, queries=queries, annotations=annotations)
    search = SearchOptions((), effort == "thorough", portable, triton, reference, Goal(goal) if goal else None)
    require_usable(setup, search, data, limits, output)
    search = search._replace(precisions=options.all_parsed(precisions, setup))

    def report(result: Optimized) -> str:
        return html.render(choice_page.page(result, choices.gate_command(result, data, device)))

    open_backend = partial(backend_for, oracle, device, out)
    result = optimize(setup, search, data, limits, output, device, open_backend, limit, out, report)
    gate = choices.gate_command(result, data, device)
    out.show(choices.optimized_json(result, gate), lambda: choices.optimized_document(result, gate))
    if limit.is_interrupted:
        return INTERRUPTED
    return 0 if result.chosen else OUTSIDE_THE_LIMITS


def build(
    model: options.ModelArgument,
    precision: options.Precision = None,
    force: Annotated[bool, Option("--force", help="Build even if the cache has the plan.")] = False,
    output: Annotated[
        Path | None, options.output_option("PLAN", "Also export the plan, with PLAN.json beside it.")
    ] = None,
    *,
    flags: Flags,
    out: Output,
) -> None:
    """Build a plan or find it in the cache, or build a folder's plan here."""
    from tensoracle_cli.cli.reports import summaries

    if model.path.is_dir() and (shipped := model.shipped(flags, "--sm", "--library", "--allow-untested-sm")):
        from tensoracle_cli.runtime.folder import PLAN
        from tensoracle_cli.support import parse_sm
        from tensoracle_cli.workflows.build_folder import build_folder

        flags.refuse(["--output", "--force"], f"on {model.path}, whose plan is always built, and stays in it")
        given: Any = flags.given
        sms = list(map(parse_sm, given.get("--sm", ())))
        built = build_folder(model.path, sms, shipped.library, allow_untested="--allow-untested-sm" in given)
        output = model.path / PLAN
        out.note(f"note: no gate has run on this plan. To run one: tensoracle check {model.path} --samples PATH")
    else:
        from tensoracle_cli.workflows.build import build

        built = build(with_precision(model.setup(), precision, flags), out, force=force, export=output)
    out.show(summaries.built_json(built, output), lambda: summaries.built_document(built, output))


def export(
    model: options.ModelArgument,
    output: Annotated[
        Path | None, options.output_option("FILE.onnx", "Past 2 GiB its weights go in FILE.onnx.data.")
    ] = None,
    triton: options.Triton = None,
    precision: options.Precision = None,
    opset: Annotated[int | None, Option(metavar="N", help="The ONNX opset. [default: the lowest that serves]")] = None,
    for_tensorrt: Annotated[
        str | None, Option(metavar="VERSION", help="Write only what this TensorRT parses, such as 10.3.")
    ] = None,
    device: Annotated[
        Literal["gpu", "cpu"], Option(help="Where Triton is to run a folder of `optimize`'s. cpu is the oracle.")
    ] = "gpu",
    *,
    flags: Flags,
    out: Output,
) -> None:
    """Write a model as ONNX, or a repository for Triton."""
    from tensoracle_cli.cli.reports import summaries

    if model.path.is_dir() and model.shipped(flags):
        from tensoracle_cli.ship.triton_python import write_python_repository

        flags.refuse(["--output", "--opset", "--for-tensorrt"], f"on {model.path}", "It has its model.onnx already.")
        served = write_python_repository(model.path, triton, device)
        out.show(summaries.served_json(served), lambda: summaries.served_document(served))
        return
    from tensoracle_cli.workflows.export import export

    flags.refuse(["--device"], "on a model, as nothing is run")
    setup = with_precision(model.setup(), precision, flags)
    exported = export(setup, output, triton, opset, for_tensorrt, out)
    out.show(summaries.exported_json(exported), lambda: summaries.exported_document(exported))


def calibrate(
    setup: "Setup",
    output: Annotated[Path, options.output_option("SCALES", "The .safetensors file to write.")],
    precisions: Annotated[
        list[str] | None, options.precision_option("A format, or a form of one. Repeatable. [default: int8 and fp8]")
    ] = None,
    *,
    data: SampleOptions,
    method: Annotated[
        Literal["max", "percentile", "mse", "fit", "stored"],
        Option(
            help="Where to clip: nowhere, at a percentile, or for the least squared error. "
            "fit is the most accurate: it smooths the inputs, and rounds the weights against the data. "
            "stored takes a Q/DQ file's own scales, and needs no samples."
        ),
    ] = "max",
    percentile: Annotated[float | None, Option(metavar="X", help="For --method percentile. [default: 99.99]")] = None,
    mask: Annotated[str | None, Option(metavar="NAME", help="Leave out the positions where this input is 0.")] = None,
    device: Annotated[Literal["auto", "cpu"], Option(hidden=True)] = "auto",
    oracle: options.Oracle = "auto",
    flags: Flags,
    out: Output,
) -> None:
    """Find scales for a format, or fit the weights to it."""
    from tensoracle_cli.cli.reports import by_layer
    from tensoracle_cli.workflows.calibrate import calibrate, take_stored

    if method != "percentile":
        flags.refuse(["--percentile"], "without --method percentile")
    if method != "fit":
        flags.refuse(["--keep", "--policy"], "without --method fit, as every layer gets a scale")
    flags.refuse(["--accumulate"], "on calibration, which runs in fp32")
    asked = options.all_parsed(precisions, setup if setup.config.precision else None)
    if method == "stored":
        flags.refuse(options.flags_of("data") | {"--mask", "--oracle"}, "with --method stored, which runs nothing")
        found = take_stored(setup, asked, output)
    else:
        setup, samples = with_data(setup, data, out)
        percentile = 99.99 if percentile is None else percentile
        found = calibrate(
            setup, asked, samples, output, method, percentile, mask, backend_for(oracle, device, out), out
        )
    out.show(by_layer.calibrated_json(found), lambda: by_layer.calibrated_document(found))


def tune(
    setup: "Setup",
    output: Annotated[Path, options.output_option("POLICY", "The TOML file to write.")],
    precision: options.NeededPrecision = None,
    *,
    data: SampleOptions,
    original: options.Original = None,
    reference: options.Reference = None,
    limits: "Limits",
    metrics: TaskLimits,
    queries: options.Queries = None,
    annotations: options.Annotations = None,
    trials: Annotated[int, Option(min=2, metavar="N", help="About the most guesses to evaluate.")] = 100,
    time_limit: options.TimeLimit = None,
    device: options.Device = "auto",
    oracle: options.Oracle = "auto",
    rounding: options.Rounding = "fused",
    flags: Flags,
    out: Output,
) -> int:
    """Find few layers to keep wide so that limits are met."""
    from tensoracle_cli.cli.reports import verdicts
    from tensoracle_cli.workflows.tune import tune

    limit = TimeLimit(quantity("--time-limit", time_limit, SECONDS))
    limits = limits.with_metrics(metrics)
    one_reference(original, reference)
    setup, samples = with_data(
        with_precision(with_original(setup, original), precision, flags),
        replace(data, queries=queries, annotations=annotations),
        out,
    )
    tuned = tune(
        setup,
        samples,
        limits,
        reference,
        output,
        device,
        backend_for(oracle, device, out),
        rounding,
        trials,
        limit,
        out,
    )
    out.show(verdicts.tuned_json(tuned), lambda: verdicts.tuned_document(tuned))
    return INTERRUPTED if limit.is_interrupted else gate_code(tuned.passed, limits, out)


def example(
    name: Annotated[str, Argument(metavar="NAME", help="linear, bert, resnet or llama.")],
    folder: Annotated[Path, Argument(metavar="DIR", help="Where to write it.")],
    force: Annotated[bool, Option("--force", help="Overwrite files that differ from the example's.")] = False,
    *,
    out: Output,
) -> None:
    """Write a small project that runs as it is."""
    from tensoracle_cli.cli.reports import summaries
    from tensoracle_cli.workflows.example import example

    written = example(name, folder, force=force)
    out.show({"name": name, "folder": folder, "files": written.files}, lambda: summaries.example_document(written))
