"""An axis as a product of factors, each of which remembers where it came from.

A reshape of (batch, length, 64) to (batch * length, 64) gives an axis of two factors, and a later reshape can part
them again. An axis of size 1 has no factor.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

DYNAMIC = -1


class InputAxis(NamedTuple):
    """The source of an input's axis. Axes with one name have one source, since they must have one size."""

    label: str


class Factor(NamedTuple):
    """Dynamic factors with one source have one size. A constant's factors have no source."""

    source: Hashable | None
    size: int


Axis = tuple[Factor, ...]


def constant_axis(size: int) -> Axis:
    return () if size == 1 else (Factor(None, size),)


def new_axis(size: int) -> Axis:
    """An axis that is known to be no other."""
    return () if size == 1 else (Factor(object(), size),)


def static_size(axis: Axis) -> int:
    if any(factor.size == DYNAMIC for factor in axis):
        return DYNAMIC
    return math.prod(factor.size for factor in axis)


def is_from_constants(axis: Axis) -> bool:
    return all(factor.source is None for factor in axis)


def size_key(axis: Axis) -> Hashable:
    """A key that is equal for two axes only if they have one size at every shape of the inputs."""
    static = math.prod(factor.size for factor in axis if factor.size != DYNAMIC)
    dynamic = Counter(factor.source for factor in axis if factor.size == DYNAMIC)
    return static, frozenset(dynamic.items())


def same_size(first: Axis, second: Axis) -> bool:
    return size_key(first) == size_key(second)


def regroup(axes: Sequence[Axis], sizes: Sequence[Axis | None]) -> list[Axis | None]:
    """The axes after a reshape to these sizes. None is a size, or an axis, that is not known."""
    factors = [factor for axis in axes for factor in axis]
    leading = list(_take_in_turn(factors, sizes))
    factors.reverse()
    trailing = [axis[::-1] for axis in _take_in_turn(factors, sizes[len(leading) :][::-1])][::-1]
    between = sizes[len(leading) : len(sizes) - len(trailing)]
    if len(between) == 1:
        return [*leading, tuple(reversed(factors)), *trailing]
    # A number says nothing of where an axis came from.
    known = [None if size and is_from_constants(size) else size for size in between]
    return [*leading, *known, *trailing]


def _take_in_turn(factors: list[Factor], sizes: Sequence[Axis | None]) -> Iterator[Axis]:
    """Take an axis of each size off the front of `factors`, until one cannot be made."""
    for size in sizes:
        axis = None if size is None else _take(factors, size)
        if axis is None:
            return
        yield axis


def _take(factors: list[Factor], size: Axis) -> Axis | None:
    wanted = static_size(size)
    for count in range(len(factors) + 1):
        axis = tuple(factors[:count])
        if same_size(axis, size):
            del factors[:count]
            return axis
    for count, factor in enumerate(factors):
        axis = tuple(factors[:count])
        so_far = static_size(axis)
        if min(wanted, so_far, factor.size) <= 0 or wanted % so_far:
            break
        part = wanted // so_far
        if factor.size % part == 0:
            make = constant_axis if factor.source is None else new_axis
            factors[: count + 1] = make(factor.size // part)
            return axis + make(part)
    return None
