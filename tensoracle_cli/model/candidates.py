"""Taking one precision as near to the limits as it will go: as it is, then fitted, then with few layers widened."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tensoracle_cli.calibration.observing import Observer
from tensoracle_cli.calibration.scales import by_fitting
from tensoracle_cli.clock import Clock
from tensoracle_cli.comparison.limits import Limits
from tensoracle_cli.comparison.verdict import Verdict
from tensoracle_cli.engine.building import require_int8_convolutions
from tensoracle_cli.errors import UnsupportedError
from tensoracle_cli.ir.operators import Op
from tensoracle_cli.ir.precision import FP32, AnyPrecision, Calibration, Format, Precision
from tensoracle_cli.ir.products import products_of
from tensoracle_cli.model.baseline import Baseline
from tensoracle_cli.model.definition import TypedBy
from tensoracle_cli.model.judging import Row
from tensoracle_cli.model.room import weight_bytes
from tensoracle_cli.model.trials import Rules, Trials, rules_for
from tensoracle_cli.passes.arithmetic import Shares
from tensoracle_cli.passes.formats import FORMATS
from tensoracle_cli.passes.placement import passed_over
from tensoracle_cli.passes.scales import write_scales
from tensoracle_cli.passes.wanted import Wanted

MARGINS = (0.8, 0.6)  # Of the limits, for a search to aim at: its result only just passes on the samples that it saw.
NEARLY = 8.0  # Times the limits. Past this, widening would leave little that is narrow.
_TRIALS = 30


@dataclass
class Candidate:
    precision: AnyPrecision
    reason: str | None = None  # Why it was not chosen.
    passed: bool = False
    baseline: Baseline | None = None  # On all the samples, and with its scales.
    scales: Path | None = None
    rules: Rules = ()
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
        """Relative L2, of the worst output that has a limit."""
        errors = [each.comparison.relative_l2_error for each in self.judged.values() if each.limit]
        return None if not errors or None in errors else max(error or 0.0 for error in errors)


class Trier:
    def __init__(
        self, baseline: Baseline, parts: Sequence[Baseline], limits: Limits, rounding: str, folder: Path, clock: Clock
    ) -> None:
        self._plain, self._limits, self._rounding, self._folder, self._clock = baseline, limits, rounding, folder, clock
        self._seen, self._unseen = parts
        self._fits: dict[Format, Baseline] = {}  # A fit serves its format with any float around it.
        self._policies: dict[AnyPrecision, Rules] = {}  # Of those that have passed.
        self._by_passes = baseline.plain.definition.typed_by is TypedBy.PASSES

    def require_possible(self, precision: AnyPrecision) -> None:
        self._plain.model.target.require([precision])
        if not any(self._limits.of(str(precision), name) for name in self._plain.graph.outputs) and precision != FP32:
            raise UnsupportedError("none of the limits applies to it")
        if doubts := self._plain.plain.definition.doubts:  # The baseline would be as wrong as any candidate.
            raise UnsupportedError(doubts[0])
        if self._by_passes and isinstance(precision, Precision) and precision.format:  # Before minutes of fitting.
            require_int8_convolutions(list(self._int8_convolutions(precision)), self._plain.model.target)

    def _int8_convolutions(self, precision: Precision) -> Iterator[str]:
        wanted = Wanted(self._plain.graph, precision, self._plain.model.rules)
        for node, product in products_of(self._plain.graph).items():
            format = wanted.of(node).format
            is_taken = format and not (product.obstacle or passed_over(product, format, wanted.of(node)))
            if is_taken and format and format.codes == "int8" and not product.is_matmul:
                yield node.name

    def attempt(self, candidate: Candidate, *, may_widen: bool) -> bool:
        """Whether it meets the limits on the oracle. It is filled in on the way, in case the time runs out."""
        precision, limits = candidate.precision, self._limits
        format = precision.format if isinstance(precision, Precision) and self._by_passes else None
        can_be_fitted = bool(format and format.codes)
        has_convolutions = any(node.op is Op.CONVOLUTION for node in products_of(self._plain.graph))
        tuning, judging = self._trials(candidate, self._plain)
        needs_no_scales = (
            not format or format.calibration is Calibration.NONE or (format.scales_of and not has_convolutions)
        )
        # Fitting costs no speed, so it is left out only where there is room to spare.
        aim = limits.tightened(MARGINS[0] if can_be_fitted else 1)
        if needs_no_scales and self._passes(candidate, (), judging, tuning, aim):
            return True
        if format and can_be_fitted:
            tuning.forget()
            tuning, judging = self._trials(candidate, self._fitted(candidate, format))
            if self._passes(candidate, (), judging, tuning, limits):
                return True
        if not (self._by_passes and isinstance(precision, Precision)) or precision == FP32:
            candidate.reason = "it misses the limits"
        elif format and not tuning.judge(self._policies.get(precision.unquantized, ()), limits.tightened(NEARLY))[0]:
            candidate.reason = "it misses the limits by far"
        elif not may_widen:
            candidate.reason = "it misses the limits, and widened it could not win"
        elif not self._widen(candidate, precision, tuning, judging):
            candidate.reason = "it misses the limits, however it is widened"
        return candidate.reason is None

    def _widen(self, candidate: Candidate, precision: Precision, tuning: Trials, judging: Trials) -> bool:
        for base, wide in self._ladder(precision):
            for margin in MARGINS:
                kept = tuning.widen(base, wide, self._limits.tightened(margin), _TRIALS, f"widening {precision}")
                if kept is None:
                    break
                if self._passes(candidate, (*base, *rules_for(kept, wide)), judging):
                    return True
        return False

    def _ladder(self, precision: Precision) -> Iterator[tuple[Rules, Precision]]:
        """A stored scale, then scales by rows, then the float, then fp32. Each starts from what the next needed."""
        format = precision.format
        by_rows = (Precision(each, precision.floats) for each in FORMATS if format and each.scales_of == format.name)
        for wide in (*by_rows, *[precision.unquantized] * bool(format)):
            if wide in self._policies:
                yield self._policies[wide], wide
        if not format or precision.unquantized not in self._policies:
            yield (), FP32

    def _trials(self, candidate: Candidate, whole: Baseline) -> list[Trials]:
        """On the samples that are seen, and on the others. Scales do not change fp32, so that is not run again."""
        candidate.baseline, parts = whole, [whole.on(each.data) for each in (self._seen, self._unseen)]
        parts[0].exact, parts[1].exact = self._seen.exact, self._unseen.exact
        tuning = Trials(parts[0], candidate.precision, self._rounding, self._clock)
        return [tuning, tuning.on(parts[1])]

    def _passes(
        self,
        candidate: Candidate,
        rules: Rules,
        judging: Trials,
        tuning: Trials | None = None,
        aim: Limits | None = None,
    ) -> bool:
        """It must meet the limits on the held-out samples, and `aim` on the others."""
        passed, verdicts = judging.judge(rules, self._limits)
        variant = judging.variant(rules)
        if candidate.precision == FP32:  # It needs no limit of its own, only finite outputs.
            passed = not any(verdict.passed is False for verdict in verdicts.values())
        candidate.rules, candidate.verdicts = rules, verdicts
        candidate.shares, candidate.weight_bytes = judging.baseline.model.shares(variant), weight_bytes(variant.graph)
        if passed and tuning and aim and candidate.precision != FP32:
            passed = tuning.judge(rules, aim)[0]
        if passed:
            self._policies[candidate.precision] = rules
        return passed

    def _fitted(self, candidate: Candidate, format: Format) -> Baseline:
        path = self._folder / f"{format.name}.safetensors"
        if format not in self._fits:
            self._fit(format, path)
            self._fits[format] = self._plain.with_fitted(path)
        candidate.scales = path
        return self._fits[format]

    def _fit(self, format: Format, path: Path) -> None:
        seen, graph = self._seen, self._plain.graph
        products = [product for product in products_of(graph).values() if not product.obstacle]
        mask = next(iter(self._limits.masks), None)  # It may fit the outputs and no matmul.
        observer = Observer(graph, seen.batches, seen.data.names, mask, self._clock, mask_has_fitted=True)
        wanted = Wanted(graph, Precision(format), seen.model.rules)
        kept = {product.node for product in products if wanted.of(product.node).format is None}
        found = by_fitting(observer, products, [format], kept)
        write_scales(path, found.entries, seen.plain.definition.made_for, "fit", found.digests)
