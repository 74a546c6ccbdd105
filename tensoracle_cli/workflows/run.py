"""`run`: one inference, on the GPU or on the oracle, written to a file."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tensoracle_cli.arrays import Array
from tensoracle_cli.engine.runner import Runner
from tensoracle_cli.engine.target import Target
from tensoracle_cli.errors import InputError, UnsupportedError
from tensoracle_cli.events import Listener
from tensoracle_cli.files import require_writable
from tensoracle_cli.ir.precision import FP32, AnyPrecision, Float
from tensoracle_cli.model import plan_files
from tensoracle_cli.model.cached_plans import obtain, request_for
from tensoracle_cli.model.engines import Engine, load_plan
from tensoracle_cli.model.samples import Data
from tensoracle_cli.model.source import Device, Source, choose_device, oracle_because
from tensoracle_cli.tensors.write import require_format, write_tensors


@dataclass(frozen=True)
class Ran:
    device: Device
    precision: str | None  # Its name. None for another tool's plan.
    outputs: Mapping[str, Array]
    path: Path
    cache: str | None = None
    key: str | None = None


def run(
    source: Source,
    precision: AnyPrecision | None,
    data: Data,
    path: Path,
    device: str,
    rounding: str,
    listener: Listener,
) -> Ran:
    require_format(path)
    if plan_files.looks_like_plan(source.recipe):
        ran = _run_plan(source, precision, data, path, device)
    else:
        ran = _run_recipe(source, precision, data, path, device, rounding, listener)
    for name, array in ran.outputs.items():
        if array.dtype.kind == "f" and (count := array.size - np.count_nonzero(np.isfinite(array))):
            listener.warn(f"output {name!r} has {count:,} non-finite values")
    write_tensors(path, ran.outputs)
    return ran


def _run_recipe(
    source: Source,
    precision: AnyPrecision | None,
    data: Data,
    path: Path,
    asked: str,
    rounding: str,
    listener: Listener,
) -> Ran:
    target = source.target()
    device = choose_device(asked, target, [precision or FP32])
    require_writable(path, sources=(*source.files(), *data.files()))
    if device.kind == "gpu":
        try:
            built = obtain(request_for(source, target, precision, data), listener, load=True)
        except UnsupportedError as error:  # The network holds a type that the GPU or the library lacks.
            if asked == "gpu":
                raise
            device = oracle_because(error)
        else:
            manifest = built.entry.manifest
            require_format(path, manifest.io.outputs)
            (inputs,) = data.arrays(manifest.io, manifest.profile)
            with Engine(built, target) as engine:
                return Ran(device, manifest.precision, engine.run(inputs), path, engine.cache, engine.key)
    return _run_oracle(source, target, precision, data, path, device, rounding, listener)


def _run_oracle(
    source: Source,
    target: Target,
    precision: AnyPrecision | None,
    data: Data,
    path: Path,
    device: Device,
    rounding: str,
    listener: Listener,
) -> Ran:
    from tensoracle_cli.model.model import Model
    from tensoracle_cli.oracle.evaluate import Oracle

    variant = Model(source, target, data).at(precision)
    if target.asked_sm:
        target.require(variant.needs)
    require_format(path, variant.graph.outputs)
    (inputs,) = data.arrays(variant.graph.io, variant.definition.shapes.profile)
    oracle = Oracle(variant.graph, rounding)
    outputs = oracle.run(inputs)
    for warning in (*variant.warnings, *filter(None, [oracle.first_overflow()])):
        listener.warn(warning)
    return Ran(device, str(variant.precision), outputs, path)


def _run_plan(source: Source, precision: AnyPrecision | None, data: Data, path: Path, device: str) -> Ran:
    if source.weights or source.shapes or source.settings or source.keep or source.policy or source.sm:
        raise InputError("a plan is already built, so it takes no WEIGHTS, --shape, --set, --keep, --policy or --sm")
    if source.sums is not Float.FP32:
        raise InputError("a plan is already built, so it takes no --accumulate")
    require_writable(path, sources=(source.recipe, *data.files()))
    plan = plan_files.read_plan(source.recipe)
    built_at = plan.manifest.precision if plan.manifest else None
    if precision is not None and str(precision) != built_at:
        raise InputError(f"--precision {precision} was given, but the plan is {built_at or 'of unknown precision'}")
    if device == "cpu":
        raise UnsupportedError("the oracle cannot run a plan", hint="Give it the recipe or the ONNX file.")
    target = plan_files.target_for(plan, source.library, allow_untested=source.allow_untested_sm)
    loaded = load_plan(plan.content, target, None)
    require_format(path, loaded.io.outputs)
    (inputs,) = data.arrays(loaded.io, loaded.profile)
    with Runner(loaded) as runner:
        return Ran(choose_device("gpu", target, []), built_at, runner.run(inputs), path)
