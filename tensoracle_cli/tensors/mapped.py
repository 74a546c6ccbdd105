"""Weights that stay in their file, and take memory only while an array of them is alive."""

import mmap
import os
import weakref
from collections import defaultdict
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tensoracle_cli.arrays import Array, as_fp32, numpy_dtype
from tensoracle_cli.deferred import FEWEST, FLOATS, Deferred, digest_of
from tensoracle_cli.errors import BuildError
from tensoracle_cli.tensors.stored import StoredTensor, reading
from tensoracle_cli.tensors.weights import Weights

_HEAD = 16  # Values by which an array finds the stored tensors that it may be.
_COMPARED_AT_ONCE = 1 << 18


class MappedFile:
    """A file mapped into memory. It stays open, so that removing it or renaming another over it does no harm."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path):
            self._descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
            self._state = self._present_state()
            self._map = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)

    def __len__(self) -> int:
        return len(self._map)

    def array(self, dtype: str, offset: int, count: int) -> Array:
        if self._present_state() != self._state:
            raise BuildError(f"{self.path} changed while it was in use", hint="Run it again.")
        values = np.frombuffer(self._map, numpy_dtype(dtype), count, offset)
        weakref.finalize(values, self._let_go, offset, values.nbytes).atexit = False
        return values

    def _let_go(self, offset: int, length: int) -> None:
        """The pages stay in the system's cache, and come back when they are next read."""
        if length:
            self._map.madvise(mmap.MADV_DONTNEED, offset - offset % mmap.PAGESIZE, length + offset % mmap.PAGESIZE)

    def _present_state(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns


class Place(NamedTuple):
    """The place in a file where a tensor's values lie."""

    file: MappedFile
    dtype: str
    offset: int
    size: int

    def stored(self) -> Array:
        return self.file.array(self.dtype, self.offset, self.size)

    def floats(self) -> Array:
        """The values in fp32, aligned. BLAS takes no values that are out of line, as an ONNX file's may be."""
        stored = self.stored()
        return stored if stored.dtype == np.float32 and stored.flags.aligned else as_fp32(stored)


class Recognizer:
    """Knows an array that a checkpoint holds by its values, so it matters not how the recipe came by it."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._mapped = cache(MappedFile)

    def deferred(self, array: Array) -> Deferred | None:
        if array.dtype != np.float32 or array.size < FEWEST or not array.flags.c_contiguous:
            return None
        flat = np.asarray(array).reshape(-1)
        for tensor in self._by_head.get((flat.size, flat[:_HEAD].tobytes()), ()):
            place = Place(self._mapped(tensor.path), tensor.dtype, tensor.offset, tensor.size)
            if _are_equal(flat, place.stored()):
                return Deferred("float32", flat.size, place.floats, digest_of(flat))
        return None

    @cached_property
    def _by_head(self) -> dict[tuple[int, bytes], list[StoredTensor]]:
        found = defaultdict(list)
        for tensor in self._weights.stored.values():
            lies_plainly = not (tensor.member or tensor.decode or tensor.fortran_order or tensor.swapped)
            if lies_plainly and tensor.size >= FEWEST and tensor.dtype in FLOATS:
                with tensor.opened() as file:
                    tensor.fill(file, head := np.empty(_HEAD, tensor.storage))
                found[tensor.size, head.astype(np.float32).tobytes()].append(tensor)
        return found


def _are_equal(flat: Array, stored: Array) -> bool:
    """Bit for bit."""
    parts = (slice(start, start + _COMPARED_AT_ONCE) for start in range(0, flat.size, _COMPARED_AT_ONCE))
    return all(np.array_equal(flat[at].view("u4"), stored[at].astype("f4", copy=False).view("u4")) for at in parts)
