"""Choosing among the candidates that have passed, and saying why the others lost."""

import math
from collections.abc import Sequence

from tensoracle_cli.search.candidates import Candidate

_SAME_SPEED = 1.02
_SAME_SHARE = 0.01
_SAME_SIZE = 1.05


def best_of(candidates: Sequence[Candidate]) -> Candidate | None:
    """The fastest that passed, or the most accurate of those as fast. With no times, the narrowest, then smallest."""
    passing = [each for each in candidates if each.passed]
    if times := [each.gpu_ms for each in passing if each.gpu_ms]:
        passing = [each for each in passing if each.gpu_ms and each.gpu_ms <= _SAME_SPEED * min(times)]
    elif passing:
        share = max(each.shares.quantized or 0 for each in passing)
        passing = [each for each in passing if (each.shares.quantized or 0) >= share - _SAME_SHARE]
        size = min(each.weight_bytes for each in passing)
        passing = [each for each in passing if each.weight_bytes <= _SAME_SIZE * size]
    return min(passing, key=lambda each: math.inf if each.error is None else each.error, default=None)


def could_beat(candidate: Candidate, best: Candidate | None) -> bool:
    """Whether a candidate would be clearly better than the best, if it passed. One of unknown size might."""
    if best is None or not candidate.weight_bytes:
        return True
    if candidate.gpu_ms and best.gpu_ms:
        return _SAME_SPEED * candidate.gpu_ms < best.gpu_ms
    gain = (candidate.shares.quantized or 0) - (best.shares.quantized or 0)
    return gain > _SAME_SHARE or (gain >= -_SAME_SHARE and _SAME_SIZE * candidate.weight_bytes < best.weight_bytes)


def why_no_better(candidate: Candidate, best: Candidate) -> str:
    if candidate.gpu_ms and best.gpu_ms:
        return f"it takes {candidate.gpu_ms / best.gpu_ms:.2f} times as long as {best.precision}"
    return f"it would gain nothing over {best.precision}"


def why_not_chosen(candidate: Candidate, chosen: Candidate | None) -> str | None:
    if not candidate.passed:
        return candidate.reason or "the search was stopped before it was judged"
    if chosen is None or candidate is chosen:
        return None
    share = candidate.shares.quantized or 0
    chosen_share = chosen.shares.quantized or 0
    if candidate.gpu_ms and chosen.gpu_ms and candidate.gpu_ms > _SAME_SPEED * chosen.gpu_ms:
        return f"it takes {candidate.gpu_ms / chosen.gpu_ms:.2f} times as long"
    if not candidate.gpu_ms and share < chosen_share - _SAME_SHARE:
        return f"it passes, but the chosen plan quantizes {chosen_share:.0%} of the arithmetic and this one {share:.0%}"
    if not candidate.gpu_ms and candidate.weight_bytes > _SAME_SIZE * chosen.weight_bytes:
        return "it is larger"
    return "it gains no more, and is less accurate"
