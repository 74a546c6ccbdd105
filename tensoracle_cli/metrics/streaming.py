"""Feeding two stored tensors to an accumulator through buffers of a fixed size."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from tensoracle_cli.arrays import Array, widen
from tensoracle_cli.metrics.comparison import Accumulator
from tensoracle_cli.metrics.rows import Block, cuts
from tensoracle_cli.tensors.stored import StoredTensor

BUFFER = 1 << 16  # Elements read at a time.
TILE_RUN = 1 << 9  # Elements read at a time where the two files disagree about the order.

Box = list[range]


def accumulate(
    accumulator: Accumulator, candidate: StoredTensor, reference: StoredTensor, mask: Array | None = None
) -> None:
    """The tensors have one shape."""
    accumulator.begin(reference.shape)
    if not reference.size:
        return
    order_matters = sum(size > 1 for size in reference.shape) > 1
    in_c_order = not (order_matters and (candidate.fortran_order or reference.fortran_order))
    if accumulator.rows or mask is not None or not (in_c_order or candidate.fortran_order == reference.fortran_order):
        accumulator.add_blocks((_in_order if in_c_order else _by_tiles)(candidate, reference), mask)
        return
    locate = partial(_from_fortran, reference.shape) if order_matters and reference.fortran_order else None
    start = 0
    for ours, theirs in zip(_chunks(candidate), _chunks(reference), strict=True):
        accumulator.add(ours, theirs, locate, start)
        start += theirs.size


def _chunks(tensor: StoredTensor) -> Iterator[Array]:
    buffer = np.empty(min(BUFFER, tensor.size), tensor.storage)
    with tensor.opened() as file:
        for start in range(0, tensor.size, BUFFER):
            part = buffer[: tensor.size - start]
            tensor.fill(file, part)
            yield widen(part)


def _in_order(candidate: StoredTensor, reference: StoredTensor) -> Iterator[Block]:
    with candidate.opened() as ours, reference.opened() as theirs:
        for rows, columns in cuts(reference.shape):
            sides = []
            for tensor, file in ((candidate, ours), (reference, theirs)):
                tensor.fill(file, values := np.empty(len(rows) * len(columns), tensor.storage))
                sides.append(widen(values).reshape(len(rows), -1))
            yield Block(sides[0], sides[1], np.arange(rows.start, rows.stop), columns.start)


def _from_fortran(shape: tuple[int, ...], positions: Array) -> Array:
    return np.ravel_multi_index(np.unravel_index(positions, shape, order="F"), shape)


def _by_tiles(candidate: StoredTensor, reference: StoredTensor) -> Iterator[Block]:
    """Walk tiles that are long in both the first and the last axes, so that both files are read in runs."""
    shape = reference.shape
    extents = list(map(max, _leading_run(shape), _leading_run(shape[::-1])[::-1]))
    spans = [
        [range(start, min(start + extent, size)) for start in range(0, size, extent)]
        for size, extent in zip(shape, extents, strict=True)
    ]
    with _seekable(candidate) as ours, _seekable(reference) as theirs:
        for box in map(list, itertools.product(*spans)):
            rows = np.ravel_multi_index(np.ix_(*box[:-1]), shape[:-1]).reshape(-1)
            tiles = _tile(candidate, *ours, box), _tile(reference, *theirs, box)
            yield Block(tiles[0].reshape(len(rows), -1), tiles[1].reshape(len(rows), -1), rows, box[-1].start)


def _leading_run(shape: tuple[int, ...]) -> list[int]:
    extents: list[int] = []
    for size in shape:
        extents.append(min(size, -(-TILE_RUN // math.prod(extents))))
    return extents


@contextmanager
def _seekable(tensor: StoredTensor) -> Iterator[tuple[Any, int]]:
    """A file with cheap seeks, and where the values start. A zip member is unpacked to a temporary file."""
    import shutil
    import tempfile

    with tensor.opened() as file:
        if tensor.member is None:
            yield file, tensor.offset
            return
        with tempfile.TemporaryFile() as unpacked:
            shutil.copyfileobj(file, unpacked)
            yield unpacked, 0


def _tile(tensor: StoredTensor, file: Any, base: int, box: Box) -> Array:
    """The box's values, flat in C order."""
    shape, box = (tensor.shape[::-1], box[::-1]) if tensor.fortran_order else (tensor.shape, box)
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    split = max((axis for axis, cut in enumerate(box) if len(cut) < shape[axis]), default=0)
    tile = np.empty([len(cut) for cut in box], tensor.storage)
    runs = tile.reshape(-1, len(box[split]) * strides[split])
    for run, outer in zip(runs, itertools.product(*box[:split]), strict=True):
        position = sum(index * stride for index, stride in zip((*outer, box[split].start), strides, strict=False))
        file.seek(base + position * tile.itemsize)
        tensor.fill(file, run)
    return widen(tile.T if tensor.fortran_order else tile).reshape(-1)
