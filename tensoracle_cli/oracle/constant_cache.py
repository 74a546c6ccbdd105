"""The folded constants that stay in memory between one batch and the next."""

from collections.abc import Container, Hashable
from typing import ClassVar

from tensoracle_cli.arrays import Array
from tensoracle_cli.deferred import FEWEST

MOST_BYTES = 192 << 20  # For the whole process. What does not fit is folded again each time that it is needed.


class ConstantCache:
    """The first to come stay. Every batch goes through the layers in one order, so no eviction would do better."""

    _total: ClassVar[int] = 0

    def __init__(self) -> None:
        self.values: dict[Hashable, Array] = {}

    def offer(self, key: Hashable, value: Array) -> None:
        if key not in self.values and (value.size < FEWEST or ConstantCache._total + value.nbytes <= MOST_BYTES):
            self.values[key] = value
            ConstantCache._total += value.nbytes

    def retain(self, keys: Container[Hashable]) -> None:
        for key in [key for key in self.values if key not in keys]:
            type(self)._total -= self.values.pop(key).nbytes

    def __del__(self) -> None:
        self.retain(())
