"""What a model's inputs allow of the batches that are made for it."""

from collections.abc import Mapping
from typing import NamedTuple

from tensoracle_cli.declaration import MAX_AXIS, InputShape

MASK = "attention_mask"


class SizeBounds(NamedTuple):
    lowest: int = 1
    highest: int = MAX_AXIS


Inputs = Mapping[str, tuple[SizeBounds, ...]]  # The bounds of each axis of each input.


def bounds_of(inputs: Inputs, axis: int) -> SizeBounds:
    """What all the inputs that have this axis allow."""
    each = [axes[axis] for axes in inputs.values() if axis < len(axes)] or [SizeBounds()]
    return SizeBounds(max(bounds.lowest for bounds in each), min(bounds.highest for bounds in each))


def bounds_within(profile: Mapping[str, InputShape]) -> Inputs:
    return {name: tuple(map(SizeBounds, shape.min, shape.max)) for name, shape in profile.items()}


def takes_pictures(inputs: Inputs) -> bool:
    return any(len(axes) == 4 for axes in inputs.values())
