"""Where a search stands: its best trial, which repairs could make another win, and in the end why each has lost.

All of it is pure. Fitting and widening take minutes, so a trial that could not win is spared them.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tensoracle_cli.ir.precision import FP16, FP32, AnyPrecision, Precision
from tensoracle_cli.quantization.formats import FORMATS
from tensoracle_cli.search.trials import Action, Status, Trial

NEARLY = 8.0  # Times the limits. Past this, widening would leave little that is narrow.
FIT_GAIN = 12.0  # The most that fitting divides an error by, unless it smooths the inputs too.
FAR_OUT = "it misses the limits by far"
SAME_SPEED = 1.02
# The GPU's time over the host's, below which no format is tried. A model that small has narrow matmuls, on which
# a format gains a tenth or so. The whole job would then gain less than its own noise.
_GPU_BOUND = 2.0
_HOST_BOUND = "it was not built, as in fp16 the host sets the pace as much as the GPU does. -p tries it anyway"
# fp32's GPU time over fp16's, on full batches. It has no tensor cores: even a model as small as MiniLM takes 4.5 times.
_FP32_AS_A_RULE = 4.0
_FP32_IS_SLOWER = "it was not built, as fp16 passes, and fp32 is likely to slow the job. -p fp32 times it anyway"
_STOPPED = "the search was stopped before it was judged"


def best_of(trials: Iterable[Trial]) -> Trial | None:
    """Pick the fastest that passed, or the most accurate of those as fast.

    With no times it goes by the estimates, and a format that the user has named comes before any float.
    """
    passing = [each for each in trials if each.passed]
    if any(each.goal_ms for each in passing):
        passing = [each for each in passing if each.goal_ms]
    else:
        passing = [each for each in passing if each.is_named_format] or passing
    least = min(map(_cost, passing), default=0)
    fastest = (each for each in passing if _cost(each) <= SAME_SPEED * least)
    return min(fastest, key=lambda each: math.inf if each.error is None else each.error, default=None)


def _cost(trial: Trial) -> float:
    """Give a trial's time, or else its estimate. A network with types of its own has only the size of its weights."""
    return trial.goal_ms or trial.estimate or trial.weight_bytes


def could_beat(trial: Trial, best: Trial | None) -> bool:
    """Whether a trial would be clearly better than the best, if it passed. One of unknown speed might."""
    if best is None or not _cost(trial) or bool(trial.goal_ms) != bool(best.goal_ms):
        return True
    if not trial.goal_ms and trial.is_named_format != best.is_named_format:
        return trial.is_named_format
    return SAME_SPEED * _cost(trial) < _cost(best)


def why_no_better(trial: Trial, best: Trial) -> str:
    if trial.goal_ms and best.goal_ms:
        return f"it takes {trial.goal_ms / best.goal_ms:.2f} times as long as {best.precision}"
    return f"it is unlikely to be faster than {best.precision}"


def why_not_chosen(trial: Trial, chosen: Trial) -> str:
    """Say why a trial that passed has lost."""
    if not trial.goal_ms and chosen.is_named_format and not trial.is_named_format:
        return f"within the limits, but {chosen.precision} was asked for"
    ratio = _cost(trial) / _cost(chosen) if _cost(chosen) and bool(trial.goal_ms) == bool(chosen.goal_ms) else 1
    if ratio <= SAME_SPEED:
        return "it is no faster, and its outputs are further from the reference's"
    if trial.goal_ms:
        return f"it takes {ratio:.2f} times as long"
    if trial.estimate:
        return f"it passes, but is estimated to take {ratio:.2f} times as long"
    return f"it passes, but its weights are {ratio:.1f} times the size"


class SearchSettings(NamedTuple):
    on_gpu: bool
    is_thorough: bool = False
    has_deadline: bool = False
    is_fp32_exact: bool = True  # It is the reference, and no original or stored outputs are.
    may_be_host_bound: bool = False  # The goal is throughput, and the user has asked for no precisions or more effort.


class Standings:
    def __init__(self, trials: Sequence[Trial], settings: SearchSettings) -> None:
        self.by_number = trials
        self.needs_a_faster_plan, needs_fp32 = _needs_of_the_job(trials, settings)
        # The precisions that wait for fp16, or that its times have ruled out. Their profiles are slow to compile.
        needed: dict[AnyPrecision, bool] = {FP32: needs_fp32, FP16: True}
        self.spared = [it for it in trials if not (it.done or needed.get(it.precision, self.needs_a_faster_plan))]
        self.trials = [each for each in trials if each not in self.spared]
        self.settings = settings
        # Each precision's latest trial that has passed, or else that has been judged, with no changes for speed.
        self.current: dict[AnyPrecision, Trial] = {}
        for trial in self.trials:
            earlier = self.current.get(trial.precision)
            if not trial.changes and (earlier is None or _standing(trial) >= _standing(earlier)):
                self.current[trial.precision] = trial
        self.best = best_of(self.current.values())
        self.faster_forms = [each for each in trials if each.changes and each.gain and each.reason is None]
        self.fastest = best_of([*self.current.values(), *self.faster_forms])
        self._tries_all = settings.is_thorough and not settings.on_gpu

    def has_done(self, action: Action) -> bool:
        return any(action in each.done for each in self.trials)

    def unfitted(self) -> list[Trial]:
        """List the trials that have codes to fit, the fastest first."""
        waiting = [each for each in self.current.values() if each.can(Action.FIT) and not each.scales]
        return sorted((each for each in waiting if each.format and each.format.codes), key=lambda it: it.goal_ms or 0)

    def why_not_fit(self, trial: Trial) -> str | None:
        """Fitting costs no speed, so a trial that could win goes without it only where it has room to spare."""
        assert trial.format
        is_cheap = not self.settings.on_gpu and any(each.scales and each.format is trial.format for each in self.trials)
        if trial.passed and not self._tries_all and (trial is not self.best or trial.has_margin):
            return "it passes as it is"
        if not (trial.passed or is_cheap or self._tries_all) and (why := self._why_it_cannot_win(trial, "fitted")):
            return why
        is_too_far = self._misses_by(trial, FIT_GAIN * NEARLY)
        return FAR_OUT if is_too_far and not trial.format.smooths else None

    def failed(self) -> list[Trial]:
        """List the trials that have failed, and that could be widened."""
        failed = [each for each in self.current.values() if each.status is Status.FAILED and each.can(Action.WIDEN)]
        is_fitted = (each.scales or not (each.format and each.format.codes) for each in failed)
        return [
            each for each, fitted in zip(failed, is_fitted, strict=True) if fitted and each.placed and not each.rules
        ]

    def why_not_widen(self, trial: Trial) -> str | None:
        if self._misses_by(trial, NEARLY):
            return FAR_OUT
        if self._tries_all:
            return None
        return None if self._is_needed(trial) else self._why_it_cannot_win(trial, "widened")

    def wider_forms(self, precision: Precision) -> Iterator[Trial]:
        """Give the trials of what a format's layers may be widened to: scales by rows, and then the float."""
        wider = (*_by_rows(precision), precision.unquantized) if precision.format else ()
        return (self.current[each] for each in wider if each in self.current)

    def _misses_by(self, trial: Trial, factor: float) -> bool:
        """Whether its format errs by this many times the limits. The float around it may be at fault instead."""
        around = self.current.get(trial.placed.unquantized) if trial.placed else None
        return bool(around and around.passed and not around.rules) and trial.misses_by >= factor

    def _is_needed(self, trial: Trial) -> bool:
        """Whether to widen a float that is no faster than the best: for its accuracy, or for a format on top of it."""
        if trial.format:
            return False
        if trial.precision == FP16 and not self.settings.on_gpu and not (self.best and self.best.shares.quantized):
            return True
        on_top = (each for each in self.failed() if each.scales and each.placed)
        return any(
            it.placed and it.placed.unquantized == trial.precision and could_beat(it, self.best) for it in on_top
        )

    def _why_it_cannot_win(self, trial: Trial, repaired: str) -> str | None:
        if self.best is None or could_beat(trial, self.best):
            return None
        why = why_no_better(trial, self.best)
        return (
            f"it was not judged, as {why}"
            if trial.passed is None
            else f"{trial.reason}, and was not {repaired}, as {why}"
        )

    def eligible(self) -> list[Trial]:
        """List the trials that may be chosen. fp32 needs no confirming, where it is the reference."""
        passed = [each for each in (*self.current.values(), *self.faster_forms) if each.passed]
        return [
            each
            for each in passed
            if each.status is Status.CONFIRMED or (each.precision == FP32 and self.settings.is_fp32_exact)
        ]


def _needs_of_the_job(trials: Sequence[Trial], settings: SearchSettings) -> tuple[bool, bool]:
    """Tell whether a plan that is faster than fp16 could gain, and whether fp32 could win. fp16's times decide.

    The first gains only where the GPU sets the pace, and fp32 is as fast only where the host does.
    """
    fp16 = next((each for each in trials if each.precision == FP16), None)
    if not settings.may_be_host_bound or fp16 is None or fp16.failure or fp16.passed is False:
        return True, True
    if not fp16.gpu_ms:
        return False, settings.has_deadline
    could_fp32_tie = _FP32_AS_A_RULE * fp16.gpu_ms <= SAME_SPEED * fp16.host.ms
    return fp16.gpu_ms > _GPU_BOUND * fp16.host.ms, could_fp32_tie or settings.has_deadline


def _standing(trial: Trial) -> int:
    return 2 if trial.passed else 1 if trial.passed is False or trial.failure else 0


def _by_rows(precision: Precision) -> list[Precision]:
    """List the precisions that have this one's codes, with scales by rows."""
    name = precision.format and precision.format.name
    return [Precision(each, precision.floats) for each in FORMATS if name and each.scales_of == name]


class SearchOutcome(NamedTuple):
    chosen: Trial | None = None
    candidates: Sequence[Trial] = ()  # One for each precision. Each but the chosen has a reason.
    steps: Sequence[Trial] = ()  # The changes for speed that were timed. Those that the choice has have no reason.
    fp16_ms: float | None = None  # With no changes for speed. Gains are stated against it.


def outcome_of(trials: Sequence[Trial], settings: SearchSettings) -> SearchOutcome:
    now = Standings(trials, settings)
    eligible = now.eligible()
    chosen = best_of(eligible)
    if chosen is None and (failure := trials[0].failure):
        failure.message = f"nothing has passed, and fp32 could not be judged: {failure.message}"
        raise failure

    def explained(trial: Trial) -> Trial:
        if chosen and chosen.precision == trial.precision:
            return chosen
        could_have_won = (settings.on_gpu and trial.goal_ms is None) or best_of([*eligible, trial]) is trial
        if trial.passed and trial not in eligible and could_have_won:
            return replace(trial, status=Status.UNJUDGED, reason=f"{_STOPPED} on all the samples")
        if trial.passed:
            return replace(trial, reason=why_not_chosen(trial, chosen) if chosen else None)
        spared = now.why_not_fit(trial) if trial in now.unfitted() else None
        spared = now.why_not_widen(trial) if trial in now.failed() else spared
        return replace(trial, reason=spared or trial.reason or _STOPPED)

    kept = set()
    ancestor = chosen
    while ancestor:
        kept.add(ancestor)
        ancestor = None if ancestor.parent is None else trials[ancestor.parent]
    tried = [each for each in trials if each.changes and (each.gain or each.failure)]
    steps = [each if each in kept else replace(each, reason=each.reason or _why_not_kept(each, now)) for each in tried]
    fp16 = now.current.get(FP16)
    candidates = list(map(explained, now.current.values()))
    for each in now.spared:
        why = _FP32_IS_SLOWER if each.precision == FP32 else _HOST_BOUND
        is_ruled_out = fp16 and fp16.status is Status.CONFIRMED and fp16.gpu_ms
        candidates.insert(each.number, replace(each, reason=why if is_ruled_out else _STOPPED))
    return SearchOutcome(chosen, candidates, steps, fp16.goal_ms if fp16 else None)


def _why_not_kept(trial: Trial, now: Standings) -> str:
    is_fastest = all((trial.goal_ms or 0) < (each.goal_ms or 0) for each in now.eligible())
    return _STOPPED if is_fastest and Action.CONFIRM not in trial.done else "another is as fast"
