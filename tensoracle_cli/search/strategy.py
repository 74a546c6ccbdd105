"""The search's strategy: a pure function from the trials so far and the time left to the next jobs. It runs nothing.

Each rule gives the jobs that it sees a need for. The first rule that has any wins.
"""

from collections.abc import Callable, Iterator, Sequence

from tensoracle_cli.ir.precision import FP16, FP32
from tensoracle_cli.search.standings import SearchSettings, Standings, could_beat
from tensoracle_cli.search.trials import Action, Job, Status, Trial

_FINALISTS_WITHIN = 1.1  # Of the best time.
Jobs = Iterator[Job]


def next_jobs(
    trials: Sequence[Trial], settings: SearchSettings, seconds_left: float, *, is_interrupted: bool = False
) -> list[Job]:
    """Give the jobs to run next, in order. There are none when the search is over. The first trial is fp32's."""
    if seconds_left <= 0 and not any(each.passed for each in trials):
        settings = settings._replace(has_deadline=True)  # After Ctrl-C too, fp32 is then needed.
    standings = Standings(trials, settings)
    rules = _RULES if seconds_left > 0 else _RULES_AFTER_CTRL_C if is_interrupted else _RULES_AFTER_THE_TIME
    jobs = next((jobs for rule in rules if (jobs := list(rule(standings)))), [])
    return jobs if seconds_left > 0 else [job._replace(is_required=True) for job in jobs]


def _each(action: Action, trials: Sequence[Trial]) -> Jobs:
    return (Job(action, trial) for trial in trials if trial.can(action))


def _first(action: Action, trials: Sequence[Trial]) -> list[Job]:
    return list(_each(action, trials))[:1]


def _confirm(trial: Trial | None) -> Jobs:
    return _each(Action.CONFIRM, [trial] if trial and trial.status is Status.PASSED else [])


def _prepare(now: Standings) -> Jobs:
    """Start every build at once. Those that need no scales can start first."""
    return (job._replace(is_alone=len(now.trials) == 1) for job in _each(Action.PREPARE, now.trials))


def _vary_early(now: Standings) -> Jobs:
    """Start on the profiles of a likely winner, which take long to build: fp16, and whatever was worth a repair."""
    repaired = [each for each in now.trials if each.parent is not None and not each.changes]
    likely = [each for each in (now.current.get(FP16), *repaired) if each and each.passed is not False]
    return _each(Action.VARY_PROFILES, likely if now.settings.on_gpu else [])


def _try_the_plain_form(now: Standings) -> Jobs:
    """Time fp16 with none of our rewrites too, so that no plan is shipped which TensorRT alone would beat."""
    fp16 = [each for each in now.trials if each.precision == FP16 and each.placed and each.parent is None]
    return _each(Action.TRY_PLAIN_FORM, fp16 if now.settings.on_gpu and now.needs_a_faster_plan else [])


def _find_detours(now: Standings) -> Jobs:
    """Look for a way round a wrong engine, where the trial could win."""
    wrong = [each for each in now.current.values() if each.is_engine_wrong and each.placed]
    return _each(Action.FIND_DETOUR, [each for each in wrong if could_beat(each, now.best)])


def _describe(now: Standings) -> Jobs:
    """Lower the trials while their plans are being built."""
    return _each(Action.DESCRIBE, [each for each in now.trials if now.settings.on_gpu and not each.changes])


def _secure_a_result(now: Standings) -> Jobs:
    """Judge fp32 on one sample, so that a timeout still has a result. Against another reference it needs them all."""
    fp32 = now.by_number[0]
    fully = (Action.JUDGE, Action.CONFIRM) if fp32.passed else (Action.JUDGE,)
    needed = (Action.JUDGE_ONE_SAMPLE,) if now.settings.is_fp32_exact else fully
    actions = [action for action in (Action.PREPARE, *needed) if fp32.can(action) and fp32 not in now.spared]
    return (Job(action, fp32, is_required=True) for action in actions[:1])


def _check_samples(now: Standings) -> Jobs:
    return _each(Action.CHECK_SAMPLES, [] if now.has_done(Action.CHECK_SAMPLES) else now.trials[:1])


def _predict(now: Standings) -> Jobs:
    """Run fp16 on the oracle while its plan is being built. Its engine is always held to that, unless it fails."""
    fp16 = now.current.get(FP16)
    return _each(Action.PREDICT, [fp16] if now.settings.on_gpu and fp16 and fp16.passed is None else [])


def _confirm_early(now: Standings) -> Jobs:
    """Confirming takes twice as long as judging, so it waits, unless time may run out or the GPU's builds take long."""
    if now.settings.has_deadline and now.best and now.best.precision != FP32:
        yield from _confirm(now.best)
    elif now.settings.on_gpu:
        yield from _confirm(now.current.get(FP16))


def _judge(now: Standings) -> Jobs:
    """Judge each precision as it is before any is repaired, and each repair as soon as it is made."""
    yield from _first(
        Action.JUDGE, [it for it in now.trials if not (it.needs_scales or it.changes or it.passed is False)]
    )


def _time(now: Standings) -> Jobs:
    """A change for speed is timed only once what it changes has passed."""
    wanted = [
        each for each in now.trials if each.parent is None or not each.changes or now.by_number[each.parent].passed
    ]
    return _each(Action.TIME, wanted if now.settings.on_gpu else [])


def _fit(now: Standings) -> Jobs:
    yield from _each(Action.DROP_FUSED_PAIRS, [it for it in now.trials if it.has_fused_pairs and it.passed is False])
    for trial in now.unfitted():
        # Whether to fit hangs on the best, so that is confirmed first. A float on a CPU stands in no format's way,
        # and on a GPU a faster format that passes spares the best its confirming.
        overtakes = not trial.passed and could_beat(trial, now.best)
        is_in_the_way = not overtakes if now.settings.on_gpu else now.best and now.best.shares.quantized
        if is_in_the_way and (jobs := list(_confirm(now.best))):
            yield from jobs
            return
        if now.why_not_fit(trial) is None:
            yield Job(Action.FIT, trial)
            return


def _confirm_the_best(now: Standings) -> Jobs:
    return _confirm(now.best)


def _widen(now: Standings) -> Jobs:
    """Widen layers to scales by rows, then to the float, then to fp32. Each starts from its own confirmed policy."""
    trial = next((each for each in now.failed() if now.why_not_widen(each) is None), None)
    if trial is None or trial.placed is None:
        return
    wider = list(now.wider_forms(trial.placed))
    if jobs := [job for each in wider for job in _confirm(each)]:
        yield from jobs
        return
    ladder = [(each.rules, each.placed or FP32) for each in wider if each.status is Status.CONFIRMED]
    has_the_float = trial.format and any(precision == trial.placed.unquantized for _, precision in ladder)
    yield Job(Action.WIDEN, trial, ladder=ladder if has_the_float else [*ladder, ((), FP32)])


def _vary_profiles(now: Standings) -> Jobs:
    """Static shapes gain more at one precision than at another, so a thorough search gives them to a rival too."""
    passed = sorted((it for it in now.current.values() if it.passed and it.goal_ms), key=lambda it: it.goal_ms or 0)
    best = [now.best] if now.best and now.best.goal_ms else []
    return _each(Action.VARY_PROFILES, list(dict.fromkeys([*best, *passed[: 2 * now.settings.is_thorough]])))


def _combine(now: Standings) -> Jobs:
    """Try together the changes to one trial that gained alone."""
    for trial in (each for each in now.trials if Action.VARY_LOWERINGS in each.done and each.can(Action.COMBINE)):
        gained = [each for each in now.faster_forms if each.parent == trial.number and each.changes[0].is_lowering]
        yield Job(Action.COMBINE, trial, sorted(gained, key=lambda each: each.gain or 0))


def _judge_faster_forms(now: Standings) -> Jobs:
    """Keep the fastest form that passes on all the samples."""
    forms = sorted((each for each in now.faster_forms if could_beat(each, now.fastest)), key=lambda it: it.goal_ms or 0)
    yield from _first(Action.JUDGE, forms) or _confirm(now.fastest)


def _vary_lowerings(now: Standings) -> Jobs:
    is_due = now.settings.is_thorough and not now.has_done(Action.VARY_LOWERINGS)
    return _each(Action.VARY_LOWERINGS, [now.fastest] if is_due and now.fastest and now.fastest.goal_ms else [])


def _retime_finalists(now: Standings) -> Jobs:
    """Time those that come near the best in turns, with fp16, which gains are stated against."""
    best = now.fastest
    if best and best.goal_ms and not now.has_done(Action.RETIME):
        timed = [each for each in (*now.current.values(), *now.faster_forms) if each.goal_ms and not each.failure]
        near = [each for each in timed if each.passed and (each.goal_ms or 0) <= _FINALISTS_WITHIN * best.goal_ms]
        rivals = {*near, *(each for each in timed if each is now.current.get(FP16))} - {best}
        if rivals:
            yield Job(Action.RETIME, best, sorted(rivals, key=lambda each: each.number))


def _time_the_eligible(now: Standings) -> Jobs:
    return _each(Action.TIME, now.eligible() if now.settings.on_gpu else [])


_RULES: Sequence[Callable[[Standings], Jobs]] = (
    _prepare,
    _vary_early,
    _try_the_plain_form,
    _describe,
    _secure_a_result,
    _check_samples,
    _predict,
    _confirm_early,
    _judge,
    _time,
    _find_detours,
    _fit,
    _confirm_the_best,
    _widen,
    _vary_profiles,
    _combine,
    _judge_faster_forms,
    _vary_lowerings,
    _retime_finalists,
)
_RULES_AFTER_THE_TIME = (_secure_a_result, _time_the_eligible)
_RULES_AFTER_CTRL_C = (_secure_a_result, _confirm_the_best, _time_the_eligible)
