"""Finding a cheap set of layers to keep wide, given a way to try one."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from statistics import median


@dataclass(frozen=True)
class Trial:
    passed: bool
    damage: float  # Grows about additively with the layers that are narrow: a squared error.


def search(
    errors: Mapping[str, float], costs: Mapping[str, float], attempt: Callable[[frozenset[str]], Trial], budget: int
) -> list[str] | None:
    """The layers to keep, or None where the limits hold only with every layer kept.

    `errors` has each layer's own error, and `costs` the arithmetic that keeping it widens. A layer's own error
    says little of how much reaches the outputs, so half the budget goes to measuring that for the likeliest
    layers. The shortest passing run of the ranking is found by bisection, and the rest of the budget is spent
    on letting single layers go again.
    """
    tried = cache(attempt)
    everything = frozenset(errors)
    if tried(frozenset()).passed:
        return []
    damage = {name: error**2 for name, error in errors.items()}
    measured = {name: tried(everything - {name}).damage for name in _ranked(damage, costs)[: budget // 2]}
    ratios = [measured[name] / damage[name] for name in measured if 0 < damage[name] < float("inf")]
    factor = median(ratios) if ratios else 1.0
    damage = {name: measured.get(name, factor * guess) for name, guess in damage.items()}
    ranking = _ranked(damage, costs)
    count = bisect_left(range(len(ranking)), True, lo=1, key=lambda count: tried(frozenset(ranking[:count])).passed)
    kept = ranking[:count]
    if count == len(ranking) and not tried(everything).passed:
        return None
    for name in reversed(ranking[: count - 1]):
        if tried.cache_info().misses < budget and len(kept) > 1 and tried(frozenset(kept) - {name}).passed:
            kept.remove(name)
    return kept if len(kept) < len(ranking) else None


def _ranked(damage: Mapping[str, float], costs: Mapping[str, float]) -> list[str]:
    return sorted(damage, key=lambda name: -damage[name] / costs[name])
