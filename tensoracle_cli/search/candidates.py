"""Taking one precision as near to the limits as it will go: as it is, then fitted, then with few layers widened."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from tensoracle_cli.engine.building import require_int8_convolutions
from tensoracle_cli.errors import UnsupportedError
from tensoracle_cli.evaluation.judging import Row
from tensoracle_cli.ir.operators import Op
from tensoracle_cli.ir.precision import FP32, AnyPrecision, Calibration, Format, Precision
from tensoracle_cli.ir.products import products_of
from tensoracle_cli.ir.requested import RequestedPrecisions
from tensoracle_cli.metrics.limits import Limits
from tensoracle_cli.metrics.verdict import Verdict
from tensoracle_cli.model.config import BuildConfig
from tensoracle_cli.model.memory_estimate import weight_bytes
from tensoracle_cli.quantization.calibration.methods import by_fitting
from tensoracle_cli.quantization.calibration.observing import Observer
from tensoracle_cli.quantization.formats import FORMATS
from tensoracle_cli.quantization.placement import passed_over
from tensoracle_cli.quantization.policy import kept_layers
from tensoracle_cli.quantization.scales import write_scales
from tensoracle_cli.quantization.shares import Shares
from tensoracle_cli.search.policies import Rules
from tensoracle_cli.search.widening import PolicySearch, Split

MARGINS = (0.8, 0.6)  # Of the limits, for a search to aim at: its result only just passes on the samples that it saw.
NEARLY = 8.0  # Times the limits. Past this, widening would leave little that is narrow.
ROUNDING = "fused"
_TRIALS = 30


@dataclass
class Candidate:
    """One precision, and what the search has made of it."""

    precision: AnyPrecision
    config: BuildConfig = field(default_factory=BuildConfig)  # With its scales and rules.
    reason: str | None = None  # Why it was not chosen.
    passed: bool = False
    scales: Path | None = None  # What fitting added to the config.
    rules: Rules = ()  # What widening added.
    verdicts: dict[str, Verdict] | None = None  # On the held-out samples, from the oracle.
    shares: Shares = field(default_factory=Shares)
    weight_bytes: int = 0
    confirmed: Row | None = None  # On a GPU.
    gpu_ms: float | None = None

    @property
    def judged(self) -> dict[str, Verdict]:
        return (self.confirmed and self.confirmed.measured) or self.verdicts or {}

    @property
    def error(self) -> float | None:
        """The relative L2 error of the worst output that has a limit."""
        errors = [each.comparison.relative_l2_error for each in self.judged.values() if each.limit]
        return None if not errors or None in errors else max(error or 0.0 for error in errors)


class CandidateSearch:
    def __init__(self, split: Split, limits: Limits, folder: Path) -> None:
        """Fitted scales are written in `folder`."""
        self._split = split
        self._fp32 = split.whole
        self._limits = limits
        self._folder = folder
        self._policies: dict[AnyPrecision, Rules] = {}  # Of the precisions that have passed.

    def require_possible(self, precision: AnyPrecision) -> None:
        fp32 = self._fp32
        fp32.model.target.require([precision])
        if not any(self._limits.of(str(precision), name) for name in fp32.graph.outputs) and precision != FP32:
            raise UnsupportedError("none of the limits applies to it")
        if warnings := fp32.plain.definition.parser_warnings:  # The reference would be as wrong as any candidate.
            raise UnsupportedError(warnings[0])
        placed = self._for_the_passes(precision)
        if placed and placed.format:  # Before minutes of fitting.
            require_int8_convolutions(list(self._int8_convolutions(placed)), fp32.model.target)

    def _for_the_passes(self, precision: AnyPrecision) -> Precision | None:
        """The precision, if the passes are to place it. Only then can it be fitted or widened."""
        has_own_types = self._fp32.plain.definition.has_own_types
        return precision if isinstance(precision, Precision) and precision != FP32 and not has_own_types else None

    def _int8_convolutions(self, precision: Precision) -> Iterator[str]:
        graph = self._fp32.graph
        requested = RequestedPrecisions(graph, precision, kept_layers(graph, self._fp32.config.rules))
        for node, product in products_of(graph).items():
            format = requested.of(node).format
            is_taken = format and not (product.obstacle or passed_over(product, format, requested.of(node)))
            if is_taken and format and format.codes == "int8" and not product.is_matmul:
                yield node.name

    def attempt(self, candidate: Candidate, *, may_widen: bool) -> bool:
        """Whether a candidate meets the limits on the oracle. It is filled in on the way, in case time runs out."""
        precision = self._for_the_passes(candidate.precision)
        format = precision.format if precision else None
        config = self._fp32.config.at(candidate.precision)
        search = PolicySearch(self._split, config, self._limits, ROUNDING)
        # Fitting costs no speed, so it is left out only where there is room to spare.
        aim = self._limits.tightened(MARGINS[0]) if format and format.codes else self._limits
        if not self._needs_scales(format) and self._passes(candidate, search, (), aim):
            return True
        if format and format.codes:
            search.variants.free()
            candidate.scales = self._fitted_scales(format)
            config = replace(config, scales=(*config.scales, candidate.scales))
            search = PolicySearch(self._split, config, self._limits, ROUNDING)
            if self._passes(candidate, search, (), self._limits):
                return True
        if precision is None:
            candidate.reason = "it misses the limits"
        elif format and not self._is_near(search, precision):
            candidate.reason = "it misses the limits by far"
        elif not may_widen:
            candidate.reason = "it misses the limits, and widened it could not win"
        elif found := search.widen(self._ladder(precision), MARGINS, _TRIALS, f"widening {precision}"):
            return self._passes(candidate, search, found.rules)
        else:
            candidate.reason = "it misses the limits, however it is widened"
        return False

    def _needs_scales(self, format: Format | None) -> bool:
        if format is None or format.calibration is Calibration.NONE:
            return False
        return not format.scales_of or any(node.op is Op.CONVOLUTION for node in products_of(self._fp32.graph))

    def _is_near(self, search: PolicySearch, precision: Precision) -> bool:
        """Whether a format comes near the limits, with the layers kept that the float around it needed."""
        return search.seen.judge(self._policies.get(precision.unquantized, ()), self._limits.tightened(NEARLY)).passed

    def _ladder(self, precision: Precision) -> Iterator[tuple[Rules, Precision]]:
        """What to widen layers to: scales by rows, then the float, then fp32. Each starts from its own policy."""
        if format := precision.format:
            by_rows = (Precision(each, precision.floats) for each in FORMATS if each.scales_of == format.name)
            for wide in (*by_rows, precision.unquantized):
                if wide in self._policies:
                    yield self._policies[wide], wide
        if not format or precision.unquantized not in self._policies:
            yield (), FP32

    def _passes(self, candidate: Candidate, search: PolicySearch, rules: Rules, aim: Limits | None = None) -> bool:
        """Give a candidate these rules. It must meet the limits on the held-out samples, and `aim` on the others."""
        passed, candidate.verdicts = search.judge_held_out(rules)
        variant = search.variants.under(rules)
        candidate.config = variant.config
        candidate.rules = rules
        candidate.shares = self._fp32.model.shares(variant)
        candidate.weight_bytes = weight_bytes(variant.graph)
        if candidate.precision == FP32:  # It needs no limit of its own, only finite outputs.
            passed = not any(verdict.passed is False for verdict in candidate.verdicts.values())
        elif passed and aim and not search.seen.judge(rules, aim).passed:
            search.seen.rejected.add(rules)
            passed = False
        if passed:
            self._policies[candidate.precision] = rules
        return passed

    def _fitted_scales(self, format: Format) -> Path:
        """Fit the weights to a format, once: the file serves it with any float around it."""
        path = self._folder / f"{format.name}.safetensors"
        if not path.exists():
            seen = self._split.seen
            products = [product for product in products_of(seen.graph).values() if not product.obstacle]
            mask = next(iter(self._limits.masks), None)  # It may fit the outputs and no matmul.
            observer = Observer(seen.graph, seen.batches, seen.samples.names, mask, seen.listener, mask_has_fitted=True)
            found = by_fitting(observer, products, [format], seen.config.rules)
            write_scales(path, found.entries, seen.plain.definition.made_for, "fit", found.digests)
        return path
