"""The figures that have limits, as the columns of `optimize`'s table and the axes of its charts."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from tensoracle_cli.cli.reports import task_metrics
from tensoracle_cli.cli.reports.document import figure
from tensoracle_cli.metrics.row_metrics import ROW_METRICS
from tensoracle_cli.metrics.verdict import Verdicts

# The key of each limit on an output -> the key and the title of its figure.
_OF_OUTPUTS = {
    "atol": ("max_absolute_error", "max abs"),
    "rtol": ("max_absolute_error", "max abs"),
    "max_rel_l2": ("relative_l2_error", "rel L2"),
    "min_cosine": ("cosine_similarity", "cosine"),
    **{metric.limit: (metric.figure, metric.title) for metric in ROW_METRICS},
}


class Cell(NamedTuple):
    text: str = "-"
    distance: float | None = None  # From perfect.
    limit: float | None = None  # The distance that its limit allows.


class LimitedFigure(NamedTuple):
    title: str
    axis: str  # The title of its distance from perfect.
    read: Callable[[Verdicts], Cell]


def limited_figures(judged: Sequence[Verdicts]) -> list[LimitedFigure]:
    """With no limit on any figure, the relative L2 error stands in."""
    found = {}
    for verdicts in judged:
        for name, metric in verdicts.metrics.items():
            if metric.bounds:
                found[name] = LimitedFigure(name, f"{name}, from perfect", partial(_read_metric, name))
        for limit in (limit for verdict in verdicts.values() for limit in verdict.limit.given()):
            found[_OF_OUTPUTS[limit][0]] = _of_outputs(limit)
    return list(found.values()) or [_of_outputs("max_rel_l2")]


def _read_metric(name: str, verdicts: Verdicts) -> Cell:
    metric = verdicts.metrics.get(name)
    if metric is None:
        return Cell()
    allowed = [] if metric.perfect is None else [abs(bound - metric.perfect) for bound in metric.bounds.values()]
    return Cell(task_metrics.figure(metric), metric.distance, min(allowed, default=None))


def _of_outputs(limit: str) -> LimitedFigure:
    key, title = _OF_OUTPUTS[limit]
    is_floor = limit.startswith("min_")
    return LimitedFigure(title, f"1 - {title}" if is_floor else title, partial(_read_outputs, key, is_floor))


def _read_outputs(key: str, is_floor: bool, verdicts: Verdicts) -> Cell:
    """The worst figure of the outputs that have a limit on it, or else of all."""
    limited = [each for each in verdicts.values() if any(_OF_OUTPUTS[name][0] == key for name in each.limit.given())]
    values = [getattr(each.comparison, key) for each in limited or verdicts.values()]
    if not values or None in values:
        return Cell()
    # With an rtol, no one line parts the errors that pass from those that fail.
    bounds = [
        bound
        for each in limited
        if not each.limit.rtol
        for name, bound in each.limit.given().items()
        if _OF_OUTPUTS[name][0] == key
    ]
    if is_floor:
        return Cell(f"{min(values):.5g}", max(0, 1 - min(values)), 1 - max(bounds) if bounds else None)
    return Cell(figure(max(values)), max(values), min(bounds, default=None))


class Judged(NamedTuple):
    """One limit with its figure, in words."""

    subject: str  # An output, or nothing for a task metric.
    title: str
    figure: str
    interval: str | None
    limit: str


def judged_limits(verdicts: Verdicts) -> Iterator[Judged]:
    for output, verdict in verdicts.items():
        for name, bound in verdict.limit.given().items():
            key, title = _OF_OUTPUTS[name]
            is_floor = name.startswith("min_")
            shown = _floor_figure if is_floor else figure
            each = verdict.of_worst_sample if verdict.limit.per_sample else None
            ends = None if each else verdict.intervals.get(key)
            side = name if name in ("atol", "rtol") else "at least" if is_floor else "at most"
            limit = f"{side} {bound:.9g}{' in each sample' if verdict.limit.per_sample else ''}"
            value = shown(getattr((each or verdict).comparison, key))
            yield Judged(output, title, value, ends and " to ".join(map(shown, ends)), limit)
    for name, metric in verdicts.metrics.items():
        interval = task_metrics.interval(metric) if metric.interval else None
        yield Judged("", name, task_metrics.figure(metric), interval, task_metrics.limit(metric))


def _floor_figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.6g}"
