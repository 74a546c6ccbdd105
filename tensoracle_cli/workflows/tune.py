"""`tune`: few layers to keep wide so that the limits hold, found on the oracle."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tensoracle_cli.calibration.search import Trial, search
from tensoracle_cli.comparison.limits import Limits
from tensoracle_cli.comparison.verdict import Verdict, overall
from tensoracle_cli.errors import InputError, UnsupportedError
from tensoracle_cli.events import Listener
from tensoracle_cli.files import require_writable, write_whole
from tensoracle_cli.ir.graph import Node
from tensoracle_cli.ir.precision import FP32, AnyPrecision, Float, Precision
from tensoracle_cli.model.baseline import Baseline
from tensoracle_cli.model.judging import Judge, Row
from tensoracle_cli.model.model import Model, Variant
from tensoracle_cli.model.samples import Data
from tensoracle_cli.model.source import Device, Source, choose_device, oracle_because
from tensoracle_cli.oracle.blame import Blame, add_blame
from tensoracle_cli.oracle.evaluate import Oracle
from tensoracle_cli.passes.policy import Policy, Rule, owner, policy_text


@dataclass(frozen=True)
class Tuned:
    device: Device
    row: Row  # With the policy; where none was found, with nothing kept.
    kept: list[str] | None  # None where nothing meets the limits.
    kept_in: Precision
    policy: Path | None  # None where no file was written.
    trials: int

    @property
    def passed(self) -> bool:
        return self.policy is not None


def tune(
    source: Source,
    precision: AnyPrecision,
    data: Data,
    limits: Limits,
    path: Path,
    asked: str,
    rounding: str,
    budget: int,
    listener: Listener,
) -> Tuned:
    if not limits or not data or precision == FP32:
        raise InputError("tune needs a precision other than fp32, data, and a limit to meet")
    device = choose_device(asked, source.target(), [precision])
    require_writable(path)
    baseline = Baseline(source, data, listener, widens=True)
    baseline.require_usable(limits)
    if not any(limits.of(str(precision), name) for name in baseline.graph.outputs):
        raise UnsupportedError(f"none of the limits applies to {precision}")
    narrow = baseline.at(precision)
    if narrow.placement is None:
        raise InputError(f"{source.recipe.name} places its own types, so there is nothing to tune")
    for warning in narrow.warnings:
        listener.warn(warning)
    trials = _Trials(baseline, narrow, limits, rounding, budget)
    kept, kept_in = trials.search()
    if kept is None:
        row = Row(precision, trials.verdicts[frozenset()], shares=baseline.model.shares(narrow))
        return Tuned(Device("cpu", "the CPU oracle"), row, None, kept_in, None, len(trials.verdicts))

    kept.sort(key=[owner(node.name) for node in baseline.graph.as_added].index)
    model = baseline.model.holding(_rules(kept, kept_in))
    device, row = _confirm(baseline, model, precision, limits, asked, device, rounding)
    if row.passed:
        sums = "" if source.sums is Float.FP32 else f" --accumulate {source.sums}"
        comment = f"Written by `tensoracle tune`. Use it with --precision {precision}{sums} --policy FILE."
        policy = Policy(model.rules, narrow.placement.precision, narrow.definition.made_for)
        write_whole(path, policy_text(policy, comment).encode())
    return Tuned(device, row, kept, kept_in, path if row.passed else None, len(trials.verdicts))


def _confirm(
    baseline: Baseline, model: Model, precision: AnyPrecision, limits: Limits, asked: str, device: Device, rounding: str
) -> tuple[Device, Row]:
    judge = Judge(baseline, device, None, limits, rounding)
    row = judge.row(model, precision, required=True)
    if isinstance(row.error, UnsupportedError) and device.kind == "gpu" and asked != "gpu":
        return _confirm(baseline, model, precision, limits, asked, oracle_because(row.error), rounding)
    if row.error:
        raise row.error
    if fp32 := judge.faulty_fp32():
        if fp32.error:
            raise fp32.error
        row.defects += fp32.defects
    return device, row


def _rules(kept: Iterable[str], precision: Precision) -> tuple[Rule, ...]:
    return tuple(Rule(name, precision) for name in kept)


class _Trials:
    """Each guess is a Graph from the real passes, evaluated on the oracle."""

    def __init__(self, baseline: Baseline, narrow: Variant, limits: Limits, rounding: str, budget: int) -> None:
        assert narrow.placement
        self._baseline, self._narrow, self._placement = baseline, narrow, narrow.placement
        self._limits, self._rounding, self._budget = limits, rounding, budget
        self.verdicts: dict[frozenset[Rule], dict[str, Verdict]] = {}

    def search(self) -> tuple[list[str] | None, Precision]:
        """The float around a format is far faster than fp32, so that is tried first. Only fp32 mends an overflow."""
        precision = self._placement.precision
        local = self._own_errors()
        for wide in dict.fromkeys([precision.unquantized if precision.format else FP32, FP32]):
            errors, costs = self._candidates(local, {precision, precision.unquantized} - {wide})
            kept = search(errors, costs, partial(self._attempt, wide), self._budget)
            if kept is not None and (not kept or self._leaves_some(_rules(kept, wide))):
                break
            kept = None
        self._baseline.listener.progress("tuning", self._budget, self._budget)
        return kept, wide

    def _own_errors(self) -> dict[str, float]:
        """On the first batch."""
        pairing, blames = self._baseline.pairing(self._narrow, self._rounding), dict[Node, Blame]()
        add_blame(blames, pairing, self._baseline.batch(0))
        first = next((node for node, blame in blames.items() if blame.breaks), None)
        return {
            pairing.as_written(node).name: math.inf if node is first else blame.local.relative
            for node, blame in blames.items()
        }

    def _leaves_some(self, rules: tuple[Rule, ...]) -> bool:
        placement = self._baseline.model.holding(rules).at(self._narrow.precision).placement
        return bool(placement and placement.precision in placement.precisions.values())

    def _candidates(self, local: dict[str, float], among: set[Precision]) -> tuple[dict[str, float], dict[str, float]]:
        """The error and the cost of each narrow layer, counted together with the layers that belong to it."""
        counts = self._baseline.model.multiplications(self._narrow.definition)
        errors: dict[str, float] = defaultdict(float)
        # Keeping a layer with no weights is nearly free, but a short policy is better than a long one.
        costs: dict[str, float] = defaultdict(lambda: max(1.0, 1e-3 * sum(counts.values())))
        for node in self._placement.plain.as_added:
            if self._placement.of(node) in among - {FP32}:
                errors[owner(node.name)] = math.hypot(errors[owner(node.name)], local.get(node.name, 0.0))
                costs[owner(node.name)] += counts.get(node, 0)
        return errors, costs

    def _attempt(self, wide: Precision, kept: frozenset[str]) -> Trial:
        baseline, precision, rules = self._baseline, self._narrow.precision, _rules(kept, wide)
        baseline.listener.progress("tuning", min(len(self.verdicts), self._budget - 1), self._budget)
        graph = baseline.model.holding(rules).at(precision).graph
        oracle = Oracle(graph, self._rounding)
        outputs = baseline.evaluate(oracle)
        verdicts = self.verdicts[frozenset(rules)] = baseline.tally(outputs, baseline.exact, self._limits, precision)
        errors = [verdict.comparison.relative_l2_error for verdict in verdicts.values() if verdict.limit]
        passed = overall(verdict.passed for verdict in verdicts.values())
        if passed and oracle.first_overflow():
            passed = not baseline.overflow_matters(graph, self._rounding, outputs)
        return Trial(bool(passed), sum(math.inf if error is None else error**2 for error in errors))
