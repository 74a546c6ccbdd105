"""Choosing among a plan's profiles, padding a batch up to one, and cutting the outputs back.

These are pure functions of shapes and masks. An engine applies them in its device buffers, and the oracle in NumPy.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tensoracle_cli.arrays import Array, Stack
from tensoracle_cli.cache.manifest import Manifest
from tensoracle_cli.declaration import EngineIO, InputShape, Shape, format_shape
from tensoracle_cli.errors import InputError
from tensoracle_cli.ir.skipping import POSITIONS, ROWS, TOKENS, Skipping, token_count, token_indices
from tensoracle_cli.metrics.masks import kept_positions
from tensoracle_cli.tensors.convert import conform, require_known_ids

Profile = Mapping[str, InputShape]
Place = tuple[str, int]  # An input or an output, and one of its axes.


@dataclass(frozen=True)
class Padding:
    """Which axes the runner may fill up with zeros, which it then cuts back, and whether the plan skips padding."""

    inputs: Sequence[Place] = ()
    outputs: Mapping[Place, Place] = field(default_factory=dict)  # Each with the input's axis whose size it has.
    skipping: Skipping | None = None
    names: Sequence[str] = ()  # The name of each axis in `inputs`.

    def __bool__(self) -> bool:
        return bool(self.inputs or self.skipping)

    @property
    def pads_rows(self) -> bool:
        return any(axis == 0 for _, axis in self.inputs)

    def to_json(self) -> dict[str, Any]:
        outputs = [[*place, *source] for place, source in self.outputs.items()]
        skipping = {"skipping": asdict(self.skipping)} if self.skipping else {}
        return {"inputs": list(map(list, self.inputs)), "names": list(self.names), "outputs": outputs, **skipping}

    @classmethod
    def from_json(cls, data: Mapping[str, Any] | None) -> "Padding":
        if data is None:
            return cls()
        outputs = {(name, at): (source, source_at) for name, at, source, source_at in data["outputs"]}
        skipping = Skipping(**data["skipping"]) if "skipping" in data else None
        return cls([(name, at) for name, at in data["inputs"]], outputs, skipping, data.get("names", []))

    def taken_by(self, profile: Profile) -> dict[str, InputShape]:
        """The shapes that a profile serves once they are padded."""
        padded = {*self.inputs, (POSITIONS, 0)} if self.skipping else self.inputs
        found = {}
        for name, shape in profile.items():
            lowest = [min(size, 1) if (name, at) in padded else size for at, size in enumerate(shape.min)]
            found[name] = InputShape.ranged(lowest, shape.opt, shape.max)
        return found

    def computed_positions(self, arrays: Mapping[str, Array]) -> Array | None:
        """Where the plan skips padding, true at the positions that it computes. Only the mask is read."""
        if self.skipping is None:
            return None
        name = self.skipping.mask
        return self.skipping.computed(kept_positions(arrays[name], f"the mask {name!r}"))

    def shapes_of(self, shapes: Mapping[str, Shape], computed: Array | None) -> dict[str, Shape]:
        """The sizes that decide which profile serves a batch."""
        return dict(shapes) if computed is None else {**shapes, POSITIONS: (token_count(computed),)}

    def padded_shapes(self, shapes: Mapping[str, Shape], profile: Profile) -> dict[str, Shape]:
        """The shapes of all the plan's inputs, for a batch that this profile serves."""
        first: dict[str, Place] = {}
        for label, (name, at) in zip(self.names, self.inputs, strict=False):  # Padding would hide a difference.
            other, other_at = first.setdefault(label, (name, at))
            if (size := shapes[other][other_at]) != shapes[name][at]:
                raise InputError(f"the axis {label!r} has size {size} in {other!r} but {shapes[name][at]} in {name!r}")
        padded = {name: tuple(map(max, shape, profile[name].min)) for name, shape in shapes.items()}
        return padded | {ROWS: padded[self.skipping.mask]} if self.skipping else padded

    def cut(self, outputs: Mapping[str, Array], inputs: Mapping[str, Shape]) -> dict[str, Array]:
        """Cut the padding off outputs that are on the host."""
        cut = dict(outputs)
        for name in dict.fromkeys(name for name, _ in self.outputs):
            corner = tuple(map(slice, self.cut_shape(name, outputs[name].shape, inputs)))
            cut[name] = np.ascontiguousarray(outputs[name][corner])
        return cut

    def cut_shape(self, output: str, shape: Shape, inputs: Mapping[str, Shape]) -> Shape:
        """The shape of an output less the padding. `inputs` are as they were before it."""
        if not self.outputs:
            return shape
        sources = (self.outputs.get((output, at)) for at in range(len(shape)))
        return tuple(
            inputs[source[0]][source[1]] if source else size for source, size in zip(sources, shape, strict=True)
        )


@dataclass(frozen=True)
class Serving:
    """What a plan takes and gives, and how a batch is made to fit it."""

    io: EngineIO  # The caller's side. The plan may have further inputs, such as a KV cache.
    profile: Profile  # It spans all the shapes that are served.
    profiles: Sequence[Profile]  # The plan's own, the tightest first.
    padding: Padding = field(default_factory=Padding)
    context: int | None = None  # The positions in the KV cache, where the plan is a step of generation.
    id_ranges: Mapping[str, Sequence[int]] = field(default_factory=dict)

    @classmethod
    def of(cls, manifest: Manifest) -> "Serving":
        padding = Padding.from_json(manifest.padding)
        return cls(manifest.io, manifest.profile, manifest.profiles, padding, manifest.context, manifest.id_ranges)

    @cached_property
    def padded_profiles(self) -> list[dict[str, InputShape]]:
        """The shapes that each profile serves once they are padded."""
        return list(map(self.padding.taken_by, self.profiles))

    def conformed(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """Check a caller's arrays, and give them the plan's types. A GPU gives a wrong output for an unknown id."""
        arrays = conform(inputs, self.io.inputs, self.profile)
        require_known_ids(arrays, self.id_ranges)
        return arrays

    def fit(self, shapes: Mapping[str, Shape], among: Sequence[int] = ()) -> tuple[int, dict[str, Shape]]:
        """Give the first profile that serves these shapes, and the shapes that they are padded to."""
        among = among or range(len(self.profiles))
        index = among[first_fitting(shapes, [self.padded_profiles[each] for each in among])]
        return index, self.padding.padded_shapes(shapes, self.profiles[index])


def padded_inputs(arrays: Mapping[str, Array], computed: Array | None, shapes: Mapping[str, Shape]) -> dict[str, Array]:
    """Pad the arrays to these shapes, and add the indices that a plan which skips padding takes.

    A `Stack` is left short. The rows after it keep an earlier call's pictures, which change no other row.
    """
    padded = dict(arrays)
    for name, array in arrays.items():
        if not (isinstance(array, Stack) and array.shape[1:] == shapes[name][1:]):
            padded[name] = np.asarray(padded_to(np.asarray(array), shapes[name]), order="C")
    if computed is None:
        return padded
    return padded | token_indices(padded_to(computed, shapes[ROWS]), *shapes[POSITIONS])


def padded_to(array: Array, lowest: Shape) -> Array:
    shape = tuple(map(max, array.shape, lowest))
    if shape == array.shape:
        return array
    padded = np.zeros(shape, array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded


def first_fitting(shapes: Mapping[str, Shape], profiles: Sequence[Profile]) -> int:
    """The index of the first profile that takes these shapes. Our plans have the tightest first."""
    for index, profile in enumerate(profiles):
        sizes = (zip(profile[name].min, shape, profile[name].max, strict=True) for name, shape in shapes.items())
        if all(low <= size <= high for each in sizes for low, size, high in each):
            return index
    raise no_profile_takes(shapes, profiles)


def no_profile_takes(shapes: Mapping[str, Shape], profiles: Sequence[Profile]) -> InputError:
    labels = {name: TOKENS if name == POSITIONS else name for name in shapes}
    given = " ".join(f"{labels[name]}={format_shape(shape)}" for name, shape in shapes.items())
    taken = "; ".join(" ".join(f"{label}={each[name]}" for name, label in labels.items()) for each in profiles)
    advice = "A plan built with --pad AXIS takes the sizes between them too."
    if POSITIONS in shapes and all(each[POSITIONS].max < shapes[POSITIONS] for each in profiles):
        advice = f"Give --axis {TOKENS} a larger size, or send fewer rows at a time."
    return InputError(f"no profile of the plan takes {given}", hint=f"Its profiles are: {taken}. {advice}")
