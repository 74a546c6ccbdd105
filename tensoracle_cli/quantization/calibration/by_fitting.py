"""Scales and codes from fitting each layer to its data. Whatever the cache has is not computed again."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import asdict
from typing import NamedTuple

from tensoracle_cli.arrays import largest_magnitude, on_host
from tensoracle_cli.cache.work import Item
from tensoracle_cli.errors import InputError, listing
from tensoracle_cli.ir.graph import Node
from tensoracle_cli.ir.precision import Calibration, Format
from tensoracle_cli.ir.products import Product
from tensoracle_cli.oracle.ops.windows import unfolded
from tensoracle_cli.process import progress
from tensoracle_cli.quantization import fitted
from tensoracle_cli.quantization.calibration import fitting
from tensoracle_cli.quantization.calibration.by_ranges import add_pair_scales
from tensoracle_cli.quantization.calibration.found import FitReport, FoundScales
from tensoracle_cli.quantization.calibration.observing import Observer
from tensoracle_cli.quantization.calibration.statistics import Statistics
from tensoracle_cli.quantization.placement import covers
from tensoracle_cli.quantization.policy import Rule, kept_layers
from tensoracle_cli.quantization.provenance import weights_digest
from tensoracle_cli.quantization.weights import finite_weights_of

_MOST_CACHED_STATISTICS = 2 << 30  # Bytes. A larger model's are gathered again for each format.
_FEW_SAMPLES = 32  # The activations of more are costly to hold, so the statistics may then take more memory.


class _Group(NamedTuple):
    """The products that read one activation in one way."""

    products: list[Product]
    taken: dict[Format, list[Product]]  # Those that each format fits, where it fits any.

    @property
    def reader(self) -> Product:
        return self.products[0]

    def key(self, *more: object) -> list[object]:
        return [self.reader.node.index, *more]

    def fit_key(self, format: Format) -> list[object]:
        return self.key(format.name, [product.node.index for product in self.taken[format]])


class _Observed(NamedTuple):
    peak: float
    rows: int | None  # None where no statistics were gathered.
    statistics: Statistics | None = None


def by_fitting(
    observer: Observer, products: Sequence[Product], formats: Sequence[Format], rules: Sequence[Rule]
) -> FoundScales:
    """Fit the products to each format. Those that the rules keep in a float get a plain scale and no codes."""
    groups = _groups(observer, products, formats, rules)
    fitter = _Fitter(observer, formats, groups)
    with progress.counting("fitting", len(groups)) as advance:
        left = []
        for group in groups:
            if fitter.add_from_cache(group):
                advance()
            else:
                left.append(group)
        for group, observed in _observed(observer, left):
            fitter.add_observed(group, observed)
            del observed  # The next layer needs its memory.
            advance()
    observer.require_mask_fitted()
    if starved := [each for group in groups for each in fitter.starved.get(group.reader.node, ())]:
        few = f"these layers saw fewer rows than they have input channels: {listing(starved, 3)}"
        observer.listener.warn(f"{few}. More samples would fit them better")
    found = fitter.found
    add_pair_scales(found, observer, formats, "mse", 100)
    names = (product.node.name for group in groups for product in group.products)
    found.digests = {name: found.digests[name] for name in names if name in found.digests}  # Whatever was cached.
    return found


def _groups(
    observer: Observer, products: Sequence[Product], formats: Sequence[Format], rules: Sequence[Rule]
) -> list[_Group]:
    kept = {name for name, precision in kept_layers(observer.graph, rules).items() if precision.format is None}
    for name, count in Counter(product.node.name for product in products).most_common(1):
        if count > 1:
            raise InputError(f"two layers are called {name!r}, and codes go by name", hint="Give each its own.")

    def takes(format: Format, product: Product) -> bool:
        is_whole = product.is_matmul or product.node.attrs["num_groups"] == 1
        return (
            is_whole and covers(format, product) and product.node.name not in kept and product.width * product.depth > 0
        )

    readers: dict[Hashable, list[Product]] = defaultdict(list)
    for product in products:
        readers[product.reading if product.is_matmul else product.node].append(product)
    groups = []
    for group in readers.values():
        taken = {format: [product for product in group if takes(format, product)] for format in formats}
        groups.append(_Group(group, {format: some for format, some in taken.items() if some}))
    return groups


def _statistics_bytes(groups: Sequence[_Group]) -> int:
    return sum(Statistics.bytes_for(group.reader.depth) for group in groups if group.taken)


def _observed(observer: Observer, groups: Sequence[_Group]) -> Iterator[tuple[_Group, _Observed]]:
    """Give each group as soon as it has seen every batch, so that its statistics need not be held for longer."""
    backend = observer.backend
    batches = len(observer.names)
    budget = min(backend.statistics_bytes * max(1, batches // _FEW_SAMPLES), backend.memory_bytes // 4)
    waiting = {group.reader.node: group for group in groups}
    peaks = dict.fromkeys(waiting, 0.0)
    batches_seen: Counter[Node] = Counter()
    seen: dict[Node, Statistics] = {}

    def finished(node: Node) -> tuple[_Group, _Observed]:
        group = waiting.pop(node)
        if not group.taken:
            return group, _Observed(peaks[node], None)
        statistics = seen.pop(node, None) or Statistics(group.reader.depth)
        return group, _Observed(peaks[node], statistics.count, statistics)

    readers = [group.reader for group in groups]
    for product, x in observer.activations(readers, "observing", as_one=_statistics_bytes(groups) > budget):
        node = product.node
        peaks[node] = max(peaks[node], largest_magnitude(x))
        if waiting[node].taken:
            if node not in seen:
                seen[node] = Statistics(product.depth)
            if Statistics.bytes_for(product.depth) > backend.memory_bytes // 4:
                x = on_host(x)
            for part in [x] if product.is_matmul else unfolded(x, **node.attrs):
                seen[node].add(part if product.is_matmul else part.reshape(product.depth, -1).T)
        batches_seen[node] += 1
        if batches_seen[node] == batches:
            yield finished(node)
    yield from map(finished, list(waiting))  # Their input is a constant.


class _Fitter:
    """Adds each group's entries to `found`, and keeps its statistics and fits in the cache."""

    def __init__(self, observer: Observer, formats: Sequence[Format], groups: Sequence[_Group]) -> None:
        self.found = FoundScales(observer.listener)
        self.starved: dict[Node, list[str]] = {}
        self._observer = observer
        self._formats = formats
        self._statistics = observer.work("statistics")
        self._fits = observer.work("fit")
        self._caches_statistics = _statistics_bytes(groups) <= _MOST_CACHED_STATISTICS

    def add_from_cache(self, group: _Group) -> bool:
        """Whether the cache had the group's fits, or else the statistics to make them from."""
        summary = self._statistics.load(group.key("summary", bool(group.taken)))
        if summary is None:
            return False
        observed = _Observed(summary.facts["peak"], summary.facts["rows"])
        fits = {format: self._fits.load(group.fit_key(format)) for format in group.taken}
        if None in fits.values():
            stored = self._statistics.load(group.key("statistics"))
            if stored is None:
                return False
            observed = observed._replace(statistics=Statistics.of(stored.arrays))
        self._observer.mask_has_fitted |= summary.facts["mask_has_fitted"]
        self._add(group, observed, fits)
        return True

    def add_observed(self, group: _Group, observed: _Observed) -> None:
        facts = {"peak": observed.peak, "rows": observed.rows, "mask_has_fitted": self._observer.mask_has_fitted}
        self._statistics.save(group.key("summary", bool(group.taken)), Item({}, facts))
        if observed.statistics and self._caches_statistics:
            self._statistics.save(group.key("statistics"), Item(observed.statistics.arrays()))
        self._add(group, observed, {})

    def _add(self, group: _Group, observed: _Observed, known: dict[Format, Item | None]) -> None:
        found = self.found
        for product in group.products:
            found.note(product, observed.peak)
        for format in self._formats:
            taken = group.taken.get(format, [])
            for product in group.products:
                if product not in taken and format.calibration is not Calibration.NONE:
                    found.clip(product, format, observed.peak, format.scales_name)
            if taken:
                self._add_fit(format, taken, known.get(format) or self._fit(group, format, observed))
        if observed.rows is not None and observed.rows < group.reader.depth:
            counts = [f"{each.node.name} ({observed.rows} for {each.depth})" for each in group.products]
            self.starved[group.reader.node] = counts

    def _add_fit(self, format: Format, products: Sequence[Product], fit: Item) -> None:
        for key, values in fit.arrays.items():
            self.found.add(key, values)
        for product, facts in zip(products, fit.facts, strict=True):
            self.found.digests[product.node.name] = facts["digest"]
            self.found.layers[product.node].fits[format.name] = FitReport(**facts["report"])
            if format.calibration is not Calibration.NONE:
                self.found.clip(product, format, facts["input_peak"], format.name)

    def _fit(self, group: _Group, format: Format, observed: _Observed) -> Item:
        assert observed.statistics
        products = group.taken[format]
        layers = [finite_weights_of(product).reshape(product.width, -1) for product in products]
        fits = fitting.fit(
            format,
            layers,
            observed.statistics,
            observed.peak,
            are_matmuls=group.reader.is_matmul,
            backend=self._observer.backend,
        )
        entries = {}
        facts = []
        for product, weights, fit in zip(products, layers, fits, strict=True):
            for kind, values in fitted.entries(format, fit.rounded, fit.factors).items():
                entries[f"{format.name}.{product.node.name}.{kind}"] = values
            report = FitReport(fit.exponent, fit.is_compensated, fit.plain_error, fit.error)
            facts.append({"digest": weights_digest(weights), "report": asdict(report), "input_peak": fit.input_peak})
        item = Item(entries, facts)
        self._fits.save(group.fit_key(format), item)
        return item
