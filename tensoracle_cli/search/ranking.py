"""Finding a cheap set of layers to keep wide, given a way to try one."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from functools import cache

_MOST_RELEASES = 6  # Trials that are spent on letting single layers go again.


def search(
    errors: Mapping[str, float], costs: Mapping[str, float], passes: Callable[[frozenset[str]], bool], budget: int
) -> list[str] | None:
    """The layers to keep, or None where the limits are met only with every layer kept.

    `errors` has how much of each layer's error reaches the outputs, and `costs` the arithmetic that keeping it widens.
    Errors add as squares, which gives the ranking. Its shortest passing run is found by widening steps and bisection,
    and the least harmful layers of that run are then let go again where they can be.
    """
    tried = cache(passes)
    ranking = sorted(errors, key=lambda name: -(errors[name] ** 2) / costs[name])
    if tried(frozenset()):
        return []
    low = 0
    high = min(1, len(ranking))
    while not tried(frozenset(ranking[:high])):
        if high == len(ranking):
            return None
        low = high
        high = min(4 * high, len(ranking))
    count = bisect_left(range(high), True, lo=low + 1, key=lambda count: tried(frozenset(ranking[:count])))
    kept = ranking[:count]
    for name in sorted(ranking[: count - 1], key=errors.__getitem__)[:_MOST_RELEASES]:
        if tried.cache_info().misses < budget and tried(frozenset(kept) - {name}):
            kept.remove(name)
    return kept if len(kept) < len(ranking) else None
