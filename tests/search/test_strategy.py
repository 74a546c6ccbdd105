"""The search's strategy, on recorded times and errors. Nothing is built or run."""

from dataclasses import dataclass, field, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensoracle_cli.ir.precision import Calibration
from tensoracle_cli.model.config import Detour
from tensoracle_cli.quantization.formats import PRECISIONS
from tensoracle_cli.quantization.policy import Rule
from tensoracle_cli.quantization.shares import Shares
from tensoracle_cli.search.standings import SearchSettings, best_of, outcome_of
from tensoracle_cli.search.strategy import next_jobs
from tensoracle_cli.search.trials import Action, HostTime, Status, Trial
from tensoracle_cli.search.variations import PROFILES, Variation

# Each precision's milliseconds, its error as it is and fitted, and its MiB of weights: BERT-base's shape on an H200.
RECORDED = {
    "fp32": (21.0, 1e-6, None, 418),
    "fp16": (2.5, 0.001, None, 209),
    "bf16": (2.52, 0.008, None, 209),
    "int8row-fp16": (2.0, 0.065, 0.039, 128),
    "int8-fp16": (1.6, 0.18, 0.05, 128),
    "fp8-fp16": (2.3, 0.077, 0.054, 128),
    "int4-fp16": (3.4, 0.35, 0.17, 90),
}
SECONDS = {Action.JUDGE: 5, Action.CONFIRM: 10, Action.FIT: 30, Action.WIDEN: 60, Action.TIME: 1}
GPU = SearchSettings(on_gpu=True)
THROUGHPUT = GPU._replace(may_be_host_bound=True)
CPU = SearchSettings(on_gpu=False)


@dataclass
class Replay:
    """Answers each job from the records. Widening a layer halves the error, and costs a tenth of the speed."""

    settings: SearchSettings
    limit: float
    seconds: float = float("inf")
    records: dict = field(default_factory=RECORDED.copy)
    gains: dict = field(default_factory=lambda: {PROFILES: 1.3, "gelu": 1.05, "rows": 1.04, "softmax": 0.9})
    unconfirmable: tuple = ()
    wrong_engines: tuple = ()  # Until they have a way round.
    host: HostTime = field(default_factory=HostTime)
    is_interrupted: bool = False
    log: list = field(default_factory=list)

    def run(self):
        trials = [Trial(PRECISIONS[name], number=at, is_by_passes=True) for at, name in enumerate(self.records)]
        while jobs := next_jobs(trials, self.settings, self.seconds, is_interrupted=self.is_interrupted):
            for job in jobs:
                self.seconds -= SECONDS.get(job.action, 0)
                if self.seconds <= 0 and not job.is_required:
                    break
                self.log.append((job.action, str(job.trial)))
                assert len(self.log) < 500
                trial = replace(job.trial, done=job.trial.done | {job.action}, host=self.host)
                trials[trial.number], *made = self.answer(job, trial, trials)
                trials += [replace(each, number=len(trials) + at) for at, each in enumerate(made)]
        return outcome_of(trials, self.settings)

    def answer(self, job, trial, trials):
        ms, error, fitted, size = self.records[str(trial.precision)]
        error = (fitted if trial.scales else error) / 2 ** len(trial.rules)
        child = Trial(trial.precision, parent=trial.number, is_by_passes=True, scales=trial.scales, rules=trial.rules)
        shares = Shares(quantized=bool(trial.format) * 0.9 ** len(trial.rules))
        if not self.settings.on_gpu:
            trial = replace(trial, estimate=ms / self.records["fp16"][0] * 1.1 ** len(trial.rules))
        match job.action:
            case Action.PREPARE if trial.parent is None and trial.format and not trial.format.scales_of:
                return [replace(trial, needs_scales=trial.format.calibration is Calibration.NEEDED)]
            case Action.DESCRIBE:
                return [replace(trial, shares=shares, weight_bytes=size)]
            case Action.JUDGE | Action.JUDGE_ONE_SAMPLE:
                status = Status.PASSED if error <= self.limit else Status.FAILED
                figures = {"error": error, "misses_by": error / self.limit, "shares": shares, "weight_bytes": size}
                return [replace(trial, status=status, reason=None if error <= self.limit else "it misses", **figures)]
            case Action.CONFIRM if str(trial) in self.unconfirmable:
                return [replace(trial, status=Status.FAILED, reason="its engine is wrong", failure=ValueError())]
            case Action.CONFIRM if str(trial) in self.wrong_engines and not trial.detour:
                return [replace(trial, status=Status.FAILED, reason="its engine is wrong", is_engine_wrong=True)]
            case Action.FIND_DETOUR:
                return [trial, replace(child, detour=Detour(["a"]))]
            case Action.CONFIRM:
                return [replace(trial, status=Status.CONFIRMED, has_margin=error < 0.8 * self.limit)]
            case Action.TIME if trial.changes:
                gain = 1.0
                for change in trial.changes:
                    gain *= self.gains[change.subject]
                reason = None if gain > 1.02 else "it is slower"
                return [replace(trial, gpu_ms=trials[trial.parent].gpu_ms / gain, gain=gain, reason=reason)]
            case Action.TIME:
                return [replace(trial, gpu_ms=ms * 1.1 ** len(trial.rules))]
            case Action.FIT:
                return [trial, replace(child, scales="fitted")]
            case Action.WIDEN:
                count = next((count for count in (1, 2, 3) if error / 2**count <= self.limit), 0)
                return [trial, replace(child, rules=(Rule("a", job.ladder[0][1]),) * count)] if count else [trial]
            case Action.VARY_PROFILES | Action.VARY_LOWERINGS:
                names = [name for name in self.gains if (name == PROFILES) == (job.action is Action.VARY_PROFILES)]
                return [trial, *(replace(child, changes=[Variation(name, name, None)]) for name in names)]
            case Action.COMBINE if len(job.others) > 1:
                return [trial, replace(child, changes=[each.changes[0] for each in job.others])]
        return [trial]

    def did(self, action):
        return [name for each, name in self.log if each is action]


def test_on_a_gpu_it_fits_only_what_could_win_and_gives_the_winner_its_profiles():
    replay = Replay(GPU, 0.07)
    outcome = replay.run()
    assert str(outcome.chosen) == "int8-fp16 with profiles" and outcome.chosen.status is Status.CONFIRMED
    assert replay.did(Action.FIT) == ["int8-fp16"] and not replay.did(Action.WIDEN)
    assert outcome.fp16_ms == 2.5
    assert [each.reason for each in outcome.steps] == ["another is as fast", None]
    assert all(each.reason for each in outcome.candidates if each is not outcome.chosen)


def test_on_a_gpu_every_build_starts_before_anything_is_judged_and_nothing_is_timed_before_that():
    replay = Replay(GPU, 0.07)
    replay.run()
    actions = [action for action, _ in replay.log]
    assert actions[: actions.index(Action.JUDGE_ONE_SAMPLE)].count(Action.PREPARE) == len(RECORDED) + 1
    assert actions.index(Action.JUDGE) < actions.index(Action.TIME)


def test_a_tighter_limit_widens_the_fastest_format():
    replay = Replay(GPU, 0.03)
    chosen = replay.run().chosen
    assert (str(chosen.precision), len(chosen.rules)) == ("int8-fp16", 1)
    assert replay.did(Action.WIDEN) == ["int8row-fp16", "int8-fp16"] and "int4-fp16" not in replay.did(Action.FIT)


def test_when_the_best_is_not_confirmed_the_next_takes_its_place():
    outcome = Replay(GPU, 0.07, unconfirmable=("int8-fp16", "int8-fp16 with profiles")).run()
    assert str(outcome.chosen) == "int8row-fp16 with profiles"
    assert str(Replay(GPU, 0.07, unconfirmable=("int8-fp16 with profiles",)).run().chosen) == "int8-fp16"


def test_a_thorough_search_combines_the_changes_that_gained():
    outcome = Replay(GPU._replace(is_thorough=True), 0.07).run()
    assert {change.subject for change in outcome.chosen.changes} == {"gelu", "rows"}
    assert outcome.chosen.gpu_ms == pytest.approx(1.6 / 1.3 / 1.05 / 1.04)
    assert [each.description for each in outcome.steps if each.reason is None] == [PROFILES, "rows, gelu"]


def test_on_a_cpu_nothing_is_timed_and_only_the_best_is_confirmed():
    replay = Replay(CPU, 0.045)
    chosen = replay.run().chosen
    assert (str(chosen.precision), chosen.scales, len(chosen.rules)) == ("int8-fp16", "fitted", 1)
    assert not replay.did(Action.TIME) and "bf16" not in replay.did(Action.CONFIRM)


def test_on_a_cpu_a_format_that_is_smaller_but_slower_is_not_chosen():
    records = {name: RECORDED[name] for name in ("fp32", "fp16", "int4-fp16")}
    assert str(Replay(CPU, 0.5, records=records).run().chosen) == "fp16"


def test_only_a_gpu_tries_the_plain_form():
    replays = [Replay(GPU, 0.07), Replay(CPU, 0.07)]
    assert all(each.run().chosen for each in replays)
    assert [each.did(Action.TRY_PLAIN_FORM) for each in replays] == [["fp16"], []]


def test_a_wrong_engine_that_could_win_gets_a_way_round():
    replay = Replay(GPU, 0.002, wrong_engines=("fp16",), gains={})
    chosen = replay.run().chosen
    assert str(chosen.precision) == "fp16" and chosen.detour and replay.did(Action.FIND_DETOUR) == ["fp16"]


@pytest.mark.parametrize("settings", [CPU, GPU])
def test_more_time_never_gives_a_worse_result_and_none_at_all_gives_fp32(settings):
    chosen = [Replay(settings._replace(has_deadline=True), 0.045, seconds).run().chosen for seconds in range(0, 400, 7)]
    assert str(chosen[0]) == "fp32" and str(chosen[4].precision) == "fp16" and chosen[-1].format
    costs = [each.gpu_ms if settings.on_gpu else each.estimate for each in chosen]
    assert costs == sorted(costs, reverse=True)


figures = st.tuples(st.floats(0.5, 4), st.floats(0.001, 0.5), st.floats(0.1, 1), st.integers(50, 200))


@given(st.lists(figures, min_size=6, max_size=6), st.floats(0.0005, 0.3), st.booleans(), st.booleans())
def test_any_search_ends_and_no_plan_that_passes_as_it_is_beats_its_choice(found, limit, on_gpu, is_thorough):
    records = {"fp32": RECORDED["fp32"]}
    for name, (ms, error, gain, size) in zip(list(RECORDED)[1:], found, strict=True):
        records[name] = (ms, error, error * gain, size)
    replay = Replay(SearchSettings(on_gpu, is_thorough), limit, records=records)
    outcome = replay.run()
    assert outcome.chosen.error <= limit and outcome.chosen.status is Status.CONFIRMED
    assert not any("stopped" in (each.reason or "") for each in (*outcome.candidates, *outcome.steps))
    passing = [ms for ms, error, *_ in records.values() if error <= limit]
    assert not on_gpu or outcome.chosen.gpu_ms <= 1.05 * min(passing)


@given(st.lists(st.tuples(st.floats(0.5, 2), st.floats(0.01, 0.1)), min_size=1, max_size=6))
def test_no_plan_is_picked_that_is_slower_than_a_more_accurate_one(figures):
    trials = [Trial(PRECISIONS["fp16"], status=Status.PASSED, gpu_ms=ms, error=error) for ms, error in figures]
    chosen = best_of(trials)
    assert not any(each.error < chosen.error and each.gpu_ms <= chosen.gpu_ms for each in trials)
    assert chosen.gpu_ms <= 1.02 * min(ms for ms, _ in figures)


@pytest.mark.parametrize(
    ("host_ms", "limit", "chosen", "built"),
    [
        (2.0, 0.1, "fp16", {"fp16"}),
        (0.1, 0.1, "int8-fp16", RECORDED.keys() - {"fp32"}),
        (6, 0.1, "fp16", {"fp16"}),
        (10, 0.1, "fp16", {"fp16", "fp32"}),
        (30, 0.1, "fp32", {"fp16", "fp32"}),
        (2.0, 1e-5, "fp32", RECORDED.keys()),
    ],
)
def test_for_throughput_only_what_could_make_the_job_as_fast_is_built(host_ms, limit, chosen, built):
    replay = Replay(THROUGHPUT, limit, gains={PROFILES: 1.0}, host=HostTime(host_ms, overlaps=True))
    outcome = replay.run()
    assert str(outcome.chosen.precision) == chosen
    assert [str(each.precision) for each in outcome.candidates] == list(RECORDED)
    assert {name.split()[0] for name in replay.did(Action.PREPARE)} == built
    assert bool(replay.did(Action.TRY_PLAIN_FORM)) == ("int8-fp16" in built)
    assert len(replay.did(Action.CHECK_SAMPLES)) == 1
    assert not any("stopped" in (each.reason or "") for each in outcome.candidates)


@pytest.mark.parametrize("is_interrupted", [False, True])
@pytest.mark.parametrize("unconfirmable", [(), ("fp16",)])
def test_for_throughput_a_search_that_is_stopped_at_any_moment_has_a_result(is_interrupted, unconfirmable):
    settings = THROUGHPUT._replace(has_deadline=not is_interrupted)
    options = {"is_interrupted": is_interrupted, "unconfirmable": unconfirmable, "host": HostTime(2.0, overlaps=True)}
    for seconds in range(40):
        chosen = Replay(settings, 0.1, seconds, **options).run().chosen
        assert chosen.gpu_ms and (str(chosen) == "fp32" or chosen.status is Status.CONFIRMED)


def test_only_a_plan_that_all_others_wait_for_is_built_alone():
    trials = [Trial(PRECISIONS[name], number=at, is_by_passes=True) for at, name in enumerate(RECORDED)]
    assert [(str(job.trial), job.is_alone) for job in next_jobs(trials, THROUGHPUT, 60)] == [("fp16", True)]
    for settings in (GPU, THROUGHPUT._replace(has_deadline=True)):
        assert {job.is_alone for job in next_jobs(trials, settings, 60)} == {False}


def test_the_oracle_predicts_fp16_before_the_search_waits_for_its_engine():
    replay = Replay(THROUGHPUT, 0.1)
    replay.run()
    assert replay.log.index((Action.PREDICT, "fp16")) < replay.log.index((Action.JUDGE, "fp16"))
