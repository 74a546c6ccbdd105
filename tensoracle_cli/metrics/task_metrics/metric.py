"""A figure of what a task cares about. It is taken from whole samples, and not from one output's elements."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tensoracle_cli.arrays import Array
from tensoracle_cli.errors import InputError, listing

Arrays = Mapping[str, Array]
LABELS = "labels"  # The name of a sample's labels among its arrays.


class Sums(NamedTuple):
    """What one sample adds to a figure. `total` is NaN where the outputs give the figure no meaning."""

    total: float
    weight: float  # How many rows, pairs or tokens the total is of.


@dataclass(frozen=True, kw_only=True)
class TaskMetric:
    name: str
    sums: Callable[[Arrays, Arrays, Arrays], Sums]  # From the candidate's outputs, the reference's, and the sample.
    finish: Callable[[Array], Array] = lambda mean: mean  # The figure, from all the totals over all the weights.
    perfect: float | None = None  # The figure of exact outputs. None has it taken from the reference against itself.
    error_power: int = 1  # Its distance from perfect grows as this power of the errors' size.
    nothing_counted: str = "there is nothing to count"  # Why the weights may add up to 0.


def logits_of(metric: str, candidate: Arrays, reference: Arrays) -> tuple[Array, Array]:
    """The output `logits` of each side, or else the only output."""
    if "logits" not in candidate and len(candidate) != 1:
        raise InputError(
            f"{metric} judges the output `logits`, or else the only one, and the outputs are: {listing(candidate)}",
            hint="For another output, write a function and pass it with --metric FILE.py:FUNCTION.",
        )
    name = "logits" if "logits" in candidate else next(iter(candidate))
    if name not in reference:
        raise InputError(f"{metric} needs the output {name!r}, which the reference lacks")
    return candidate[name], reference[name]
