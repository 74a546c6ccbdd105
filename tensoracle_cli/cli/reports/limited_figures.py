"""The figures that have limits, as the columns of `optimize`'s table and the axes of its charts."""

from collections.abc import Callable, Sequence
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
    return Cell(task_metrics.figure(metric), metric.distance) if metric else Cell()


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
    return Cell(f"{min(values):.5g}", max(0, 1 - min(values))) if is_floor else Cell(figure(max(values)), max(values))
