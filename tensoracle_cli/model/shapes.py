"""Each input's profile: from --shape, else from the declaration, else from the samples."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from tensoracle_cli.declaration import InputShape, ValueRange, format_shape, matching
from tensoracle_cli.errors import InputError, listing
from tensoracle_cli.ir.graph import Graph
from tensoracle_cli.samples.samples import Samples


@dataclass
class Shapes:
    profile: dict[str, InputShape] = field(default_factory=dict)
    from_data: dict[str, str] = field(default_factory=dict)
    unknown: list[str] = field(default_factory=list)

    def require_all(self, graph: Graph) -> None:
        for name in self.unknown:
            shape = graph.tensors[graph.inputs[name]].shape
            example = format_shape(max(size, 1) for size in shape)
            raise InputError(
                f"input {name!r} has the dynamic shape {format_shape(shape)}, and nothing says what it may be",
                hint=f"Pass --shape {name}={example} or --shape {name}=MIN:OPT:MAX, or give the recipe a declaration.",
            )


def resolve_shapes(
    graph: Graph, flags: Mapping[str, InputShape], declared: Mapping[str, InputShape], samples: Samples
) -> Shapes:
    inputs = graph.io.inputs
    shapes = Shapes()
    for name in declared.keys() - inputs.keys():
        raise _not_an_input("the declaration", name, inputs)
    flags = _expanded(flags, inputs)
    for name, spec in inputs.items():
        chosen, giver = (flags[name], "--shape") if name in flags else (declared.get(name), "the declaration")
        if chosen is None and -1 not in spec.shape:
            chosen = InputShape.fixed(spec.shape)
        elif chosen is None and samples:
            chosen = samples.span(name, inputs)
            giver = "the data"
            shapes.from_data[name] = str(chosen)
        if chosen is None:
            shapes.unknown.append(name)
            continue
        fits = len(chosen.min) == len(spec.shape) and all(
            size < 0 or size == low == high for size, low, high in zip(spec.shape, chosen.min, chosen.max, strict=True)
        )
        if not fits:
            raise InputError(
                f"{giver} gives {name!r} the shape {chosen}, but the network takes {format_shape(spec.shape)}"
            )
        shapes.profile[name] = chosen
    return shapes


def _expanded(flags: Mapping[str, InputShape], inputs: Collection[str]) -> dict[str, InputShape]:
    """An exact name wins over a glob."""
    found: dict[str, InputShape] = {}
    for pattern in sorted(flags, key=inputs.__contains__):
        if not (names := matching(pattern, inputs)):
            raise _not_an_input("--shape", pattern, inputs)
        # The cache's key holds the flags in no order, so their order must not matter.
        if pattern not in inputs and (
            name := next((n for n in names if found.get(n, flags[pattern]) != flags[pattern] and n not in flags), None)
        ):
            raise InputError(f"two globs of --shape give {name!r} different shapes", hint="Name that input exactly.")
        found |= dict.fromkeys(names, flags[pattern])
    return found


def _not_an_input(giver: str, name: str, inputs: Collection[str]) -> InputError:
    return InputError(f"{giver} names {name!r}, which is not an input", hint=f"The inputs are: {listing(inputs)}.")


def require_shape_inputs(flags: Mapping[str, ValueRange], graph: Graph, deciding: Collection[str]) -> None:
    for name, values in flags.items():
        if name not in deciding:
            raise InputError(
                f"--values names {name!r}, which is not an input that decides a shape",
                hint=f"Those that do: {listing(deciding)}.",
            )
        if (count := math.prod(graph.io.inputs[name].shape)) != len(values.opt):
            raise InputError(f"--values gives {name!r} {len(values.opt)} values at a time, but it contains {count}")


def values_from_data(graph: Graph, names: Collection[str], samples: Samples) -> dict[str, list[int]]:
    """The values of the inputs that decide a shape, from the first sample. Without --values, the plan is for those."""
    if names and not samples:
        name = next(iter(names))
        example = ":".join("x".join([each] * math.prod(graph.io.inputs[name].shape)) for each in ("1", "16", "32"))
        raise InputError(
            f"the values of input {name!r} decide a shape, and nothing says what they may be",
            hint=f"Pass --values {name}=MIN:OPT:MAX, such as {name}={example}.",
        )
    return {name: samples.first_values(name, graph.inputs) for name in names}
