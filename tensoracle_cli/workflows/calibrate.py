"""`calibrate`: activation scales from the oracle, one batch at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tensoracle_cli.calibration.ranges import Magnitudes
from tensoracle_cli.errors import InputError, listing
from tensoracle_cli.events import Listener
from tensoracle_cli.files import require_writable
from tensoracle_cli.ir.precision import AnyPrecision, Calibration, Format, Precision
from tensoracle_cli.ir.products import Product, products_of
from tensoracle_cli.ir.rounding import scale_for
from tensoracle_cli.model.baseline import Baseline
from tensoracle_cli.model.definition import TypedBy
from tensoracle_cli.model.samples import Data
from tensoracle_cli.model.source import Source
from tensoracle_cli.oracle.evaluate import Oracle
from tensoracle_cli.passes.formats import CALIBRATED
from tensoracle_cli.passes.scales import METADATA_KEY, write_scales
from tensoracle_cli.passes.site import weights_of
from tensoracle_cli.tensors.headers import open_tensors


@dataclass(frozen=True)
class LayerRange:
    name: str
    peak: float
    limits: dict[str, float]  # Format -> the magnitude at which the input is clipped.


@dataclass(frozen=True)
class Calibrated:
    path: Path
    method: str
    batches: int
    layers: list[LayerRange]


def calibrate(
    source: Source,
    precisions: Sequence[AnyPrecision],
    data: Data,
    path: Path,
    method: str,
    percentile: float,
    listener: Listener,
) -> Calibrated:
    formats = list(dict.fromkeys(map(_format_of, precisions))) or CALIBRATED
    _require_usable(data, percentile)
    _require_replaceable(path, (*source.files(), *data.files()))
    baseline = Baseline(source, data, listener)
    products = [product for product in products_of(baseline.graph).values() if not product.obstacle]
    if baseline.is_as_written or not products:
        raise InputError(f"{source.recipe.name} has no fp32 matmul or convolution with constant weights to calibrate")
    seen, definition = _observe(baseline, products), baseline.plain.definition
    layers, scales = [], {}
    for product in products:
        name, magnitudes = product.node.name, seen[product.data]
        limits = {each.name: magnitudes.limit(each.codes or "", method, percentile) for each in formats}
        layers.append(LayerRange(name, magnitudes.peak, limits))
        if not magnitudes.peak:
            listener.warn(f"the input of {name!r} was zero in every batch, so its scale is 1")
        for each in formats:
            peaks = {"input_scale": limits[each.name]}
            if definition.typed_by is TypedBy.RECIPE:  # The passes derive their own, for each channel.
                peaks["weight_scale"] = np.abs(weights_of(product)).max()
            for kind, peak in peaks.items():
                scales[f"{each.name}.{name}.{kind}"] = scale_for(np.array([peak]), each.codes or "")
    write_scales(path, scales, definition.made_for, f"percentile {percentile:g}" if method == "percentile" else method)
    return Calibrated(path, method, len(data.batches), layers)


def _format_of(precision: AnyPrecision) -> Format:
    """Scales go by the format, whatever float is around it."""
    if isinstance(precision, Precision) and precision.format and precision.format.calibration is not Calibration.NONE:
        return next(each for each in CALIBRATED if each.name == precision.format.scales_name)
    takers = listing(each.name for each in CALIBRATED)
    raise InputError(f"{precision} takes no activation scales", hint=f"Those that do: {takers}.")


def _require_usable(data: Data, percentile: float) -> None:
    if not data:
        raise InputError("calibration needs real data", hint="Pass --input or --samples.")
    if not 0 < percentile <= 100:
        raise InputError(f"--percentile must be above 0 and at most 100, not {percentile}")


def _require_replaceable(path: Path, sources: tuple[Path, ...]) -> None:
    require_writable(path, sources=sources)
    if path.suffix != ".safetensors":
        raise InputError(f"a scales file is safetensors, so its name must end in .safetensors: {path}")
    if path.is_file() and path.stat().st_size and METADATA_KEY not in open_tensors(path).metadata:
        raise InputError(f"will not overwrite {path}: it is not a scales file, and may be weights")


def _observe(baseline: Baseline, products: Sequence[Product]) -> Mapping[int, Magnitudes]:
    readers = {product.data: product.node for product in products}
    seen, oracle, total = (
        {tensor: Magnitudes() for tensor in readers},
        Oracle(baseline.graph),
        len(baseline.data.batches),
    )
    for done, batch in enumerate(baseline.batches()):
        baseline.listener.progress("calibrating", done, total)
        for node, inputs, _ in oracle.start(batch)[1]:
            for tensor, value in zip(node.inputs, inputs, strict=True):
                if tensor is not None and readers.get(tensor) is node:
                    if not np.isfinite(value).all():
                        raise InputError(
                            f"in batch {done + 1} the input of {node.name!r} is not finite", origin=node.origin
                        )
                    seen[tensor].add(value)
    baseline.listener.progress("calibrating", total, total)
    return seen
