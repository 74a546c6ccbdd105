"""Choosing among a plan's profiles, and padding a batch up to one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensoracle_cli.arrays import Array
from tensoracle_cli.declaration import InputShape, Shape, format_shape
from tensoracle_cli.errors import InputError

Profile = Mapping[str, InputShape]
Place = tuple[str, int]  # An input or an output, and one of its axes.


@dataclass(frozen=True)
class Padding:
    """Which axes the runner may fill up with zeros, and which it then cuts back."""

    inputs: Sequence[Place] = ()
    outputs: Mapping[Place, Place] = field(default_factory=dict)  # Each with the input's axis whose size it has.

    def __bool__(self) -> bool:
        return bool(self.inputs)

    def to_json(self) -> dict[str, Any]:
        outputs = [[*place, *source] for place, source in self.outputs.items()]
        return {"inputs": list(map(list, self.inputs)), "outputs": outputs}

    @classmethod
    def from_json(cls, data: Mapping[str, Any] | None) -> "Padding":
        if data is None:
            return cls()
        outputs = {(name, at): (source, source_at) for name, at, source, source_at in data["outputs"]}
        return cls([(name, at) for name, at in data["inputs"]], outputs)

    def taken_by(self, profile: Profile) -> dict[str, InputShape]:
        """The shapes that a profile serves once they are padded."""
        found = {}
        for name, shape in profile.items():
            lowest = [min(size, 1) if (name, at) in self.inputs else size for at, size in enumerate(shape.min)]
            found[name] = InputShape.ranged(lowest, shape.opt, shape.max)
        return found

    def padded(self, arrays: Mapping[str, Array], profiles: Sequence[Profile]) -> dict[str, Array]:
        """The arrays, filled up to the least sizes of the first profile that serves them."""
        shapes = {name: array.shape for name, array in arrays.items()}
        profile = profiles[first_fitting(shapes, list(map(self.taken_by, profiles)))]
        return {name: padded_to(array, profile[name].min) for name, array in arrays.items()}

    def cut(self, outputs: Mapping[str, Array], inputs: Mapping[str, Array]) -> dict[str, Array]:
        """The outputs of a padded batch, less the padding. `inputs` are as they were before it."""
        found = dict(outputs)
        for (name, at), (source, source_at) in self.outputs.items():
            if (size := inputs[source].shape[source_at]) < found[name].shape[at]:
                found[name] = found[name].take(np.arange(size), at)
        return found


def padded_to(array: Array, lowest: Shape) -> Array:
    lacking = [(0, max(0, low - size)) for low, size in zip(lowest, array.shape, strict=True)]
    return np.pad(array, lacking) if any(after for _, after in lacking) else array


def first_fitting(shapes: Mapping[str, Shape], profiles: Sequence[Profile]) -> int:
    """The index of the first profile that takes these shapes. Our plans have the tightest first."""
    for index, profile in enumerate(profiles):
        sizes = (zip(profile[name].min, shape, profile[name].max, strict=True) for name, shape in shapes.items())
        if all(low <= size <= high for each in sizes for low, size, high in each):
            return index
    raise no_profile_takes(shapes, profiles)


def no_profile_takes(shapes: Mapping[str, Shape], profiles: Sequence[Profile]) -> InputError:
    given = " ".join(f"{name}={format_shape(shape)}" for name, shape in shapes.items())
    taken = "; ".join(" ".join(f"{name}={shape}" for name, shape in each.items()) for each in profiles)
    return InputError(
        f"no profile of the plan takes {given}",
        hint=f"Its profiles are: {taken}. A plan built with --pad AXIS takes the sizes between them too.",
    )
