"""`tune`: few layers to keep wide so that the limits are met, found on the oracle."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tensoracle_cli.clock import Clock
from tensoracle_cli.comparison.limits import Limits
from tensoracle_cli.comparison.verdict import Verdict
from tensoracle_cli.errors import InputError, UnsupportedError
from tensoracle_cli.files import require_writable, write_whole
from tensoracle_cli.ir.precision import FP32, AnyPrecision, Float, Precision
from tensoracle_cli.model.baseline import Baseline
from tensoracle_cli.model.judging import Judge, Row
from tensoracle_cli.model.model import Model
from tensoracle_cli.model.sample_checks import require_finite_samples, require_limits_can_be_met, split_samples
from tensoracle_cli.model.samples import Data
from tensoracle_cli.model.source import Device, Source, choose_device, oracle_because
from tensoracle_cli.model.trials import Trials, rules_for
from tensoracle_cli.passes.policy import Policy, policy_text

HOLD_OUT_FROM = 3  # Samples.


class HeldOut(NamedTuple):
    """How a policy that was tuned without some samples did on them. If it failed, it was then tuned on all."""

    samples: int
    verdicts: dict[str, Verdict]
    passed: bool


@dataclass(frozen=True)
class Tuned:
    device: Device
    row: Row  # With the policy; where none was found, with nothing kept.
    kept: list[str] | None  # None where nothing meets the limits.
    kept_in: Precision
    policy: Path | None  # None where no file was written.
    trials: int
    held_out: HeldOut | None
    stopped_early: bool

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
    clock: Clock,
) -> Tuned:
    if not limits or not data or precision == FP32:
        raise InputError("tune needs a precision other than fp32, data, and a limit to meet")
    device = choose_device(asked, source.target(), [precision])
    require_writable(path)
    baseline = Baseline(source, data, clock, widens=True)
    baseline.require_usable(limits)
    if not any(limits.of(str(precision), name) for name in baseline.graph.outputs):
        raise UnsupportedError(f"none of the limits applies to {precision}")
    narrow = baseline.at(precision)
    if narrow.placement is None:
        raise InputError(f"{source.recipe.name} places its own types, so there is nothing to tune")
    for warning in narrow.warnings:
        clock.warn(warning)
    require_limits_can_be_met(baseline, limits, [precision])
    require_finite_samples(baseline, limits)
    if device.kind == "gpu":
        narrow.definition.require_runnable_optimum()
    found = _Search(baseline, narrow.placement.precision, limits, rounding, budget, clock)
    if found.best is None:
        row = Row(precision, found.as_it_is, shares=baseline.model.shares(narrow))
        return Tuned(
            Device("cpu", "the CPU oracle"), row, None, FP32, None, found.trials, found.held_out, clock.has_stopped
        )

    kept, kept_in = found.best
    model = baseline.model.keeping(rules_for(kept, kept_in))
    device, row = _confirm(baseline, model, precision, limits, asked, device, rounding)
    if row.passed:
        sums = "" if source.sums is Float.FP32 else f" --accumulate {source.sums}"
        comment = f"Written by `tensoracle tune`. Use it with --precision {precision}{sums} --policy FILE."
        policy = Policy(model.rules, narrow.placement.precision, narrow.definition.made_for)
        write_whole(path, policy_text(policy, comment).encode())
    written = path if row.passed else None
    return Tuned(device, row, kept, kept_in, written, found.trials, found.held_out, clock.has_stopped)


class _Search:
    """With enough samples, a third are held out at first. The policy must pass on all of them in the end."""

    def __init__(
        self, baseline: Baseline, precision: Precision, limits: Limits, rounding: str, budget: int, clock: Clock
    ) -> None:
        self._precision, self._limits, self._budget = precision, limits, budget
        self.best: tuple[list[str], Precision] | None = None
        self.as_it_is: dict[str, Verdict] | None = None
        self.held_out: HeldOut | None = None
        whole = Trials(baseline, precision, rounding, clock)
        seen, held_out = split_samples(baseline)
        used = [whole]
        if held_out and len(baseline.data.batches) >= HOLD_OUT_FROM:
            used += [whole.on(baseline.on_samples(part)) for part in (seen, held_out)]
        with clock.running():
            self._run(*used)
        self.best = self.best or next((each.best for each in used if each.best), None)
        self.trials = sum(each.count for each in used)

    def _run(self, whole: Trials, tuning: Trials | None = None, judging: Trials | None = None) -> None:
        if tuning and judging and (first := self._on(tuning)):
            rules = rules_for(*first)
            passed, verdicts = judging.judge(rules, self._limits)
            self.held_out = HeldOut(len(judging.baseline.data.batches), verdicts, passed)
            if passed and whole.judge(rules, self._limits)[0]:
                self.best = first
                return
        self.best = self._on(whole)

    def _on(self, trials: Trials) -> tuple[list[str], Precision] | None:
        """The float around a format is far faster than fp32, so that is tried first. Only fp32 mends an overflow."""
        floats = dict.fromkeys([self._precision.unquantized if self._precision.format else FP32, FP32])
        passed, self.as_it_is = trials.judge((), self._limits)
        for wide in floats:
            if (kept := [] if passed else trials.widen((), wide, self._limits, self._budget, "tuning")) is not None:
                return kept, wide
        return None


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
