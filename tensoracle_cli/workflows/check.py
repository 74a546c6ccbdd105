"""`check`: every precision's predicted and measured error, judged by the limits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from tensoracle_cli.engine.device import Device, choose_device
from tensoracle_cli.engine.target import Target
from tensoracle_cli.errors import InputError, TensoracleError, UnsupportedError, listing
from tensoracle_cli.evaluation import second_opinion
from tensoracle_cli.evaluation.gate import Gate, GateRow
from tensoracle_cli.evaluation.judge import Judge, open_judge
from tensoracle_cli.evaluation.records import Provenance, provenance_of
from tensoracle_cli.evaluation.references import (
    noting_the_unreferenced,
    open_folder_judge,
    own_weights_as_the_reference,
    with_its_source,
    with_reference,
)
from tensoracle_cli.files import read_toml
from tensoracle_cli.ir.operators import CONVOLUTIONS
from tensoracle_cli.ir.precision import FP16, FP32, AnyPrecision, Precision
from tensoracle_cli.metrics.limits import Limits
from tensoracle_cli.metrics.regression import Earlier
from tensoracle_cli.metrics.task_limits import TaskLimits
from tensoracle_cli.metrics.verdict import overall
from tensoracle_cli.model.config_file import Setup, load_config
from tensoracle_cli.model.sampling import open_data
from tensoracle_cli.oracle.backend import Backend
from tensoracle_cli.process import progress
from tensoracle_cli.process.listener import Listener
from tensoracle_cli.quantization.formats import parse_precision
from tensoracle_cli.quantization.policy import kept_layers
from tensoracle_cli.runtime.folder import CONFIG, ONNX, was_written
from tensoracle_cli.runtime.plan_files import library_for, manifest_in, read_plan, target_for
from tensoracle_cli.samples.options import SampleOptions
from tensoracle_cli.samples.samples import GENERATED, Samples
from tensoracle_cli.ship.gate_file import read_gate_file
from tensoracle_cli.ship.shipped import open_samples_for
from tensoracle_cli.sources.source import SELF


@dataclass(frozen=True)
class Checked:
    source: Path
    device: Device
    against: str
    rounding: str
    outputs: list[str]
    rows: list[GateRow]
    notes: list[str]
    limits_given: bool
    record: Provenance
    baseline_error: TensoracleError | None  # --baseline was given, and lacks something that was to be compared with it.

    @property
    def passed(self) -> bool | None:
        return None if self.baseline_error else _passed(self.rows)

    @property
    def error(self) -> TensoracleError | None:
        return next((row.error for row in self.rows if row.error), self.baseline_error)


def _passed(rows: list[GateRow]) -> bool | None:
    return overall(row.passed for row in rows if not row.skipped)


class CheckOptions(NamedTuple):
    reference: Path | None
    device: str
    backend: Backend
    rounding: str
    earlier: Earlier | None
    original: Path | None = None  # For a folder. A model's is in its source.


def check(
    setup: Setup,
    asked: Sequence[AnyPrecision],
    data: Samples,
    limits: Limits,
    options: CheckOptions,
    listener: Listener,
) -> Checked:
    source = setup.source
    target = source.target()
    device = _device(target, source.measured_in, options)
    limited = list(map(parse_precision, limits.precisions))
    required = list(asked or limited)
    if device.kind == "gpu" or target.asked_sms:
        target.require(required)
    judge = open_judge(setup, data, listener, required, backend=options.backend, is_diagnosed=True)
    precisions = _precisions(judge, asked, limited, limits)
    if set(precisions) != {FP32}:  # A rule that names no layer is the fault of no one precision.
        kept_layers(judge.plain.definition.graph, setup.config.rules)
    return _checked(source.path, judge, precisions, required, limits, device, options)


def check_folder(
    folder: Path, data: SampleOptions, limits: Limits, metrics: TaskLimits, options: CheckOptions, listener: Listener
) -> Checked:
    """Judge the folder that ships, by the limits that it records, and through `predict`'s own batching."""
    gate = read_gate_file(folder)
    limits = gate.limits_with(limits, metrics, folder)
    if gate.source and not was_written(folder, ONNX):  # The oracle then takes the source, under the folder's config.
        source = replace(
            gate.source_of(folder),
            original=options.original or (None if options.reference else gate.original_of(folder)),
        )
        setup, samples = open_data(load_config(folder / CONFIG, source), data, listener)
        return check(setup, [setup.config.precision or FP32], samples, limits, options, listener)
    config = read_toml(folder / CONFIG) if (folder / CONFIG).is_file() else {}
    manifest = manifest_in(folder)
    sms = manifest.targets if "sm" in config and options.device == "auto" else ()
    target = Target.here(library_for(manifest, options.device), sms, allow_untested=True).or_later()
    device = _device(target, folder / CONFIG if "measured_on" in config else None, options)
    if device.kind == "gpu":
        target_for(read_plan(folder))  # A plan that does not fit this machine is refused before the oracle's work.
    samples = open_samples_for(folder, gate.options_with(data), listener)
    judge = open_folder_judge(folder, samples, options.backend, listener)
    if options.reference is None:
        judge = with_its_source(judge, gate, folder, options.original, limits)
    return _checked(folder, judge, [judge.plain.precision], [judge.plain.precision], limits, device, options)


def _device(target: Target, measured_in: Path | None, options: CheckOptions) -> Device:
    if options.earlier and options.earlier.at("device") == "gpu":
        measured_in = options.earlier.path
    return choose_device(options.device, target, [FP16], options.backend, measured_in=measured_in)  # All GPUs have it.


def _checked(
    path: Path,
    judge: Judge,
    precisions: Sequence[AnyPrecision],
    required: Sequence[AnyPrecision],
    limits: Limits,
    device: Device,
    options: CheckOptions,
) -> Checked:
    reference, _, _, rounding, earlier, _ = options
    limits = judge.fitted_to_the_model(limits)
    opinion = second_opinion.SecondOpinion(judge) if second_opinion.is_asked_for(reference) else None
    if opinion:
        judge = replace(judge, references=lambda _: opinion.outputs, against=str(reference))
        judge = noting_the_unreferenced(
            replace(
                judge,
                notes=own_weights_as_the_reference(
                    judge.plain.definition, replace(judge.model.source, original=SELF), limits
                ),
            ),
            limits,
        )
    elif not judge.references:
        judge = with_reference(judge, reference, limits)
    notes = _notes(judge, limits)
    against = f"{judge.against} on {judge.samples.counted()}" if judge.samples.is_raw else judge.against
    record = _provenance(judge, limits, options, is_stored=bool(reference and not opinion))
    holds_fp32 = opinion and not (judge.plain.definition.is_as_written or judge.plain.shipped)
    precisions = list(dict.fromkeys([FP32, *precisions] if holds_fp32 else precisions))

    gate = Gate(judge, device, limits, rounding, survive=True)
    rows = [
        gate.row(judge.config.at(precision), required=precision in required)
        for precision in progress.counted("checking", precisions, len(precisions))
    ]
    if FP32 not in precisions and (faulty := gate.faulty_fp32()):
        rows.insert(0, faulty)
    if opinion and holds_fp32:
        _hold_to(opinion, rows[0])
    baseline_error = None
    if earlier:
        _require_same_oracle(earlier, judge, rows)
        lacking = [each for row in rows for each in _hold_against(earlier, row, is_required=row.precision in required)]
        if _passed(rows) is not False and (lacking or not any(row.changes for row in rows)):
            baseline_error = earlier.lacks(lacking)
    outputs = list(judge.graph.io.outputs)
    checked = Checked(path, device, against, rounding, outputs, rows, notes, bool(limits), record, baseline_error)
    if checked.error and not baseline_error and not any(row.judged for row in rows):
        raise checked.error
    return checked


def _provenance(judge: Judge, limits: Limits, options: CheckOptions, *, is_stored: bool) -> Provenance:
    """Record what the result is made from. Raises where a baseline was made from other data."""
    stored: Any = judge.reference if is_stored else ()
    loaded = ({name: tensor.load() for name, tensor in each.items()} for each in stored)
    named = [*limits.masks, str(options.reference)] if options.reference and not is_stored else limits.masks
    named = [*named, judge.reference_digest] if judge.reference_digest else named
    record = provenance_of("check", judge.model, judge.config, chain(judge.batches(), loaded), named)
    if earlier := options.earlier:
        earlier.require_same("other data, references or masks", "digests", "data", now=record.digests["data"])
        if earlier.at("digests", "labels") and "labels" in record.digests:
            earlier.require_same("other labels", "digests", "labels", now=record.digests["labels"])
    return record


def _require_same_oracle(earlier: Earlier, judge: Judge, rows: Sequence[GateRow]) -> None:
    """Refuse predictions from before the oracle rounded a convolution's sums. They are several times too low."""
    if earlier.at("versions", "oracle") or not any(node.op in CONVOLUTIONS for node in judge.graph.nodes):
        return
    for row in rows:
        name = str(row.precision)
        if row.basis == "predicted" and "fp16" in name and earlier.at("precisions", name, "predicted"):
            raise UnsupportedError(
                f"{earlier.path} is from a release whose predictions for {name} left out the rounding of a "
                "convolution's sums, so the two cannot be compared",
                hint="Run the old model again with this release, and --json, for a new baseline.",
            )


def _hold_to(opinion: second_opinion.SecondOpinion, fp32: GateRow) -> None:
    if not fp32.error and (difference := opinion.difference()):
        said, is_wrong = difference
        if is_wrong or fp32.passed is False:
            fp32.defects.append(said)


def _hold_against(earlier: Earlier, row: GateRow, *, is_required: bool) -> list[str]:
    """Compare a row with an earlier result's, and name what that lacks. Only like is compared with like."""
    name = str(row.precision)
    was_judged = any(earlier.at("precisions", name, side) for side in ("predicted", "measured"))
    if row.basis and (was_judged or is_required):
        row.changes, lacking = earlier.changes(name, row.basis, row.judged)
        if lacking:
            row.notes.append(f"{earlier.path} has no figure to compare with for: {listing(lacking)}")
        return lacking
    if row.basis:
        row.notes.append(f"{earlier.path} does not have this precision")
    elif row.skipped and was_judged:
        row.error = InputError(f"{earlier.path} has {name}, which is now skipped: {row.skipped}")
        row.skipped = None
    return []


def _notes(judge: Judge, limits: Limits) -> list[str]:
    notes = list(judge.plain.definition.warnings)
    if judge.is_generated:
        notes.append(GENERATED)
    if judge.plain.definition.is_as_written and not judge.references:
        notes.append(
            "the network has types of its own, so the baseline is the oracle with its casts and Q/DQ pairs left out"
        )
    return [*notes, *judge.notes]


def _precisions(
    judge: Judge, asked: Sequence[AnyPrecision], limited: Sequence[AnyPrecision], limits: Limits
) -> Sequence[AnyPrecision]:
    offered = (judge.plain.precision,) if judge.plain.definition.is_as_written else judge.model.offered()
    for precision in limited:
        if not isinstance(precision, Precision) and precision not in offered:
            raise InputError(
                f"{limits.path} sets limits for the unknown precision {precision.name!r}",
                hint=f"The precisions are: {listing(offered)}.",
            )
    return asked or (*offered, *limited)
