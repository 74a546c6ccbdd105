"""Proving on the oracle that zeros at the end of an axis change no output, and that a batch's rows are independent."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tensoracle_cli.arrays import Array
from tensoracle_cli.declaration import MAX_AXIS, InputShape, Shape, ValueRange
from tensoracle_cli.engine.profiles import Padding, Place, padded_to
from tensoracle_cli.errors import InputError, TensoracleError
from tensoracle_cli.ir.graph import Graph
from tensoracle_cli.model.proofs.probes import Proofs, agree, backend_for, float_ranges, probe_inputs, small_shapes
from tensoracle_cli.model.shapes import Shapes, axis_name
from tensoracle_cli.oracle.backend import Backend
from tensoracle_cli.oracle.evaluate import Oracle
from tensoracle_cli.process import progress

_ROWS = 2
_MOST_ROWS = 8  # Of a probe. A larger batch would only cost time.
_OTHER_SIZES = 5  # So that no other axis is taken for the batch's.


class _Probe(NamedTuple):
    size: int
    padded_size: int
    plain: Mapping[str, Array]  # The outputs.
    padded: Mapping[str, Array]


def proved_padding(
    graph: Graph, shapes: Shapes, values: Mapping[str, ValueRange], proofs: Proofs, backend: Backend
) -> Padding:
    """Raises where padding would change an output."""
    by_axis: dict[str, list[Place]] = {}
    for place in shapes.padded:
        by_axis.setdefault(axis_name(graph, place), []).append(place)
    outputs: dict[Place, Place] = {}
    for axis, places in by_axis.items():
        name, at = places[0]
        # The sizes that the runner would pad up to. With none, there is nothing to prove.
        most = _MOST_ROWS if (axis, at) == ("batch", 0) else MAX_AXIS
        if targets := sorted({min(profile[name].min[at], most) for profile in shapes.profiles} - {0, 1}):
            small = small_shapes(graph, shapes.profile, 2)
            trials = [(1, targets[0]), (targets[0] - 1, targets[0]), (targets[-1] // 2, targets[-1])]
            sizes = [[_with_size(small, places, size) for size in trial] for trial in trials]
            cut = proofs.find(
                [places, sizes, str(values)], partial(_proved_cuts, graph, axis, places[0], sizes, values, backend)
            )
            outputs |= dict.fromkeys(map(tuple, cut), places[0])
    return Padding(shapes.padded, outputs, names=[axis_name(graph, place) for place in shapes.padded])


def _with_size(shapes: Mapping[str, Shape], places: Sequence[Place], size: int) -> dict[str, Shape]:
    return {
        name: tuple(size if (name, at) in places else other for at, other in enumerate(shape))
        for name, shape in shapes.items()
    }


def _proved_cuts(
    graph: Graph,
    axis: str,
    place: Place,
    sizes: Sequence[Sequence[Mapping[str, Shape]]],
    values: Mapping[str, ValueRange],
    backend: Backend,
) -> list[Place]:
    """The outputs' axes that follow the padded one. `sizes` has each probe's shapes, before and after padding."""
    name, at = place
    oracle = Oracle(graph, backend=backend_for(graph, [each[name] for trial in sizes for each in trial], backend))
    probes = []
    refusals = []
    with progress.step(f"proving that {axis} may be padded"):
        for index, (short, full) in enumerate(sizes):
            for floats in float_ranges(graph)[: 1 if index else None]:
                inputs = probe_inputs(graph, short, floats, values)
                try:
                    plain = oracle.run(inputs)
                except InputError as error:  # It is too short for the model, with padding or without.
                    refusals.append(error)
                    break
                padded = oracle.run({each: padded_to(array, full[each]) for each, array in inputs.items()})
                probes.append(_Probe(short[name][at], full[name][at], plain, padded))
    if not probes:
        raise InputError(f"padding cannot be proved, as the model refuses every shorter size: {refusals[-1].message}")
    return [(output, cut) for output in graph.outputs for cut in _axes_to_cut(axis, output, probes)]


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
        if plain.size and not agree(kept, plain):
            raise _refusal(axis, name, f"its values differ when {probe.size} is padded to {probe.padded_size}")
    return changed


def _refusal(axis: str, name: str, why: str) -> InputError:
    return InputError(
        f"--pad {axis} would change the output {name!r}: {why}",
        hint="Padding suits a model that masks it, or that treats each position alone. Give the axis a range instead.",
    )


def has_independent_rows(graph: Graph, profile: Mapping[str, InputShape]) -> bool:
    """Whether each row of every output is what that row of the inputs gives alone. False where it cannot be shown."""
    shapes = {name: (_ROWS, *shape[1:]) for name, shape in small_shapes(graph, profile, _OTHER_SIZES).items()}
    batch = probe_inputs(graph, shapes, float_ranges(graph)[0], {})
    for array in batch.values():
        if array.dtype.kind != "f" and array.ndim > 1:  # The rows must differ, in their masks too.
            array[-1, array.shape[1] // 2 + 1 :] = 0
    oracle = Oracle(graph)
    try:
        with progress.step("finding whether the rows of a batch are independent"):
            together = oracle.run(batch)
            alone = [oracle.run({name: array[row : row + 1] for name, array in batch.items()}) for row in range(_ROWS)]
    except TensoracleError:
        return False
    return all(
        whole.shape[:1] == (_ROWS,)
        and each[name].shape == (1, *whole.shape[1:])
        and agree(whole[row : row + 1], each[name])
        for name, whole in together.items()
        for row, each in enumerate(alone)
    )
