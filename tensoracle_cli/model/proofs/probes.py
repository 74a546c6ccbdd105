"""What the proofs share: generated batches, whether two results agree, and the record of what is proved."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tensoracle_cli.arrays import Array, numpy_dtype
from tensoracle_cli.cache import digest
from tensoracle_cli.cache.work import Item, Work
from tensoracle_cli.declaration import InputShape, Shape, ValueRange
from tensoracle_cli.dtypes import is_float
from tensoracle_cli.ir.graph import Graph
from tensoracle_cli.ir.lookups import id_ranges
from tensoracle_cli.metrics.comparison import compare_outputs
from tensoracle_cli.model.memory_estimate import weight_bytes
from tensoracle_cli.oracle.backend import CPU, Backend

_FEWEST_IDS = 8  # A smaller table may be one of token types, or be read by a mask.
_AGREEMENT = 1e-4  # Relative L2: another order of summation in fp32.
# The ranges of the floats in the probes. A maximum sees the zeros only among negative values, and a minimum likewise.
_FLOATS = ((-1.0, 1.0), (-2.0, -1.0), (1.0, 2.0))
# The weights' bytes times the probes' values. The CPU ends a smaller proof before CuPy has compiled its kernels.
_LITTLE_WORK = 2e11


class Proofs:
    """What has been proved of one graph. It is kept in the cache, as each build of a search would prove it again."""

    def __init__(self, work: Work) -> None:
        self._work = work
        self._known: dict[str, Any] = {}

    def find(self, claim: object, prove: Callable[[], Any]) -> Any:
        """`claim` has all that the proof depends on beside the graph. It and the result must suit JSON."""
        key = digest.of_json(claim)
        if key not in self._known:
            item = self._work.load(key)
            if item is None:
                item = Item({}, prove())
                self._work.save(key, item)
            self._known[key] = item.facts
        return self._known[key]


def backend_for(graph: Graph, shapes: Iterable[Shape], backend: Backend) -> Backend:
    """Choose where a proof is computed, from the main input's shape in each of its runs."""
    return backend if weight_bytes(graph) * sum(map(math.prod, shapes)) > _LITTLE_WORK else CPU


def float_ranges(graph: Graph) -> Sequence[tuple[float, float]]:
    return _FLOATS if any(is_float(spec.dtype) for spec in graph.io.inputs.values()) else _FLOATS[:1]


def small_shapes(graph: Graph, profile: Mapping[str, InputShape], least: int) -> dict[str, Shape]:
    """The smallest shapes of a profile whose axes have `least` or more, so that none broadcasts.

    A first axis called `batch` has no more than that, whatever the profile, as its size would only cost time.
    """
    found = {}
    for name, spec in graph.io.inputs.items():
        sizes = [min(max(low, least), high) for low, high in zip(profile[name].min, profile[name].max, strict=True)]
        if spec.shape[:1] == (-1,) and graph.dimension_names.get((name, 0)) == "batch":
            sizes[0] = min(sizes[0], least)
        found[name] = tuple(sizes)
    return found


def probe_inputs(
    graph: Graph, shapes: Mapping[str, Shape], floats: tuple[float, float], values: Mapping[str, ValueRange]
) -> dict[str, Array]:
    """Ids are drawn from their table, since equal tokens would hide a change in attention. Other integers are ones."""
    random = np.random.default_rng(0)
    tables = id_ranges(graph)
    made = {}
    for name, spec in graph.io.inputs.items():
        array: Array = random.uniform(*floats, shapes[name]) if is_float(spec.dtype) else np.ones(shapes[name])
        if name in values:
            array = np.reshape(values[name].opt, shapes[name])
        elif name in tables and (highest := tables[name][1]) > _FEWEST_IDS:
            array = random.integers(highest // 4, 3 * highest // 4, shapes[name])  # Special tokens lie at the ends.
        made[name] = array.astype(numpy_dtype(spec.dtype))
    return made


def agree(found: Array, plain: Array) -> bool:
    """Where the plain output is not finite, any value will do."""
    figures = compare_outputs(found, plain, mask=np.isfinite(plain))
    if figures.worst_index is None:
        return True
    return plain.dtype.kind == "f" and figures.relative_l2_error is not None and figures.relative_l2_error <= _AGREEMENT
