"""The folded constants that stay in memory between one batch and the next."""

from collections.abc import Container, Hashable, Iterator
from contextlib import contextmanager

from tensoracle_cli.arrays import Array
from tensoracle_cli.deferred import FEWEST
from tensoracle_cli.oracle.backend import Backend


class ConstantCache:
    """The first to come stay. Every batch goes through the layers in one order, so no eviction would do better."""

    def __init__(self, backend: Backend, budget: int | None = None) -> None:
        """`budget` is in bytes, in the place of the backend's. With 0 it keeps only what is small."""
        self._budget = backend.constant_bytes if budget is None else budget
        self.values: dict[Hashable, Array] = {}
        self._backend = backend
        self._surplus: list[Hashable] | None = None  # Inside `keeping_all`, those that are over the budget.

    def offer(self, key: Hashable, value: Array) -> None:
        backend = self._backend
        if key in self.values:
            return
        if value.size >= FEWEST and backend.kept_bytes + value.nbytes > self._budget:
            if self._surplus is None:
                return
            self._surplus.append(key)
        self.values[key] = value
        backend.kept_bytes += value.nbytes

    @contextmanager
    def keeping_all(self) -> Iterator[None]:
        """Take every constant for the length of the block, whatever the budget."""
        self._surplus = []
        try:
            yield
        finally:
            self.retain(self.values.keys() - self._surplus)
            self._surplus = None

    def retain(self, keys: Container[Hashable]) -> None:
        for key in [key for key in self.values if key not in keys]:
            self._backend.kept_bytes -= self.values.pop(key).nbytes

    def __del__(self) -> None:
        self.retain(())
