"""Keeping arrays for another look, without holding them in memory."""

import tempfile
import weakref
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tensoracle_cli.arrays import Array, raw_bytes

_IN_MEMORY_BYTES = 8 << 20


class Spool:
    """Past a small size the arrays go to a temporary file with no name, which lasts as long as any of them."""

    def __init__(self) -> None:
        self.file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        self._end = 0

    def add(self, array: Array) -> "Spooled":
        spooled = Spooled(self, self._end, array.shape, array.dtype, array.nbytes)
        self.file.seek(self._end)
        self.file.write(raw_bytes(array))
        self._end += array.nbytes
        return spooled

    def add_all(self, arrays: Mapping[str, Array]) -> dict[str, "Spooled"]:
        return {name: self.add(array) for name, array in arrays.items()}


class Spooled(NamedTuple):
    spool: Spool
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    nbytes: int

    def load(self) -> Array:
        array = np.empty(self.shape, self.dtype)
        self.spool.file.seek(self.offset)
        self.spool.file.readinto(raw_bytes(array))
        return array
