"""The cosine of the worst row. Two rows of zeros agree, and zeros against anything else count as 0.

A state has each side's peak magnitude, and the sums of c c, r r and c r in units of those, so that none overflows.
"""

from typing import Any

from tensoracle_cli.metrics.row_metrics.metric import RowMetric, State


def _over(x: Any, peak: Any) -> Any:
    return x / (peak + (peak == 0))


def start(candidate: Any, reference: Any) -> State:
    ours = abs(candidate).max(1)
    theirs = abs(reference).max(1)
    c = _over(candidate, ours[:, None])
    r = _over(reference, theirs[:, None])
    return ours, theirs, (c * c).sum(1), (r * r).sum(1), (c * r).sum(1)


def join(first: State, second: State) -> State:
    ours = first[0].clip(second[0])
    theirs = first[1].clip(second[1])
    parts = [(_over(state[0], ours), _over(state[1], theirs), *state[2:]) for state in (first, second)]
    sums = [(c * c * cc, r * r * rr, c * r * cr) for c, r, cc, rr, cr in parts]
    return ours, theirs, *map(sum, zip(*sums, strict=True))


def finish(state: State) -> Any:
    ours, theirs, cc, rr, cr = state
    return _over(cr, (cc * rr) ** 0.5).clip(-1, 1) + ((ours == 0) & (theirs == 0))


METRIC = RowMetric(
    limit="min_row_cosine",
    figure="min_row_cosine",
    title="row cosine",
    help="The smallest cosine that any one row may have.",
    neutral=0.0,
    of_worst_row=True,
    start=start,
    join=join,
    finish=finish,
)
