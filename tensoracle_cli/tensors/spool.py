"""Keeping many samples' arrays for another look, without holding them in memory."""

import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from tensoracle_cli.arrays import Array

_IN_MEMORY_BYTES = 8 << 20


class Spool:
    """Takes them all when it is made. Past a small size they go to a temporary file that has no name."""

    def __init__(self, samples: Iterable[Mapping[str, Array]]) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._index = [{name: self._write(array) for name, array in sample.items()} for sample in samples]

    def _write(self, array: Array) -> tuple[int, tuple[int, ...], np.dtype]:
        place = self._file.tell(), array.shape, array.dtype
        self._file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return place

    def _read(self, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        array = np.empty(shape, dtype)
        self._file.seek(offset)
        self._file.readinto(array.reshape(-1).view(np.uint8).data)
        return array

    def __iter__(self) -> Iterator[Mapping[str, Array]]:
        for sample in self._index:
            yield {name: self._read(*place) for name, place in sample.items()}
