"""What an earlier search measured of a plan over all the samples' shapes. A second then need time only one of them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tensoracle_cli.cache.work import Item
from tensoracle_cli.evaluation.records import digest_of_arrays
from tensoracle_cli.evaluation.reference import Fp32Reference
from tensoracle_cli.evaluation.timing import Batch

_STEADY = 0.03  # Times that differ by more were not taken in the same conditions.


class Times(NamedTuple):
    """A plan's milliseconds on the GPU."""

    typical: float  # Over all the batches.
    largest: float  # On the largest batch alone.

    def typical_given(self, largest: float) -> float | None:
        """The typical time, where the largest batch now takes this long. None if the GPU's speed has changed."""
        is_steady = math.isclose(largest, self.largest, rel_tol=_STEADY)
        return self.typical * largest / self.largest if is_steady else None


class KnownTimes:
    def __init__(self, fp32: Fp32Reference, traffic: Sequence[Batch]) -> None:
        """`traffic` has the batches that plans are timed on."""
        self._work = fp32.work("times", list(map(digest_of_arrays, traffic)), str(fp32.model.target.gpu))

    def of(self, plan_digest: str) -> Times | None:
        item = self._work.load(plan_digest)
        return Times(*item.facts) if item else None

    def add(self, plan_digest: str, times: Times) -> None:
        self._work.save(plan_digest, Item({}, times))
