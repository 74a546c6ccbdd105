"""Proving on the oracle that zeros at the end of an axis change no output, and finding the outputs' axes to cut."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tensoracle_cli.arrays import Array, numpy_dtype
from tensoracle_cli.declaration import InputShape, Shape, ValueRange
from tensoracle_cli.dtypes import is_float
from tensoracle_cli.engine.profiles import Padding, Place, padded_to
from tensoracle_cli.errors import InputError
from tensoracle_cli.ir.graph import Graph
from tensoracle_cli.metrics.comparison import compare_outputs
from tensoracle_cli.model.shapes import Shapes, axis_name
from tensoracle_cli.oracle.evaluate import Oracle
from tensoracle_cli.process import progress

_AGREEMENT = 1e-4  # Relative L2: another order of summation in fp32.
# The ranges of the floats in the probes. A maximum sees the zeros only among negative values, and a minimum likewise.
_FLOATS = ((-1.0, 1.0), (-2.0, -1.0), (1.0, 2.0))


class _Probe(NamedTuple):
    size: int
    padded_size: int
    plain: Mapping[str, Array]  # The outputs.
    padded: Mapping[str, Array]


def proved_padding(graph: Graph, shapes: Shapes, values: Mapping[str, ValueRange]) -> Padding:
    """Raises where padding would change an output."""
    oracle = Oracle(graph)
    by_axis: dict[str, list[Place]] = {}
    for place in shapes.padded:
        by_axis.setdefault(axis_name(graph, place), []).append(place)
    outputs: dict[Place, Place] = {}
    for axis, places in by_axis.items():
        with progress.step(f"proving that {axis} may be padded"):
            probes = list(_probes(oracle, shapes, places, values))
        for name in graph.outputs if probes else ():
            outputs |= {(name, at): places[0] for at in _axes_to_cut(axis, name, probes)}
    return Padding(shapes.padded, outputs)


def _probes(
    oracle: Oracle, shapes: Shapes, places: Sequence[Place], values: Mapping[str, ValueRange]
) -> Iterator[_Probe]:
    """Pad up to the smallest and the largest size that the runner would. With no such size there is no probe."""
    name, at = places[0]
    targets = sorted({profile[name].min[at] for profile in shapes.profiles} - {0, 1})
    if not targets:
        return
    sizes = [(1, targets[0]), (targets[0] - 1, targets[0]), (targets[-1] // 2, targets[-1])]
    refusals = []
    for index, (size, target) in enumerate(sizes):
        profile = next(each for each in shapes.profiles if each[name].min[at] == target)
        for floats in _FLOATS if index == 0 else _FLOATS[:1]:
            inputs = _inputs(oracle.graph, _shapes(profile, places, size), floats, values)
            try:
                plain = oracle.run(inputs)
            except InputError as error:  # It is too short for the model, with padding or without.
                refusals.append(error)
                break
            full = _shapes(profile, places, target)
            padded = oracle.run({each: padded_to(array, full[each]) for each, array in inputs.items()})
            yield _Probe(size, target, plain, padded)
    if len(refusals) == len(sizes):
        raise InputError(f"padding cannot be proved, as the model refuses every shorter size: {refusals[-1].message}")


def _shapes(profile: Mapping[str, InputShape], places: Sequence[Place], size: int) -> dict[str, Shape]:
    """The other axes are as small as may be, but above 1, where they might broadcast."""
    found = {}
    for name, shape in profile.items():
        others = [min(max(low, 2), high) for low, high in zip(shape.min, shape.max, strict=True)]
        found[name] = tuple(size if (name, at) in places else other for at, other in enumerate(others))
    return found


def _inputs(
    graph: Graph, shapes: Mapping[str, Shape], floats: tuple[float, float], values: Mapping[str, ValueRange]
) -> dict[str, Array]:
    """Integers are ones, which suit ids and masks alike, and differ from the padding."""
    random = np.random.default_rng(0)
    made = {}
    for name, spec in graph.io.inputs.items():
        array = random.uniform(*floats, shapes[name]) if is_float(spec.dtype) else np.ones(shapes[name])
        if name in values:
            array = np.reshape(values[name].opt, shapes[name])
        made[name] = array.astype(numpy_dtype(spec.dtype))
    return made


def _axes_to_cut(axis: str, name: str, probes: Sequence[_Probe]) -> list[int]:
    first = probes[0]
    changed = [at for at, size in enumerate(first.plain[name].shape) if size != first.padded[name].shape[at]]
    for probe in probes:
        plain = probe.plain[name]
        padded = probe.padded[name]
        if not all((plain.shape[at], padded.shape[at]) == (probe.size, probe.padded_size) for at in changed):
            raise _refusal(axis, name, f"its size follows {axis}, and is not the same")
        kept = padded[tuple(slice(probe.size if at in changed else None) for at in range(padded.ndim))]
        if kept.shape != plain.shape:
            raise _refusal(axis, name, f"its size follows {axis}, and is not the same")
        if not np.isfinite(plain).any() and plain.size:
            raise InputError(f"padding cannot be proved, as the output {name!r} is not finite on generated data")
        if plain.size and not _agree(kept, plain):
            raise _refusal(axis, name, f"its values differ when {probe.size} is padded to {probe.padded_size}")
    return changed


def _agree(padded: Array, plain: Array) -> bool:
    """Where the plain output is not finite, any value will do."""
    figures = compare_outputs(padded, plain, mask=np.isfinite(plain))
    if figures.worst_index is None:
        return True
    return plain.dtype.kind == "f" and figures.relative_l2_error is not None and figures.relative_l2_error <= _AGREEMENT


def _refusal(axis: str, name: str, why: str) -> InputError:
    return InputError(
        f"--pad {axis} would change the output {name!r}: {why}",
        hint="Padding suits a model that masks it, or that treats each position alone. Give the axis a range instead.",
    )
