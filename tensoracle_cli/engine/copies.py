"""Copying between a tensor and a padded one, on the GPU or between it and the host."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from tensoracle_cli.declaration import Shape
from tensoracle_cli.engine import cuda


class Memory(NamedTuple):
    """A contiguous tensor, on either side. The driver tells which from the address."""

    address: int
    shape: Shape


class Rows(NamedTuple):
    """A copy of equally spaced rows. All is in bytes, but for the count."""

    target: int
    source: int
    target_pitch: int
    source_pitch: int
    width: int
    height: int


def copy_corner(target: Memory, source: Memory, itemsize: int, stream: Any) -> None:
    """Queue the copy of the elements that both tensors have."""
    cu = cuda.driver()
    if target.shape == source.shape:
        cuda.check(cu.cuMemcpyAsync(target.address, source.address, math.prod(source.shape) * itemsize, stream))
        return
    for rows in corner_rows(target, source, itemsize):
        copy = cu.CUDA_MEMCPY2D()
        copy.dstMemoryType = copy.srcMemoryType = cu.CUmemorytype.CU_MEMORYTYPE_UNIFIED
        copy.dstDevice, copy.srcDevice, copy.dstPitch, copy.srcPitch, copy.WidthInBytes, copy.Height = rows
        cuda.check(cu.cuMemcpy2DAsync(copy, stream))


def corner_rows(target: Memory, source: Memory, itemsize: int) -> Iterator[Rows]:
    """A row ends with the last axis on which the two differ. The axes back to the next such count the rows."""
    shapes = ((1, *target.shape), (1, *source.shape))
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
        yield Rows(target.address + offsets[0], source.address + offsets[1], pitches[0], pitches[1], width, height)
