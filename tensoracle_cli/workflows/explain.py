"""`explain`: which layers a precision's error comes from."""

from dataclasses import dataclass
from pathlib import Path

from tensoracle_cli.errors import InputError
from tensoracle_cli.events import Listener
from tensoracle_cli.ir.precision import FP32, AnyPrecision
from tensoracle_cli.model.baseline import Baseline
from tensoracle_cli.model.samples import GENERATED, Data
from tensoracle_cli.model.source import Source
from tensoracle_cli.oracle.blame import Blame


@dataclass(frozen=True)
class Explained:
    source: Path
    precision: AnyPrecision
    rounding: str
    layers: list[Blame]
    notes: list[str]


def explain(source: Source, precision: AnyPrecision | None, data: Data, rounding: str, listener: Listener) -> Explained:
    if source.sm:
        source.target().require([precision or FP32])
    baseline = Baseline(source, data, listener)
    variant = baseline.at(precision)
    if variant.precision == FP32:
        raise InputError("fp32 is the baseline, so it has no error to explain", hint="Name another with --precision.")
    notes = [*variant.warnings, *([GENERATED] if baseline.is_generated else [])]
    return Explained(source.recipe, variant.precision, rounding, baseline.blame(variant, rounding), notes)
