"""What `optimize` says."""

import shlex
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from tensoracle_cli.cli.reports import outputs as say
from tensoracle_cli.cli.reports import task_metrics
from tensoracle_cli.cli.reports.document import Column, Document, Line, Plot, Table, counted, figure, size
from tensoracle_cli.cli.reports.limited_figures import LimitedFigure, limited_figures
from tensoracle_cli.declaration import AxisRange
from tensoracle_cli.errors import listing
from tensoracle_cli.ir.precision import FP16, FP32
from tensoracle_cli.metrics.limits import Limits
from tensoracle_cli.plans.result_folder import CONFIG
from tensoracle_cli.samples.options import SampleOptions
from tensoracle_cli.support import sm_names

if TYPE_CHECKING:
    from tensoracle_cli.search.candidates import Candidate
    from tensoracle_cli.search.speed import Trial
    from tensoracle_cli.workflows.optimize import Optimized


def gate_command(result: "Optimized", samples: SampleOptions, limits: Limits, device: str) -> str | None:
    """The `check` that passes the choice on these samples. `device` is the one that was asked for."""
    if result.chosen is None:
        return None
    words: list[object] = ["tensoracle", "check", result.source.path, *result.source.weights]
    words += ["--config", result.folder / CONFIG, *samples.arguments()]
    settings = limits.flags.given() | limits.flags.options()
    if not _is_judged(result):  # With limits that judge nothing, `check` would exit 3.
        settings = {}
        for verdict in result.chosen.judged.values():
            settings |= verdict.limit.options()
    else:
        words += limits.tasks.arguments()
        if limits.path:
            words += ["--limits", limits.path]
    for name, value in settings.items():
        flag = f"--{name.replace('_', '-')}"
        if value is True:
            words.append(flag)
        elif value is not False:
            words += [flag, value]
    if result.device.kind == "gpu" or device == "cpu":
        words += ["--device", result.device.kind]
    return shlex.join(map(str, words))


def _is_judged(result: "Optimized") -> bool:
    """Whether a limit applies to the choice. On the oracle, fp32 has nothing to be compared with."""
    if result.chosen is None or (result.chosen.precision == FP32 and result.device.kind != "gpu"):
        return False
    return result.chosen.judged.has_limits


def _gain(result: "Optimized", candidate: "Candidate") -> float | None:
    fp16 = next((each.gpu_ms for each in result.candidates if each.precision == FP16), None)
    return fp16 / candidate.gpu_ms if fp16 and candidate.gpu_ms else None


def _status(result: "Optimized", candidate: "Candidate") -> str:
    if candidate.passed:
        return "chosen" if candidate is result.chosen else "passed"
    return "skipped" if candidate.passed is None else "failed"


def _candidate_json(result: "Optimized", candidate: "Candidate") -> dict[str, Any]:
    return {
        "precision": str(candidate.precision),
        "status": _status(result, candidate),
        "reason": candidate.reason,
        "fitted": candidate.scales is not None,
        "kept": {pattern: str(precision) for pattern, precision in candidate.rules},
        "predicted": say.outputs_json(candidate.verdicts),
        "measured": say.outputs_json(candidate.measured),
        "metrics": task_metrics.metrics_json(candidate.verdicts, candidate.measured),
        "samples_judged": candidate.samples_judged,
        "narrow_share": candidate.shares.narrow,
        "quantized_share": candidate.shares.quantized,
        "weight_bytes": candidate.weight_bytes or None,
        "gpu_ms": candidate.gpu_ms,
        "speedup_over_fp16": _gain(result, candidate),
    }


def _trial_json(trial: "Trial") -> dict[str, Any]:
    return {
        "precision": str(trial.precision),
        "change": trial.description,
        "gpu_ms": trial.candidate.gpu_ms,
        "gain": trial.gain,
        "kept": trial.is_kept,
        "reason": trial.reason,
    }


def _serves_json(result: "Optimized") -> dict[str, Any] | None:
    if result.manifest is None:
        return None
    return {
        "axes": {name: sizes.span._asdict() for name, sizes in result.axes.items()},
        "axes_from_samples": result.axes_from_samples,
        "shapes": {name: asdict(shape) for name, shape in result.manifest.profile.items()},
        "profiles": [{name: asdict(shape) for name, shape in each.items()} for each in result.manifest.profiles],
        "targets": result.manifest.targets,
        "library": str(result.manifest.library),
    }


def _in_words(sizes: AxisRange) -> str:
    return str(sizes.min) if sizes.min == sizes.max else f"{sizes.min} to {sizes.max}"


def _serves(result: "Optimized") -> Iterator[Line]:
    manifest = result.manifest
    assert manifest
    ranges = [f"{name} {' or '.join(map(_in_words, sizes))}" for name, sizes in result.axes.items()]
    yield Line("The plan serves:")
    if ranges:
        yield Line(f"  axes     {', '.join(ranges)}")
    for profile in manifest.profiles:
        yield Line(f"  shapes   {listing(f'{name} {shape}' for name, shape in profile.items())}")
    gpu = manifest.record["outcome"]["target"]["gpu"]
    yield Line(f"  GPUs     {sm_names(manifest.targets)}{f', built on {gpu}' if gpu else ''}")
    yield Line(f"  library  {manifest.library}, and no other version")


def optimized_json(result: "Optimized", gate: str | None) -> dict[str, Any]:
    more = {"arguments": result.arguments, "key": result.manifest and result.manifest.key}
    return {
        "passed": result.chosen is not None,
        "device": result.device.kind,
        "oracle_device": result.device.oracle,
        "speed_measured": result.device.kind == "gpu",
        "stopped_early": result.stopped_early,
        "samples": {"seen": len(result.seen), "held_out": len(result.held_out)},
        "chosen": result.chosen and _candidate_json(result, result.chosen) | more,
        "serves": _serves_json(result),
        "candidates": [_candidate_json(result, each) for each in result.candidates],
        "steps": [_trial_json(each) for each in result.trials],
        "notes": result.notes,
        "files": [result.folder / name for name in result.files],
        "earlier_files": [result.folder / name for name in result.earlier_files],
        "gate": gate,
    }


def optimized_document(result: "Optimized", gate: str | None) -> Document:
    on_gpu = result.device.kind == "gpu"
    cost = Column("GPU ms" if on_gpu else "weights", numeric=True)
    columns = [
        Column("precision", unbroken=True),
        Column("widened", numeric=True),
        Column("under 16 bits", numeric=True),
    ]
    limited = limited_figures([each.judged for each in result.candidates])
    columns += [*(Column(each.title, numeric=True) for each in limited), cost, Column("verdict", is_verdict=True)]
    rows = [
        [
            f"{each.precision}{', fitted' if each.scales else ''}",
            str(len(each.rules) or "-"),
            f"{each.shares.quantized or 0:.0%}" if each.weight_bytes else "-",
            *(shown.read(each.judged).text for shown in limited),
            figure(each.gpu_ms) if on_gpu else size(each.weight_bytes) if each.weight_bytes else "-",
            _status(result, each),
        ]
        for each in result.candidates
    ]
    heading = (
        f"Errors against fp32 on {counted(len(result.held_out), 'held-out sample')}, on {result.device.description}."
    )
    reasons = [
        Line(f"{each.precision}: {each.reason}{_on_few(result, each)}.", "quiet")
        for each in result.candidates
        if each.reason
    ]
    return Document(
        f"tensoracle optimize: {result.source.path.name}",
        [Line(heading), Table(columns, rows), *reasons, *_ending(result, gate)],
        [_chart(result, each) for each in limited],
    )


def _chart(result: "Optimized", shown: LimitedFigure) -> Plot:
    on_gpu = result.device.kind == "gpu"
    points = []
    for each in result.candidates:
        cost = each.gpu_ms if on_gpu else each.weight_bytes / 2**20
        distance = shown.read(each.judged).distance
        if cost and distance is not None:
            points.append((str(each.precision), cost, distance))
    title, axis = ("latency", "GPU ms") if on_gpu else ("size", "MiB of weights")
    return Plot("scatter", f"Error against {title}: {shown.title}", points, axis, shown.axis)


def _on_few(result: "Optimized", candidate: "Candidate") -> str:
    if 0 < candidate.samples_judged < len(result.held_out):
        return f" (judged on the first {counted(candidate.samples_judged, 'sample')})"
    return ""


def _ending(result: "Optimized", gate: str | None) -> Iterator[Line]:
    if result.stopped_early:
        yield Line("The search was stopped before its end, so this is the best so far.")
    yield Line(f"Wrote {', '.join(result.files)} in {result.folder}.")
    if not (chosen := result.chosen):
        yield Line("Nothing meets the limits, not even fp32.", "bad")
        if result.earlier_files:
            yield Line(
                f"Left from an earlier run, and not judged by these limits: {', '.join(result.earlier_files)}.", "bad"
            )
        return
    is_alone = (
        chosen.precision == FP32
        and not result.stopped_early
        and sum(bool(each.passed) for each in result.candidates) == 1
    )
    widened = f", with {counted(len(chosen.rules), 'layer')} widened" if chosen.rules else ""
    yield Line("Only fp32 meets the limits." if is_alone else f"Chose {chosen.precision}{widened}.", "good")
    for name, verdict in chosen.judged.items():
        if verdict.limit:
            yield Line(f"  {name}, held out: {say.in_figures(verdict)}{_on_few(result, chosen)}")
            yield from say.doubts(f"  {name}", verdict)
        yield from (Line(f"{name}: {note}") for note in verdict.notes)
    for name, metric in chosen.judged.metrics.items():
        yield Line(f"  {name}, held out: {task_metrics.in_figures(metric)}{_on_few(result, chosen)}")
        yield from task_metrics.details(f"  {name}", metric)
    if chosen.precision != FP32:
        yield from say.too_few_samples(chosen.judged.every, "held-out sample")
    if result.device.kind != "gpu":
        yield Line("  Speed was not measured: the choice went by the share of narrow arithmetic, and by size.")
    elif gain := _gain(result, chosen):
        yield Line(f"  {figure(chosen.gpu_ms)} ms, {gain:.2f} times as fast as fp16.")
    else:
        yield Line(f"  {figure(chosen.gpu_ms)} ms. fp16 was not timed.")
    yield from _serves(result)
    if _is_judged(result):
        yield Line("To gate it in CI:")
    else:
        yield Line("No limit can judge fp32 here, so this gate only checks that its outputs are finite:")
    yield Line(f"  {gate}")
