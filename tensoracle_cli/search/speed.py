"""The search for speed, once a precision has passed: profiles first, and then lowerings and kinds of layer."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce

from tensoracle_cli.errors import TensoracleError
from tensoracle_cli.ir.precision import AnyPrecision
from tensoracle_cli.plans.prebuilding import Prebuilder
from tensoracle_cli.process import progress
from tensoracle_cli.search.candidates import Candidate
from tensoracle_cli.search.changes import Change, kind_changes, lowering_changes
from tensoracle_cli.search.examining import Examiner

_NOISE = 0.02  # A smaller gain is none, however steady the times are.
_ROUNDS = 3


@dataclass(eq=False)
class Trial:
    """One step of the search: a candidate with some changes."""

    changes: Sequence[Change]
    candidate: Candidate
    gain: float | None = None  # Over the best before this step.
    is_kept: bool = False
    reason: str | None = "the search was stopped before it was timed"  # Why it was not kept.

    @property
    def precision(self) -> AnyPrecision:
        return self.candidate.precision

    @property
    def description(self) -> str:
        return ", ".join(change.description for change in self.changes)


class SpeedSearch:
    def __init__(self, examiner: Examiner, prebuilder: Prebuilder, best: Candidate) -> None:
        self.best = best  # Only a faster one that has been confirmed takes its place.
        self.trials: list[Trial] = []
        self._examiner = examiner
        self._prebuilder = prebuilder

    def try_profiles(self, changes: Sequence[Change], bases: Sequence[Candidate]) -> None:
        self._keep_the_fastest(self._faster(profile_trials(bases, changes)))

    def try_lowerings(self) -> None:
        """Each change is timed alone. Those that gain are then timed together."""
        variant = self._examiner.variant(self.best)
        if variant.placement is None:
            return
        changes = [*lowering_changes(variant.definition.graph, self.best.config), *kind_changes(variant)]
        faster = self._faster([_trial(self.best, [change]) for change in changes])
        by_subject = {trial.changes[0].subject: trial.changes[0] for trial in reversed(faster)}
        if len(by_subject) > 1:
            faster += self._faster([_trial(self.best, list(by_subject.values()))])
        self._keep_the_fastest(faster)

    def _faster(self, trials: Sequence[Trial]) -> list[Trial]:
        """Build them side by side, and time each in turns with the best. Gives those that gain, the fastest first."""
        self.trials += trials
        prebuild(self._examiner, self._prebuilder, trials)
        self._prebuilder.wait()
        for trial in progress.counted("changes to time", trials, len(trials)):
            with self._trying(trial, "timing"):
                self._time(trial)
        return sorted((trial for trial in trials if trial.reason is None), key=lambda trial: -(trial.gain or 0))

    def _time(self, trial: Trial) -> None:
        examiner = self._examiner
        if examiner.plan(trial.candidate).entry.manifest.key == examiner.plan(self.best).entry.manifest.key:
            self.trials.remove(trial)  # It has changed nothing in this graph.
            return
        before, after = examiner.times([self.best, trial.candidate], _ROUNDS)
        trial.candidate.gpu_ms = statistics.median(after)
        trial.gain = statistics.median(before) / trial.candidate.gpu_ms
        is_beyond_noise = trial.gain > 1 + _NOISE and max(after) < min(before)
        trial.reason = None if is_beyond_noise else "it is slower" if trial.gain < 1 - _NOISE else "it is no faster"

    def _keep_the_fastest(self, faster: Sequence[Trial]) -> None:
        """Of those that are confirmed, as any candidate is."""
        for trial in faster:
            trial.reason = "another is faster"
        for trial in sorted(faster, key=lambda trial: -(trial.gain or 0)):
            candidate = trial.candidate
            trial.reason = "the search was stopped before it was judged"
            with self._trying(trial, "confirming"), self._examiner.loaded(candidate):
                self._examiner.judge(candidate)
                if candidate.passed:
                    self._examiner.confirm(candidate)
                trial.reason = candidate.reason
            if candidate.is_confirmed:
                trial.is_kept = True
                self.best = candidate
                return

    @contextmanager
    def _trying(self, trial: Trial, doing: str) -> Iterator[None]:
        """An error in the block costs only this trial, and so does a crash."""
        try:
            with progress.step(f"{doing} {_name(trial)}"), progress.part(_name(trial)):
                yield
        except TensoracleError as error:
            trial.reason = error.message


def profile_trials(bases: Sequence[Candidate], changes: Sequence[Change]) -> list[Trial]:
    return [_trial(base, [change]) for base in dict.fromkeys(bases) for change in changes]


def prebuild(examiner: Examiner, prebuilder: Prebuilder, trials: Sequence[Trial]) -> None:
    for trial in trials:
        if not examiner.known.plan(trial.candidate.config):
            prebuilder.submit(_name(trial), trial.candidate.config, examiner.traffic)


def _name(trial: Trial) -> str:
    return f"{trial.precision} with {trial.description}"


def _trial(base: Candidate, changes: Sequence[Change]) -> Trial:
    config = reduce(lambda config, change: change.apply(config), changes, base.config)
    return Trial(changes, Candidate(base.precision, config, base.scales, base.rules, base.error_unwidened))
