"""A model's outputs on many samples, kept for another look without holding them in memory."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from tensoracle_cli.arrays import Array
from tensoracle_cli.tensors.spool import Spool, Spooled

Outputs = Iterable[Mapping[str, Array]]  # One for each batch. It may be gone through many times.


class OutputStore:
    """Outputs by the number of their sample."""

    def __init__(self) -> None:
        self._spool = Spool()
        self._known: dict[int, dict[str, Spooled]] = {}

    def __contains__(self, number: int) -> bool:
        return number in self._known

    def add(self, number: int, outputs: Mapping[str, Array]) -> None:
        self._known[number] = self._spool.add_all(outputs)

    def of(self, numbers: Iterable[int]) -> Outputs:
        return _Selection([self._known[number] for number in numbers])


class _Selection:
    def __init__(self, samples: Sequence[Mapping[str, Spooled]]) -> None:
        self._samples = samples

    def __iter__(self) -> Iterator[Mapping[str, Array]]:
        for sample in self._samples:
            yield {name: spooled.load() for name, spooled in sample.items()}


def spooled(samples: Iterable[Mapping[str, Array]]) -> Outputs:
    spool = Spool()
    return _Selection([spool.add_all(outputs) for outputs in samples])
