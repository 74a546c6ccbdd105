"""From a graph and its data to the entries of a scales file."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from tensoracle_cli.arrays import Array
from tensoracle_cli.errors import InputError, listing
from tensoracle_cli.ir.graph import Node
from tensoracle_cli.ir.precision import Calibration, Format
from tensoracle_cli.ir.products import Product
from tensoracle_cli.ir.rounding import scale_for
from tensoracle_cli.oracle.ops.windows import unfolded
from tensoracle_cli.process import progress
from tensoracle_cli.quantization import fitted
from tensoracle_cli.quantization.calibration import fitting
from tensoracle_cli.quantization.calibration.observing import Observer
from tensoracle_cli.quantization.calibration.ranges import Magnitudes
from tensoracle_cli.quantization.calibration.statistics import Statistics
from tensoracle_cli.quantization.placement import covers
from tensoracle_cli.quantization.policy import Rule, kept_layers
from tensoracle_cli.quantization.provenance import weights_digest
from tensoracle_cli.quantization.weights import finite_weights_of, weights_of

# Past this, and past half the weights' size in fp32, the layers take turns, with a pass over the data for each turn.
STATISTICS_BYTES = 256 << 20


@dataclass(frozen=True)
class FitReport:
    exponent: float | None  # None where the input is not smoothed.
    compensated: bool
    plain_error: float | None
    error: float | None


@dataclass(frozen=True)
class LayerRange:
    name: str
    peak: float
    limits: dict[str, float] = field(default_factory=dict)  # Format -> the magnitude at which the input is clipped.
    fits: dict[str, FitReport] = field(default_factory=dict)


@dataclass
class FoundScales:
    layers: dict[Node, LayerRange] = field(default_factory=dict)
    entries: dict[str, Array] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)  # Of the weights of each layer that has codes.

    def note(self, product: Product, peak: float, observer: Observer) -> None:
        self.layers[product.node] = LayerRange(product.node.name, peak)
        if not peak:
            observer.listener.warn(f"the input of {product.node.name!r} was zero in every batch, so its scale is 1")

    def clip(self, product: Product, format: Format, limit: float, under: str) -> None:
        self.layers[product.node].limits[format.name] = limit
        self.entries[f"{under}.{product.node.name}.input_scale"] = fitting.input_scale(format, limit)


def by_ranges(
    observer: Observer,
    products: Sequence[Product],
    formats: Sequence[Format],
    method: str,
    percentile: float,
    *,
    weight_scales: bool,
) -> FoundScales:
    readers = {product.data: product for product in products}
    seen = {tensor: Magnitudes() for tensor in readers}
    found = FoundScales()
    for product, x in observer.activations(list(readers.values()), "calibrating"):
        seen[product.data].add(x)
    observer.require_mask_fitted()
    for product in products:
        magnitudes = seen[product.data]
        found.note(product, magnitudes.peak, observer)
        for each in formats:  # Blocks have scales of their own, which clipping could only spoil.
            limit = magnitudes.limit(each.codes or "", "max" if each.blocks else method, percentile)
            found.clip(product, each, limit, each.name)
            if weight_scales:
                scale = scale_for(np.abs(weights_of(product)).max().reshape(1), each.codes or "")
                found.entries[f"{each.name}.{product.node.name}.weight_scale"] = scale
    return found


def by_fitting(
    observer: Observer, products: Sequence[Product], formats: Sequence[Format], rules: Sequence[Rule]
) -> FoundScales:
    """Fit the products to each format. Those that the rules keep in a float get a plain scale and no codes."""
    kept = {name for name, precision in kept_layers(observer.graph, rules).items() if precision.format is None}
    for name, count in Counter(product.node.name for product in products).most_common(1):
        if count > 1:
            raise InputError(f"two layers are called {name!r}, and codes go by name", hint="Give each its own.")
    groups: dict[Hashable, list[Product]] = defaultdict(list)
    for product in products:
        groups[product.reading if product.is_matmul else product.node].append(product)

    def takes(format: Format, product: Product) -> bool:
        is_whole = product.is_matmul or product.node.attrs["num_groups"] == 1
        return (
            is_whole and covers(format, product) and product.node.name not in kept and product.width * product.depth > 0
        )

    def observed() -> Iterator[tuple[list[Product], float, Statistics | None]]:
        for turn in _turns(list(groups.values())):
            needed = [group[0] for group in turn if any(takes(each, product) for each in formats for product in group)]
            peaks, seen = _observed(observer, [group[0] for group in turn], needed)
            yield from ((group, peaks[group[0].node], seen.pop(group[0].node, None)) for group in turn)

    found = FoundScales()
    starved = []
    for group, peak, statistics in progress.counted("fitting", observed(), len(groups)):
        for product in group:
            found.note(product, peak, observer)
        for format in formats:
            taken = [product for product in group if takes(format, product)]
            for product in group:
                if product not in taken and format.calibration is not Calibration.NONE:
                    found.clip(product, format, peak, format.scales_name)
            if statistics and taken:
                _fit(found, format, taken, statistics, peak)
        if statistics and statistics.count < group[0].depth:
            starved += [f"{each.node.name} ({statistics.count} for {each.depth})" for each in group]
        del statistics  # The next turn needs its memory.
    observer.require_mask_fitted()
    if starved:
        few = f"these layers saw fewer rows than they have input channels: {listing(starved, 3)}"
        observer.listener.warn(f"{few}. More samples would fit them better")
    return found


def _turns(groups: list[list[Product]]) -> Iterator[list[list[Product]]]:
    most_bytes = max(STATISTICS_BYTES, sum(2 * each.width * each.depth for group in groups for each in group))
    turn: list[list[Product]] = []
    for group in groups:
        if turn and sum(Statistics.bytes_for(each[0].depth) for each in (*turn, group)) > most_bytes:
            yield turn
            turn = []
        turn.append(group)
    yield turn


def _observed(
    observer: Observer, readers: list[Product], needed: list[Product]
) -> tuple[dict[Node, float], dict[Node, Statistics]]:
    peaks = {product.node: 0.0 for product in readers}
    seen = {product.node: Statistics(product.depth) for product in needed}
    for product, x in observer.activations(readers, "observing"):
        node = product.node
        peaks[node] = max(peaks[node], float(np.abs(x).max(initial=0)))
        if node in seen:
            for part in [x] if product.is_matmul else unfolded(x, **node.attrs):
                seen[node].add(part if product.is_matmul else part.reshape(product.depth, -1).T)
    return peaks, seen


def _fit(found: FoundScales, format: Format, products: list[Product], seen: Statistics, peak: float) -> None:
    layers = [finite_weights_of(product).reshape(product.width, -1) for product in products]
    fits = fitting.fit(format, layers, seen, peak, are_matmuls=products[0].is_matmul)
    for product, weights, fit in zip(products, layers, fits, strict=True):
        name = product.node.name
        found.digests[name] = weights_digest(weights)
        found.layers[product.node].fits[format.name] = FitReport(
            fit.exponent, fit.is_compensated, fit.plain_error, fit.error
        )
        if format.calibration is not Calibration.NONE:
            found.clip(product, format, fit.input_peak, format.name)
        for kind, values in fitted.entries(format, fit.rounded, fit.factors).items():
            found.entries[f"{format.name}.{name}.{kind}"] = values
