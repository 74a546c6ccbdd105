"""Copying between a tensor and a padded one, on the GPU or between it and the host."""

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any, NamedTuple

from tensoracle_cli.declaration import Shape
from tensoracle_cli.engine import cuda

_REMEMBERED_SHAPES = 256


class Memory(NamedTuple):
    """A contiguous tensor, on either side. The driver tells which from the address."""

    address: int
    shape: Shape


class Rows(NamedTuple):
    """A copy of equally spaced rows, from an offset in each tensor. All is in bytes, but for the height."""

    target: int
    source: int
    target_pitch: int
    source_pitch: int
    width: int
    height: int


class CornerCopier:
    """Copies the elements that two tensors both have. It serves one thread at a time."""

    def __init__(self, itemsize: int) -> None:
        self._itemsize = itemsize
        # Working these out takes longer than queueing them.
        self._copies = lru_cache(_REMEMBERED_SHAPES)(partial(_described, itemsize))

    def copy(self, target: Memory, source: Memory, stream: Any) -> None:
        cu = cuda.driver()
        if target.shape[1:] == source.shape[1:]:  # They share one run of bytes, which is the fastest to copy.
            size = min(math.prod(target.shape), math.prod(source.shape)) * self._itemsize
            cuda.check(cu.cuMemcpyAsync(target.address, source.address, size, stream))
            return
        for rows, copy in self._copies(target.shape, source.shape):
            copy.dstDevice = target.address + rows.target
            copy.srcDevice = source.address + rows.source
            cuda.check(cu.cuMemcpy2DAsync(copy, stream))


def _described(itemsize: int, target: Shape, source: Shape) -> list[tuple[Rows, Any]]:
    cu = cuda.driver()
    copies = []
    for rows in corner_rows(target, source, itemsize):
        copy = cu.CUDA_MEMCPY2D()
        copy.dstMemoryType = copy.srcMemoryType = cu.CUmemorytype.CU_MEMORYTYPE_UNIFIED
        copy.dstPitch = rows.target_pitch
        copy.srcPitch = rows.source_pitch
        copy.WidthInBytes = rows.width
        copy.Height = rows.height
        copies.append((rows, copy))
    return copies


def corner_rows(target: Shape, source: Shape, itemsize: int) -> Iterator[Rows]:
    """A row ends with the last axis on which the two differ. The axes back to the next such count the rows."""
    shapes = ((1, *target), (1, *source))
    corner = tuple(map(min, *shapes))
    differing = [axis for axis in range(len(corner)) if shapes[0][axis] != shapes[1][axis]]
    last = differing[-1]
    first = differing[-2] if differing[1:] else 0
    strides = [[math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape))] for shape in shapes]
    width = math.prod(corner[last:]) * itemsize
    height = math.prod(corner[first:last])
    for index in itertools.product(*map(range, corner[:first])) if width and height else ():
        offsets = [sum(at * stride for at, stride in zip(index, each, strict=False)) for each in strides]
        pitches = [each[last - 1] for each in strides]
        yield Rows(offsets[0], offsets[1], pitches[0], pitches[1], width, height)
