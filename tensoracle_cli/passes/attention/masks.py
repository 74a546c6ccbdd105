"""A mask in a form that a narrow float can hold.

A query that sees no key gives the mean of the values, or zeros where its scores are all -inf and NaN is guarded
against. Left padding makes such rows, so they keep their meaning.
"""

import math
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from tensoracle_cli.arrays import Array
from tensoracle_cli.ir.graph import Graph
from tensoracle_cli.ir.operators import Activation, Binary, Reduction
from tensoracle_cli.ir.rewriter import Builder
from tensoracle_cli.oracle.evaluate import fold
from tensoracle_cli.passes.attention import causality
from tensoracle_cli.passes.attention.pattern import HIDDEN, Chosen, Pattern, chosen_by, scalar

FLOOR = -3e4  # Its softmax weight is exactly 0, and fp16 can hold it.
_SWAMPS = -1e8  # Adding this in fp32 leaves nothing of a score.
_LOWEST = float(np.finfo(np.float32).min)


class Mask(NamedTuple):
    causal: bool = False
    chosen: Chosen | None = None  # What it hides gets FLOOR.
    added: int | None = None  # To the scores. Each row's largest value is 0.
    keeps_query: int | None = None  # For each row: 0 where the scores must be level, and otherwise 1.
    keeps_result: int | None = None  # And 0 where the result must be 0.


def is_causal(graph: Graph, found: Pattern) -> bool:
    chosen, added = _parts(graph, found)
    if chosen and not added and causality.is_causal(graph, chosen.condition, shows=chosen.shows):
        return True
    values, sizes = _constant(graph, chosen, added), graph.tensors[found.first.outputs[0]].shape[-2:]
    if values is None or not ((values == 0) | (values <= HIDDEN)).all():
        return False
    return causality.is_lower_triangle(values == 0, *sizes)


def convert(graph: Graph, found: Pattern, build: Builder, must_add: bool) -> Mask:
    """`must_add`: the attention layer is to take it, and that cannot choose."""
    chosen, added = _parts(graph, found)
    if (values := _constant(graph, chosen, added)) is not None and not values.any():
        return Mask()
    mask = _as_one_sum(build, chosen, added)
    peak = build.reduce("mask_peak", Reduction.MAX, mask, [-1], keep=True)
    may_be_zeroed = found.guarded and (chosen is None or chosen.fill == -math.inf or bool(added))
    keeps_result = _is_above(build, peak, -math.inf) if may_be_zeroed else None
    if chosen and not added and not must_add:
        return Mask(chosen=chosen, keeps_result=keeps_result)
    # A softmax is blind to a shift, and this one brings even a row of -inf to zeros.
    finite = (build.binary("mask", Binary.MAX, part, build.like("lowest", _LOWEST, part)) for part in (mask, peak))
    shifted = build.activation("mask", Activation.CLIP, build.binary("mask", Binary.SUB, *finite), FLOOR, 0.0)
    return Mask(added=shifted, keeps_query=_is_above(build, peak, _SWAMPS), keeps_result=keeps_result)


def _parts(graph: Graph, found: Pattern) -> tuple[Chosen | None, list[int]]:
    """Adding where(c, 0, -inf) is choosing by c."""
    node = graph.producer.get(found.added[0]) if len(found.added) == 1 and not found.chosen else None
    choice = chosen_by(graph, node) if node else None
    if choice and scalar(graph, choice[0]) == 0 and choice[1].fill <= _SWAMPS:
        return choice[1]._replace(condition=_without_true_parts(graph, choice[1].condition)), []
    return found.chosen, found.added


def _without_true_parts(graph: Graph, condition: int) -> int:
    """An exporter widens a mask of keys to every query by an `and` with a constant, which the kernel must then read."""
    node = graph.producer.get(condition)
    for kept, other in (node.reads, node.reads[::-1]) if node and node.operator is Binary.AND else ():
        if other in graph.constants and fold(graph, other).all():
            return kept
    return condition


def _constant(graph: Graph, chosen: Chosen | None, added: list[int]) -> Array | None:
    """What a mask adds to the scores, where no input decides that."""
    if not graph.constants.issuperset((*added, *(chosen[:1] if chosen else ()))):
        return None
    values = sum((fold(graph, tensor) for tensor in added), np.zeros((), np.float32))
    return np.where(fold(graph, chosen.condition) == chosen.shows, values, chosen.fill) if chosen else values


def _as_one_sum(build: Builder, chosen: Chosen | None, added: list[int]) -> int:
    if chosen is None:
        return reduce(partial(build.binary, "mask", Binary.SUM), added)
    zero = build.constant("mask_zero", np.zeros([1] * len(build.shape(chosen.condition))), "float32")
    shown = _as_one_sum(build, None, added) if added else zero
    return choose(build, chosen, shown, chosen.fill if chosen.fill == -math.inf else _LOWEST)


def choose(build: Builder, chosen: Chosen, shown: int, fill: float) -> int:
    hidden = build.like("mask_fill", fill, shown)
    return build.select("mask", chosen.condition, *((shown, hidden) if chosen.shows else (hidden, shown)))


def _is_above(build: Builder, peak: int, bound: float) -> int:
    """1 or 0."""
    test = build.compare("mask_test", Binary.GREATER, peak, build.like("mask_bound", bound, peak))
    return build.select("mask_rows", test, build.like("one", 1, peak), build.like("zero", 0, peak))
