"""Proving on the oracle that no output depends on what the row-wise layers give at padding."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace

import numpy as np

from tensoracle_cli.arrays import Array
from tensoracle_cli.declaration import Shape, ValueRange
from tensoracle_cli.errors import InputError
from tensoracle_cli.ir.graph import Graph
from tensoracle_cli.ir.skipping import Skipping
from tensoracle_cli.metrics.comparison import compare_outputs
from tensoracle_cli.metrics.fills import GAP, LEAST_FILL
from tensoracle_cli.model.proofs.probes import Proofs, agree, backend_for, float_ranges, probe_inputs, small_shapes
from tensoracle_cli.model.shapes import Shapes
from tensoracle_cli.oracle.backend import Backend
from tensoracle_cli.oracle.evaluate import Oracle
from tensoracle_cli.passes.skipped_padding import RowWiseLayers, skip_padding
from tensoracle_cli.process import progress

_ROWS = 3
_LENGTH = 128  # Or the most that the plan takes. A layer may reach far along the sequence.
_RUNS = 3  # Of each batch: as it is, and with each of the two ways of skipping.
_OWN_FILL = 0.01  # Relative L2. A mask that is added to a logit leaves that logit in the sum.

Batch = Mapping[str, Array]


def proved_skipping(
    graph: Graph, mask: str, shapes: Shapes, values: Mapping[str, ValueRange], proofs: Proofs, backend: Backend
) -> Skipping:
    """Raises where skipping would change an output, or would skip nothing."""
    longer = small_shapes(graph, shapes.profile, _LENGTH)
    fewer = small_shapes(graph, shapes.profile, _ROWS)
    sizes = {name: fewer[name][:1] + shape[1:] for name, shape in longer.items()}
    found = proofs.find([mask, sizes, str(values)], lambda: asdict(_proved(graph, mask, sizes, values, backend)))
    return Skipping(**found)


def _proved(
    graph: Graph, mask: str, sizes: Mapping[str, Shape], values: Mapping[str, ValueRange], backend: Backend
) -> Skipping:
    layers = RowWiseLayers(graph, mask)
    if not layers.in_regions():
        raise InputError(
            f"--skip-padding {mask} would skip nothing, as no matmul is known to have that mask's positions as rows",
            hint="The mask's two axes must be the first two of the activations. Name them alike in each input.",
        )
    skipping = Skipping(mask, [name for name, tensor in graph.outputs.items() if layers.leading[tensor] == 2])
    with progress.step(f"proving that the padding of {mask} may be skipped"):
        batches = list(_batches(graph, mask, sizes, values))
        backend = backend_for(graph, [sizes[mask]] * len(batches) * _RUNS, backend)
        oracle = Oracle(graph, backend=backend)
        probes = [(batch, oracle.run(batch)) for batch in batches]
        unzeroed = Oracle(skip_padding(graph, Skipping(mask)), backend=backend, kept=oracle.kept)
        masked = _masked_by_the_model(unzeroed, skipping, probes)
        skipping = replace(skipping, outputs=[name for name in skipping.outputs if name not in masked])
        for each in (skipping, replace(skipping, reads_first=True)):
            skipping_oracle = Oracle(skip_padding(graph, each), backend=backend, kept=oracle.kept)
            if not (changed := _changed_output(skipping_oracle, probes, [*masked, *each.outputs])):
                return each
    raise InputError(
        f"--skip-padding {mask} would change the output {changed!r}, which depends on the positions of padding",
        hint="The last position's logits do, and so do a mean with no mask and a convolution along the sequence.",
    )


def _batches(graph: Graph, mask: str, sizes: Mapping[str, Shape], values: Mapping[str, ValueRange]) -> Iterator[Batch]:
    """Batches whose rows have padding on the right, on the left, and in holes. Integers are zeros there."""
    rows, length = sizes[mask]
    position = np.arange(length)
    kinds = np.array([position < (length + 1) // 2, position >= length // 2, position % 3 != 1])
    for floats in float_ranges(graph):
        for first in range(0, len(kinds), max(rows, 1)):
            real = kinds[(first + np.arange(rows)) % len(kinds)]
            batch = probe_inputs(graph, sizes, floats, values)
            for name, array in batch.items():
                if name == mask or (array.dtype.kind != "f" and array.shape == real.shape):
                    batch[name] = (real if name == mask else array * real).astype(array.dtype)
            yield batch


def _masked_by_the_model(unzeroed: Oracle, skipping: Skipping, probes: Sequence[tuple[Batch, Batch]]) -> list[str]:
    """Find the outputs whose padding the model fills by itself, as with -10000. Zeros would change its answers."""
    batch, plain = probes[0]
    found = unzeroed.run(batch) if skipping.outputs else {}
    is_padding = batch[skipping.mask] == 0

    def is_own_fill(name: str) -> bool:
        theirs = plain[name][is_padding]
        error = compare_outputs(found[name][is_padding], theirs, allow_inf=True).relative_l2_error
        is_kept = bool(theirs.any()) and error is not None and error < _OWN_FILL
        if (
            not is_kept
            and theirs.size
            and abs(theirs).min() >= max(LEAST_FILL, GAP * abs(plain[name][~is_padding]).max())
        ):
            raise InputError(
                f"--skip-padding {skipping.mask} would lose what the model puts at the padding of {name!r}"
            )
        return is_kept

    return list(filter(is_own_fill, skipping.outputs))


def _changed_output(oracle: Oracle, probes: Sequence[tuple[Batch, Batch]], by_position: Sequence[str]) -> str | None:
    skipping = oracle.graph.skipping
    assert skipping
    for batch, plain in probes:
        found = oracle.run(batch)
        for name, expected in plain.items():
            kept = batch[skipping.mask] != 0 if name in by_position else ...
            if expected.size and not np.isfinite(expected[kept]).any():
                raise InputError(f"skipping cannot be proved, as the output {name!r} is not finite on generated data")
            if found[name].shape != expected.shape or not agree(found[name][kept], expected[kept]):
                return name
    return None
