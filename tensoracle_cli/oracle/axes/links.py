"""Which axes hold the same positions, because some layer lines them up."""

from collections.abc import Hashable
from typing import NamedTuple

from tensoracle_cli.oracle.axes.factors import (
    DYNAMIC,
    Axis,
    Factor,
    InputAxis,
    constant_axis,
    is_from_constants,
    new_axis,
    same_size,
    size_key,
    static_size,
)


class _Broadcast(NamedTuple):
    """The source of the longest of some dynamic axes, any of which may have size 1."""

    sizes: frozenset[Hashable]


class Links:
    """Groups of sources. Linked axes may still differ in size, as a slice and its whole do."""

    def __init__(self) -> None:
        self._parents: dict[Hashable, Hashable] = {}

    def group(self, source: Hashable) -> Hashable:
        """The source that stands for all that are linked to this one. It is an input's axis if any of them is."""
        while source in self._parents:
            source = self._parents[source]
        return source

    def link(self, first: Axis, second: Axis) -> None:
        if len(first) != len(second):
            return
        for ours, theirs in zip(first, second, strict=True):
            groups = self.group(ours.source), self.group(theirs.source)
            if None in groups or groups[0] == groups[1]:
                continue
            root, other = groups if isinstance(groups[0], InputAxis) else groups[::-1]
            self._parents[other] = root

    def resized(self, axis: Axis, size: int) -> Axis:
        """An axis that is made from another, and may have another size."""
        if is_from_constants(axis) and size != DYNAMIC:
            return constant_axis(size)
        if size != DYNAMIC and size == static_size(axis):
            return axis
        made = new_axis(size)
        self.link(axis, made)
        return made

    def broadcast(self, first: Axis, second: Axis) -> Axis:
        """The axis that two give when a layer broadcasts them against each other."""
        if not first or not second:
            return first or second
        self.link(first, second)
        traced = second if is_from_constants(first) else first
        if same_size(first, second):
            return traced
        size = max(static_size(first), static_size(second))
        if size != DYNAMIC:
            return self.resized(traced, size)
        made = (Factor(_Broadcast(_broadcast_sizes(first) | _broadcast_sizes(second)), DYNAMIC),)
        self.link(first, made)
        self.link(second, made)
        return made


def is_input_size(factor: Factor) -> bool:
    """Whether a dynamic factor has the size of an input's axis, perhaps after broadcasting. A slice of one has not."""
    return isinstance(factor.source, InputAxis | _Broadcast)


def _broadcast_sizes(axis: Axis) -> frozenset[Hashable]:
    source = axis[0].source
    if len(axis) == 1 and isinstance(source, _Broadcast):
        return source.sizes
    return frozenset([size_key(axis)])
