"""The search that `tune` and `optimize` share. Each guess is a Graph from the real passes, evaluated on the oracle."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from tensoracle_cli.arrays import Array
from tensoracle_cli.calibration.search import search
from tensoracle_cli.clock import Clock
from tensoracle_cli.comparison.limits import Limits
from tensoracle_cli.comparison.verdict import Verdict, overall
from tensoracle_cli.dtypes import LARGEST
from tensoracle_cli.ir.graph import Node
from tensoracle_cli.ir.precision import FP32, AnyPrecision, Precision
from tensoracle_cli.model.baseline import Baseline
from tensoracle_cli.model.model import Variant
from tensoracle_cli.oracle.blame import Blame, add_blame
from tensoracle_cli.oracle.overflowing import overflowing_layers
from tensoracle_cli.oracle.reach import reaches
from tensoracle_cli.oracle.reuse import Memory, ReusingOracle
from tensoracle_cli.passes.policy import Rule, owner

Rules = tuple[Rule, ...]
_REACH_RUNS, _REACH_ROWS = 48, 8


def rules_for(kept: Iterable[str], precision: Precision) -> Rules:
    return tuple(Rule(name, precision) for name in kept)


class Trials:
    """Of one precision on one set of samples."""

    def __init__(self, baseline: Baseline, precision: AnyPrecision, rounding: str, clock: Clock) -> None:
        self.baseline, self.precision, self._rounding, self._clock = baseline, precision, rounding, clock
        self.count, self._batch_keys = 0, [object() for _ in range(len(baseline.data.batches) or 1)]
        # Of the last search so far: the layers, and what they are kept in.
        self.best: tuple[list[str], Precision] | None = None
        self._memory, self._worst = Memory(), 0
        self._overflowed: set[Rules] = set()  # The guesses in which a narrow float overflowed.
        self._last: dict[Rules, Variant] = {}
        self._errors: dict[Rules, dict[str, float]] = {}

    def on(self, baseline: Baseline) -> "Trials":
        """On other samples of the same model. The two share one variant, one store of values, and what overflowed."""
        other = Trials(baseline, self.precision, self._rounding, self._clock)
        other._memory, other._last, other._overflowed = self._memory, self._last, self._overflowed
        return other

    def forget(self) -> None:
        """To make room."""
        self._last.clear()
        self._memory.retain(())

    def variant(self, rules: Rules) -> Variant:
        if rules not in self._last:
            self._last.clear()
            self._last[rules] = self.baseline.at(self.precision, self.baseline.model.keeping(rules) if rules else None)
        return self._last[rules]

    def judge(self, rules: Rules, limits: Limits) -> tuple[bool, dict[str, Verdict]]:
        self._clock.check()
        self.count += 1
        baseline, graph, numbers = self.baseline, self.variant(rules).graph, iter(self._batch_keys)
        oracle = ReusingOracle(graph, self._rounding, self._memory)
        outputs = baseline.outputs_of(lambda batch: oracle.run(next(numbers), batch))
        verdicts = baseline.tally(outputs, baseline.exact, limits, self.precision)
        passed = bool(overall(verdict.passed for verdict in verdicts.values()))
        worst = next((each.worst_sample for each in verdicts.values() if each.passed is False), None)
        self._worst = baseline.data.names.index(worst) if worst else self._worst
        if oracle.first_overflow():
            self._overflowed.add(rules)
        if passed and oracle.first_overflow():
            passed = not baseline.overflow_matters(graph, self._rounding, outputs, limits, self.precision)
        return passed, verdicts

    def widen(self, base: Rules, wide: Precision, limits: Limits, budget: int, task: str) -> list[str] | None:
        """Few layers to keep in `wide`, beside what `base` keeps, for a precision that fails as it is."""
        errors, costs = self._candidates(base, wide, budget)
        start, lowest, self.best = self.count, math.inf, None

        def passes(kept: frozenset[str]) -> bool:
            nonlocal lowest
            self._clock.progress(task, min(self.count - start, budget - 1), budget)
            passed = bool(kept or base) and self.judge((*base, *rules_for(sorted(kept), wide)), limits)[0]
            if passed and len(kept) < len(errors) and (cost := sum(costs[name] for name in kept)) < lowest:
                lowest, self.best = cost, (self.in_order(kept), wide)
            return passed

        try:
            kept = search(errors, costs, passes, budget)
        finally:
            self._clock.progress(task, budget, budget)
        placement = None if kept is None else self.variant((*base, *rules_for(kept, wide))).placement
        if kept is None or not (placement and placement.precision in placement.precisions.values()):
            self.best = None
            return None
        return self.in_order(kept)

    def in_order(self, names: Iterable[str]) -> list[str]:
        places = {owner(node.name): -at for at, node in enumerate(reversed(self.baseline.graph.as_added))}
        return sorted(names, key=places.__getitem__)

    def _candidates(self, base: Rules, wide: Precision, budget: int) -> tuple[dict[str, float], dict[str, float]]:
        """The error and the cost of each layer that is narrower than `wide`, with the layers that belong to it."""
        variant = self.variant(base)
        placement, counts = variant.placement, self.baseline.model.multiplications(variant.definition)
        assert placement
        if base not in self._errors:
            self._errors[base] = self._reaching(variant, min(_REACH_RUNS, budget // 2))
        among: Sequence[Precision] = [placement.precision, *[placement.precision.unquantized] * (wide == FP32)]
        errors: dict[str, float] = defaultdict(float)
        # Keeping a layer with no weights is nearly free, but a short policy is better than a long one.
        costs: dict[str, float] = defaultdict(lambda: max(1.0, 1e-3 * sum(counts.values())))
        for node in placement.plain.as_added:
            if placement.of(node) in among and not placement.plain.is_constant(node):
                name = owner(node.name)
                errors[name] = math.hypot(errors[name], self._errors[base].get(node.name, 0.0))
                costs[name] += counts.get(node, 0)
        return errors, costs

    def _few_rows(self) -> dict[str, Array]:
        """Of the sample that last failed worst. They are enough for a ranking, unless the others overflow."""
        batch, specs = self.baseline.batch(self._worst), self.baseline.graph.io.inputs.values()
        is_batched = all(spec.shape[:1] == (-1,) for spec in specs) and len(set(map(len, batch.values()))) == 1
        if not is_batched or self._overflowed:
            return batch
        return {name: array[:: -(-len(array) // _REACH_ROWS) or 1] for name, array in batch.items()}

    def _reaching(self, variant: Variant, runs: int) -> dict[str, float]:
        """A layer's own error says little of what reaches the outputs."""
        pairing, blames, batch = self.baseline.pairing(variant, self._rounding), dict[Node, Blame](), self._few_rows()
        add_blame(blames, pairing, batch, self._clock.check)
        first = next((node for node, blame in blames.items() if blame.breaks), None)
        own = {node: blame.local.relative for node, blame in blames.items()}
        found = reaches(pairing, own, batch, runs, self._clock.check)
        errors = {pairing.as_written(n).name: math.inf if n is first else min(found[n].error, 1e6) for n in blames}
        if self._overflowed and variant.placement:
            # Keeping the layer that overflows only moves the overflow to the next, so they all come first.
            largest = LARGEST.get(variant.placement.precision.floats.dtype, LARGEST["float16"])
            overflowing = overflowing_layers(self.baseline.graph, self.baseline.batches(), largest)
            errors = {name: min(error, 1e6) for name, error in errors.items()} if overflowing else errors
            errors |= {node.name: math.inf for node in overflowing}
        return errors
