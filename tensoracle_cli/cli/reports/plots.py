"""Where the marks of the small plots go. `templates/plot.svg.jinja` draws them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tensoracle_cli.cli.reports.document import Plot, figure

_WIDTH = 520
_HEIGHT = 260
_LEFT = 64
_RIGHT = 24
_TOP = 14
_BOTTOM = 44
_LETTER, _LINE = 7, 14  # The room that text takes.
_DECADES = 9  # An axis shows at most this many. Smaller values sit at its end.


class _Axis(NamedTuple):
    place: Callable[[float], float]
    ticks: list[tuple[float, str]]


def _log_axis(values: Sequence[float], start: float, end: float) -> _Axis:
    powers = [math.log10(value) for value in values if value > 0] or [0.0]
    high = math.floor(max(powers)) + 1
    low = max(math.ceil(min(powers)) - 1, high - _DECADES)

    def place(power: float) -> float:
        return start + (end - start) * (max(power, low) - low) / (high - low)

    ticks = [(place(power), f"1e{power}") for power in range(low, high + 1)]
    return _Axis(lambda value: place(math.log10(value) if value > 0 else low), ticks)


def _linear_axis(values: Sequence[float], start: float, end: float) -> _Axis:
    top = 1.1 * max(values) or 1.0
    unit = 10.0 ** math.floor(math.log10(top / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if top / (unit * factor) <= 5)
    count = math.ceil(top / step)

    def place(value: float) -> float:
        return start + (end - start) * value / (count * step)

    return _Axis(place, [(place(i * step), f"{i * step:g}") for i in range(count + 1)])


class Stroke(NamedTuple):
    x1: float
    y1: float
    x2: float
    y2: float
    kind: str = ""


class Bar(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    tip: str
    tone: str = ""


class Label(NamedTuple):
    x: float
    y: float
    text: str
    anchor: str = "middle"
    upright: bool = False


@dataclass
class Drawing:
    title: str
    width: int
    height: int
    rules: list[Stroke] = field(default_factory=list)
    bars: list[Bar] = field(default_factory=list)
    dots: list[tuple[float, float, str]] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)


def _frame(plot: Plot, x: _Axis, y: _Axis | None, width: int = _WIDTH, height: int = _HEIGHT) -> Drawing:
    drawing = Drawing(plot.title, width, height)
    floor = height - _BOTTOM
    for at, text in x.ticks:
        drawing.rules.append(Stroke(at, _TOP, at, floor))
        drawing.labels.append(Label(at, floor + 16, text))
    if y:
        drawing.rules += [Stroke(_LEFT, at, width - _RIGHT, at) for at, _ in y.ticks]
        drawing.labels += [Label(_LEFT - 6, at + 4, text, "end") for at, text in y.ticks]
    drawing.labels.append(Label((x.ticks[0][0] + x.ticks[-1][0]) / 2, height - 6, plot.x_label))
    drawing.labels.append(Label(-(floor + _TOP) / 2, 12, plot.y_label, upright=True))
    return drawing


def _histogram(plot: Plot) -> Drawing:
    """x is the low edge of a bin that is one octave wide."""
    x = _log_axis([edge for _, low, _ in plot.points for edge in (low, 2 * low)], _LEFT, _WIDTH - _RIGHT)
    y = _linear_axis([count for _, _, count in plot.points], _HEIGHT - _BOTTOM, _TOP)
    drawing = _frame(plot, x, y)
    for _, low, count in plot.points:
        left = x.place(low)
        top = y.place(count)
        tip = f"{count:,.0f} from {figure(low)} to {figure(2 * low)}"
        drawing.bars.append(Bar(left, top, x.place(2 * low) - left - 1, y.place(0) - top, tip))
    return drawing


def _bars(plot: Plot) -> Drawing:
    """A point with an x of 1 is a layer that overflows, whose bar has no figure."""
    left = 380
    width = 860
    pitch = 20
    x = _linear_axis([value for _, _, value in plot.points], left, width - _RIGHT)
    drawing = _frame(plot, x, None, width, _TOP + pitch * len(plot.points) + _BOTTOM)
    for row, (layer, overflows, value) in enumerate(plot.points):
        top = _TOP + row * pitch
        name = f"{layer} (overflows)" if overflows else layer
        tip, tone = (name, "bad") if overflows else (f"{name}: {figure(value)}", "")
        drawing.labels.append(Label(left - 8, top + 13, name if len(name) <= 54 else f"…{name[-53:]}", "end"))
        drawing.bars.append(Bar(left, top + 2, x.place(value) - left, pitch - 5, tip, tone))
    return drawing


def _limits(plot: Plot) -> Drawing:
    """Draw a bar for each limit.

    Each label is above its bar, so that it suits a narrow page. `y_label` names the line at 1, if there is one.
    """
    width = 440
    pitch = 34
    values = [value for _, _, value in plot.points]
    x = _log_axis([*values, *([1.0] if plot.y_label else [])], 16, width - _RIGHT)
    drawing = _frame(plot._replace(y_label=""), x, None, width, _TOP + pitch * len(values) + _BOTTOM + 6)
    for row, (name, failed, value) in enumerate(plot.points):
        top = _TOP + row * pitch
        tip = f"{name}: {figure(value)}"
        drawing.labels.append(Label(20, top + 14, tip if len(tip) <= 60 else f"…{tip[-59:]}", "start"))
        drawing.bars.append(Bar(16, top + 19, x.place(value) - 16, 11, tip, "bad" if failed else ""))
    if plot.y_label:
        drawing.rules.append(Stroke(x.place(1), _TOP, x.place(1), drawing.height - _BOTTOM, "limit"))
        drawing.labels.append(Label(x.place(1), _TOP - 3, plot.y_label))
    return drawing


def _scatter(plot: Plot) -> Drawing:
    x = _linear_axis([across for _, across, _ in plot.points], _LEFT, _WIDTH - _RIGHT)
    y = _log_axis([*(up for _, _, up in plot.points), plot.limit or 0], _HEIGHT - _BOTTOM, _TOP)
    drawing = _frame(plot, x, y)
    drawing.dots = [(x.place(across), y.place(up), plot.tones.get(name, "")) for name, across, up in plot.points]
    taken = [_Box(across - 5, up - 5, across + 5, up + 5) for across, up, _ in drawing.dots]
    if plot.limit:
        level = y.place(plot.limit)
        drawing.rules.append(Stroke(_LEFT, level, _WIDTH - _RIGHT, level, "limit"))
        drawing.labels.append(Label(_LEFT + 4, level - 4, "limit", "start"))
        taken.append(_Box(_LEFT, level - _LINE, _LEFT + 6 * _LETTER, level))
    for (name, _, error), (across, up, _) in zip(plot.points, drawing.dots, strict=True):
        text = name if error else f"{name} (no error)"
        taken.append(box := _room_for(text, across, up, taken))
        edge, anchor = (box.left, "start") if box.left > across else (box.right, "end")
        drawing.labels.append(Label(edge, box.bottom - 2, text, anchor))
        if abs(box.top + _LINE / 2 - up) >= _LINE:
            drawing.rules.append(Stroke(across, up, edge, box.top + _LINE / 2, "leader"))
    return drawing


class _Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    def meets(self, other: "_Box") -> bool:
        return (
            self.left < other.right and other.left < self.right and self.top < other.bottom and other.top < self.bottom
        )


def _room_for(text: str, x: float, y: float, taken: Sequence[_Box]) -> _Box:
    """The free place nearest to a dot, inside the frame. With none, beside the dot."""
    width = _LETTER * len(text)
    tops = (y + (step - 1) * _LINE / 2 for step in sorted(range(-16, 17), key=abs))
    boxes = [_Box(left, top, left + width, top + _LINE) for top in tops for left in (x + 8, x - 8 - width)]
    inside = (
        box for box in boxes if box.left >= _LEFT and box.right <= _WIDTH and 0 <= box.top <= _HEIGHT - _BOTTOM - _LINE
    )
    return next((box for box in inside if not any(map(box.meets, taken))), boxes[0])


def draw(plot: Plot) -> Drawing | None:
    """Lay a plot out. None where no point can be placed."""
    points = [point for point in plot.points if math.isfinite(2 * point[1]) and math.isfinite(point[2])]
    if not points:
        return None
    return {"histogram": _histogram, "bars": _bars, "scatter": _scatter, "limits": _limits}[plot.kind](
        plot._replace(points=points)
    )
