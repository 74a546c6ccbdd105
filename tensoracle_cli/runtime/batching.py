"""Sorting items into the batches that a plan runs best, and putting their outputs back."""

import math
import operator
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from tensoracle_cli.arrays import Array
from tensoracle_cli.declaration import EngineIO
from tensoracle_cli.engine.profiles import Profile, Serving
from tensoracle_cli.errors import InputError
from tensoracle_cli.ir.skipping import POSITIONS
from tensoracle_cli.runtime.program import Arrays, Program
from tensoracle_cli.tasks.processor import Encoded, Processor

_CALL_TOKENS = 1024  # A call costs about as much as this many tokens, whatever its size.
_WINDOW_BYTES = 64 << 20  # Of the inputs and outputs of the samples that are sorted together.


class PlannedBatch(NamedTuple):
    items: Array  # Their indices, the longest first.
    rows: int  # More than the items where the plan takes no fewer, and does not pad.
    length: int


def plan_batches(
    lengths: Array | None, count: int, serving: Serving, *, may_pad: bool, fills_up: bool = True
) -> Iterator[PlannedBatch]:
    """Divide items among batches, the longest first. Each batch takes the profile that costs least for each token.

    `lengths` is None for items of one shape, such as pictures. With `fills_up`, shorter texts take a batch's spare
    rows. Those cost a GPU nothing more, but the oracle does not compute rows that are left spare.
    """
    order = np.arange(count) if lengths is None or count == 1 else np.argsort(-lengths, kind="stable")
    sizes = [_CALL_TOKENS] * count if lengths is None else lengths[order].tolist()
    totals = [0, *accumulate(sizes)]  # The tokens of the items before each.
    main = next(iter(serving.io.inputs))
    start = 0

    def option(profile: Profile, served: Profile) -> tuple[float, int, int, int] | None:
        """Give a profile's cost for the next items, where they would end, and the batch's rows and length."""
        own = profile[main]
        computed = length = sizes[start]
        end = min(count, start + own.max[0])
        if lengths is not None:
            computed = max(length, own.min[1])
            length = max(length, served[main].min[1])
            if length > own.max[1] or not (may_pad or length == sizes[start]):
                return None
        if not may_pad:
            end = bisect_right(sizes, -sizes[start], start, end, key=operator.neg)
        if lengths is not None and not fills_up:
            shorter = max((it[main].max[1] for it in serving.profiles if it[main].max[1] < computed), default=0)
            end = bisect_left(sizes, -shorter, start + 1, end, key=operator.neg)
        if POSITIONS in profile:
            end = bisect_right(totals, totals[start] + profile[POSITIONS].max[0], start, end + 1) - 1
        if end == start:
            return None
        cost = (_CALL_TOKENS + max(end - start, own.min[0]) * computed) / (totals[end] - totals[start])
        return cost, end, max(end - start, served[main].min[0]), length

    while start < count:
        best = min(filter(None, map(option, serving.profiles, serving.padded_profiles)), default=None)
        if best is None:
            raise InputError(f"no profile of the plan takes a text of {sizes[start]:,} tokens")
        _, end, rows, length = best
        yield PlannedBatch(order[start:end], rows, length)
        start = end


def with_length(array: Array, length: int, processor: Processor, fill: int = 0) -> Array:
    """Cut or pad the second axis, on the side where the processor pads."""
    if length <= array.shape[1]:
        return array[:, array.shape[1] - length :] if processor.pads_on_the_left else array[:, :length]
    longer = np.full((len(array), length, *array.shape[2:]), fill, array.dtype)
    with_length(longer, array.shape[1], processor)[...] = array
    return longer


def sorted_batches(
    serving: Serving, processor: Processor, encoded: Encoded, *, fills_up: bool = True
) -> list[PlannedBatch]:
    """Plan the batches of some items. Where the outputs have no row for each item, each item runs alone."""
    count = len(next(iter(encoded.arrays.values())))
    plan = partial(plan_batches, serving=serving, may_pad=bool(processor.mask), fills_up=fills_up)
    if can_be_sorted(serving, processor):
        return list(plan(encoded.lengths, count))
    each = (None if encoded.lengths is None else encoded.lengths[at : at + 1] for at in range(count))
    return [next(plan(length, 1))._replace(items=np.array([at])) for at, length in enumerate(each)]


def collated(batch: PlannedBatch, encoded: Encoded, processor: Processor, io: EngineIO) -> Arrays:
    """Gather a batch's inputs, in the plan's types. Rows that only fill it up repeat the others."""
    rows = batch.items if len(batch.items) == batch.rows else np.resize(batch.items, batch.rows)
    if encoded.lengths is None:  # Such items keep their order, so a batch that they fill needs no copy.
        chosen = slice(rows[0], rows[-1] + 1) if rows is batch.items else rows
        return {name: array[chosen] for name, array in encoded.arrays.items()}
    return {
        name: with_length(array, batch.length, processor, processor.fills[name])[rows].astype(io.inputs[name].dtype)
        for name, array in encoded.arrays.items()
    }


def run_sorted(program: Program, processor: Processor, encoded: Encoded) -> Iterator[tuple[PlannedBatch, Arrays]]:
    """Run the items in the batches that suit the program. Gives each batch with its items' outputs."""
    planned = sorted_batches(program.serving, processor, encoded, fills_up=program.device == "gpu")
    batches = (collated(batch, encoded, processor, program.io) for batch in planned)
    try:
        for batch, outputs in zip(planned, program.run_each(batches), strict=True):
            count = len(batch.items)
            yield (
                batch,
                {name: it[:count] if it.shape[:1] == (batch.rows,) else it[None] for name, it in outputs.items()},
            )
    except InputError as error:
        error.batch_number = None  # It is no batch of the caller's.
        raise


def outputs_by_position(io: EngineIO) -> list[str]:
    """The outputs of a model of text that have a row for each token."""
    return [name for name, spec in io.outputs.items() if spec.shape[1:2] == (-1,)]


def can_be_sorted(serving: Serving, processor: Processor) -> bool:
    """Whether each output has a row for each item, and for texts no size but their length that varies."""
    rows = next(iter(serving.io.inputs.values())).shape[:1]
    shapes = [spec.shape for spec in serving.io.outputs.values()]
    varies = processor.noun == "text" and any(-1 in shape[2:] for shape in shapes)
    return not (serving.context or varies) and all(shape[:1] == rows for shape in shapes)


def run_rebatched(program: Program, processor: Processor, samples: Iterable[Mapping[str, Array]]) -> Iterator[Arrays]:
    """Run the samples' items as `run_sorted` does, and give the outputs back by sample."""
    for window in _windows(samples, program.io, has_lengths=bool(processor.mask)):
        by_position = outputs_by_position(program.io) if processor.mask else []
        main = next(iter(window[0]))
        owners = [(at, row) for at, sample in enumerate(window) for row in range(len(sample[main]))]
        found: list[Arrays] = [{} for _ in window]
        arrays = joined(window, processor, are_texts=bool(processor.mask))
        encoded = Encoded(arrays, np.count_nonzero(arrays[processor.mask], axis=1) if processor.mask else None)
        for batch, outputs in run_sorted(program, processor, encoded):
            for name, array in outputs.items():
                for item, values in zip(batch.items, array[:, None], strict=True):
                    at, row = owners[item]
                    if name in by_position and array.shape[1] == batch.length:
                        values = with_length(values, window[at][main].shape[1], processor)
                    if name not in found[at]:
                        found[at][name] = np.zeros((len(window[at][main]), *values.shape[1:]), array.dtype)
                    found[at][name][row : row + 1] = values
        yield from found


def _windows(
    samples: Iterable[Mapping[str, Array]], io: EngineIO, *, has_lengths: bool
) -> Iterator[list[Mapping[str, Array]]]:
    """Give runs of samples that can be joined into one batch, and that fit in memory with their outputs."""
    window: list[Mapping[str, Array]] = []
    size = 0
    for sample in samples:
        is_alike = not window or all(window[0][name].shape[1:] == sample[name].shape[1:] for name in sample)
        if size > _WINDOW_BYTES or not (has_lengths or is_alike):
            yield window
            window, size = [], 0
        window.append(sample)
        rows, length = (*next(iter(sample.values())).shape, 1)[:2]
        size += sum(array.nbytes for array in sample.values())
        size += sum(4 * rows * math.prod(length if n < 0 else n for n in it.shape[1:]) for it in io.outputs.values())
    if window:
        yield window


def joined(parts: Sequence[Mapping[str, Array]], processor: Processor, *, are_texts: bool) -> Arrays:
    """Join the rows of several batches. Texts are padded to the longest."""
    arrays = {}
    for name in parts[0]:
        own = [part[name] for part in parts]
        if are_texts:
            longest = max(each.shape[1] for each in own)
            own = [with_length(each, longest, processor, processor.fills[name]) for each in own]
        arrays[name] = np.concatenate(own)
    return arrays
