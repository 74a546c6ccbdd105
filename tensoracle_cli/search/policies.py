"""Evaluating policies on the oracle. Each is a Graph from the real passes."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from tensoracle_cli.arrays import Array
from tensoracle_cli.dtypes import LARGEST
from tensoracle_cli.evaluation.reference import Fp32Reference
from tensoracle_cli.ir.graph import Node
from tensoracle_cli.ir.precision import FP32, Precision
from tensoracle_cli.metrics.limits import Limits
from tensoracle_cli.metrics.verdict import Verdicts
from tensoracle_cli.model.config import BuildConfig
from tensoracle_cli.model.variant import Variant
from tensoracle_cli.oracle.blame import Blame, add_blame
from tensoracle_cli.oracle.overflowing import overflowing_layers
from tensoracle_cli.oracle.reach import reaches
from tensoracle_cli.oracle.reuse import Memory, ReusingOracle
from tensoracle_cli.process import progress
from tensoracle_cli.quantization.policy import Rule, owner
from tensoracle_cli.search.ranking import search

Rules = tuple[Rule, ...]
_REACH_RUNS = 48
_REACH_ROWS = 8


class Widening(NamedTuple):
    """Layers that are kept in a wider precision, beside those that earlier rules keep."""

    base: Rules
    layers: list[str]
    precision: Precision

    @property
    def rules(self) -> Rules:
        return (*self.base, *(Rule(name, self.precision) for name in self.layers))


class Judgement(NamedTuple):
    passed: bool
    verdicts: Verdicts


class Variants:
    """The variants of one config under further rules. The evaluators of one search share them, and their values."""

    def __init__(self, fp32: Fp32Reference, config: BuildConfig, rounding: str) -> None:
        self.config = config
        self.rounding = rounding
        self.memory = Memory(fp32.backend)
        self.evaluations = 0
        self.has_overflowed = False
        self._fp32 = fp32
        self._last: dict[Rules, Variant] = {}

    def under(self, rules: Rules) -> Variant:
        if rules not in self._last:
            self._last.clear()
            self._last[rules] = self._fp32.variant(self.config.keeping(rules))
        return self._last[rules]

    def free(self) -> None:
        """Free the cached graph and activations."""
        self._last.clear()
        self.memory.retain(())


class PolicyEvaluator:
    """Evaluates policies for one config on one set of samples."""

    def __init__(self, fp32: Fp32Reference, variants: Variants) -> None:
        self.fp32 = fp32
        self.best: Widening | None = None  # Of the last search, so far.
        self.rejected: set[Rules] = set()  # They are known to fail, perhaps on other samples.
        self._variants = variants
        self._batch_keys = [object() for _ in range(len(fp32.samples.batches) or 1)]
        self._worst_sample = 0
        self._judgements: dict[tuple[Rules, str], Judgement] = {}
        self._errors: dict[Rules, dict[str, float]] = {}

    def judge(self, rules: Rules, limits: Limits) -> Judgement:
        """Evaluate the config under these rules, unless that has been done."""
        key = (rules, repr(limits))
        if key not in self._judgements:
            self._judgements[key] = self._evaluate(rules, limits)
        return self._judgements[key]

    def _evaluate(self, rules: Rules, limits: Limits) -> Judgement:
        fp32 = self.fp32
        variants = self._variants
        variant = variants.under(rules)
        oracle = ReusingOracle(variant.graph, variants.rounding, variants.memory)
        batch_keys = iter(self._batch_keys)
        outputs = fp32.outputs_of(lambda batch: oracle.run(next(batch_keys), batch))
        variants.evaluations += 1
        verdicts = fp32.tally(outputs, fp32.outputs, limits, variant.precision)
        passed = bool(verdicts.passed)
        if worst := verdicts.worst_failed_sample:
            self._worst_sample = fp32.samples.names.index(worst)
        if oracle.first_overflow():
            variants.has_overflowed = True
            passed = passed and not fp32.overflow_matters(
                variant.graph, variants.rounding, outputs, limits, variant.precision
            )
        return Judgement(passed, verdicts)

    def widen(self, base: Rules, wide: Precision, limits: Limits, budget: int, task: str) -> Widening | None:
        """Find few layers to keep in `wide`, beside what `base` keeps. None where no layer could stay narrow."""
        self.best = None
        if not base and base not in self.rejected and self.judge(base, limits).passed:
            return Widening(base, [], wide)
        errors, costs = self._candidates(base, wide, budget)
        lowest_cost = math.inf

        def passes(kept: frozenset[str]) -> bool:
            nonlocal lowest_cost
            advance()
            widening = Widening(base, self._in_order(kept), wide)
            passed = widening.rules not in self.rejected and self.judge(widening.rules, limits).passed
            cost = sum(costs[name] for name in kept)
            if passed and len(kept) < len(errors) and cost < lowest_cost:
                lowest_cost = cost
                self.best = widening
            return passed

        with progress.counting(task, budget) as advance:
            kept = search(errors, costs, passes, budget)
        found = None if kept is None else Widening(base, self._in_order(kept), wide)
        placement = self._variants.under(found.rules).placement if found else None
        self.best = found if placement and placement.precision in placement.precisions.values() else None
        return self.best

    def _in_order(self, names: Iterable[str]) -> list[str]:
        places = {owner(node.name): -at for at, node in enumerate(reversed(self.fp32.graph.as_added))}
        return sorted(names, key=places.__getitem__)

    def _candidates(self, base: Rules, wide: Precision, budget: int) -> tuple[dict[str, float], dict[str, float]]:
        """The error and the cost of each layer that is narrower than `wide`, with the layers that belong to it."""
        variant = self._variants.under(base)
        placement = variant.placement
        assert placement
        counts = self.fp32.model.multiplications(variant)
        if base not in self._errors:
            self._errors[base] = self._errors_at_the_outputs(variant, min(_REACH_RUNS, budget // 2))
        narrower = {placement.precision, placement.precision.unquantized} if wide == FP32 else {placement.precision}
        errors: dict[str, float] = defaultdict(float)
        # Keeping a layer with no weights is nearly free, but a short policy is better than a long one.
        costs: dict[str, float] = defaultdict(lambda: max(1.0, 1e-3 * sum(counts.values())))
        for node in placement.plain.as_added:
            if placement.of(node) in narrower and not placement.plain.is_constant(node):
                name = owner(node.name)
                errors[name] = math.hypot(errors[name], self._errors[base].get(node.name, 0.0))
                costs[name] += counts.get(node, 0)
        return errors, costs

    def _few_rows(self) -> dict[str, Array]:
        """A few rows of the sample that last failed worst. They do for a ranking, unless the others overflow."""
        batch = self.fp32.batch(self._worst_sample)
        has_batch_axis = all(spec.shape[:1] == (-1,) for spec in self.fp32.graph.io.inputs.values())
        if not has_batch_axis or len(set(map(len, batch.values()))) != 1 or self._variants.has_overflowed:
            return batch
        return {name: array[:: math.ceil(len(array) / _REACH_ROWS) or 1] for name, array in batch.items()}

    def _errors_at_the_outputs(self, variant: Variant, runs: int) -> dict[str, float]:
        """How much of each layer's error reaches the outputs. Its own error says little of that."""
        pairing = self.fp32.pairing(variant, self._variants.rounding)
        batch = self._few_rows()
        blames: dict[Node, Blame] = {}
        with progress.counting("ranking layers", len(pairing.groups) + runs) as advance:
            add_blame(blames, pairing, batch, advance)
            own_errors = {node: blame.local.relative for node, blame in blames.items()}
            found = reaches(pairing, own_errors, batch, runs, advance)
        errors = {pairing.as_written(node).name: min(found[node].error, 1e6) for node in blames}
        first_ranked = [pairing.as_written(node) for node, blame in blames.items() if blame.breaks][:1]
        if self._variants.has_overflowed and variant.placement:
            # Keeping the layer that overflows only moves the overflow to the next, so they all come first.
            largest = LARGEST.get(variant.placement.precision.floats.dtype, LARGEST["float16"])
            exact = self.fp32.oracle(self.fp32.graph)
            first_ranked = list(overflowing_layers(exact, self.fp32.batches(), largest)) or first_ranked
        return errors | {node.name: math.inf for node in first_ranked}
