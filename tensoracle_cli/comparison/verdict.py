"""Pairing outputs with their references, and judging the figures."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from decimal import ROUND_CEILING, Context, Decimal

from tensoracle_cli.arrays import Array
from tensoracle_cli.comparison.limits import Limit, Limits
from tensoracle_cli.comparison.metrics import Accumulator, OutputComparison, shape_problem
from tensoracle_cli.errors import listing


@dataclass(frozen=True)
class Verdict:
    """One output's figures, held against its limit."""

    comparison: OutputComparison
    limit: Limit
    problems: tuple[str, ...]
    would_pass: Limit  # For each limit that was missed, the nearest value of three digits that is met.
    histogram: Mapping[int, int] = field(default_factory=dict)

    @property
    def passed(self) -> bool | None:
        return False if self.problems else True if self.limit else None


def overall(results: Iterable[bool | None]) -> bool | None:
    """False if anything failed, True if something passed, and None if nothing was judged."""
    found = set(results)
    return False if False in found else True if True in found else None


def pair_names(candidate: Collection[str], reference: Collection[str]) -> dict[str, str | None]:
    """Each reference name with its candidate, or None. A single array on each side pairs whatever the names."""
    if len(candidate) == len(reference) == 1:
        return {next(iter(reference)): next(iter(candidate))}
    return {name: name if name in candidate else None for name in reference}


def missing_problem(candidate: Iterable[str]) -> str:
    return f"missing from the candidate, which has: {listing(candidate)}"


def unpaired(problem: str, limit: Limit) -> Verdict:
    return Verdict(OutputComparison(), limit, (problem,), Limit())


def judge(accumulator: Accumulator, limit: Limit) -> Verdict:
    return replace(_judged(accumulator.result(), limit), histogram=accumulator.histogram())


def _judged(figures: OutputComparison, limit: Limit) -> Verdict:
    counts = {"candidate": figures.candidate_nonfinite_count, "reference": figures.reference_nonfinite_count}
    defects = [f"the {side} has {count:,} non-finite values" for side, count in counts.items() if count]
    if not figures.element_count:
        defects.append("the arrays are empty")
    if figures.mismatch_count and limit:
        defects.append(f"{figures.mismatch_count:,} of {figures.element_count:,} integers differ")
    if defects:
        return Verdict(figures, limit, tuple(defects), Limit())

    problems, passing = [], {}
    if figures.outside_tolerance_count:
        problems.append(f"{figures.outside_tolerance_count:,} of {figures.element_count:,} values are out of tolerance")
        passing["atol"] = _rounded_up(figures.passing_atol)
    relative, cosine = figures.relative_l2_error, figures.cosine_similarity
    if limit.max_rel_l2 is not None and (relative is None or relative > limit.max_rel_l2):
        found = "undefined, as the reference is zero" if relative is None else f"{relative:.3g}"
        problems.append(f"the relative L2 error is {found}; the limit is {limit.max_rel_l2:g}")
        passing["max_rel_l2"] = _rounded_up(relative)
    differs = figures.worst_index is not None
    if limit.min_cosine is not None and differs and (cosine is None or cosine < limit.min_cosine):
        found = "undefined, as one side is zero" if cosine is None else f"{cosine:.7g}"
        problems.append(f"the cosine is {found}; the limit is {limit.min_cosine:.9g}")
        if cosine is not None and cosine > 0:
            gap = Context(prec=3, rounding=ROUND_CEILING).subtract(1, Decimal(cosine))
            passing["min_cosine"] = float(1 - gap)
    return Verdict(figures, limit, tuple(problems), Limit(**passing))


def _rounded_up(value: float | None) -> float | None:
    if value is None or value > 1e308:
        return None
    return float(Context(prec=3, rounding=ROUND_CEILING).create_decimal(repr(value)))


def tally(
    candidates: Iterable[Mapping[str, Array]],
    references: Iterable[Mapping[str, Array]],
    limits: Limits | None = None,
    precision: str | None = None,
) -> dict[str, Verdict]:
    """Each output's verdict over any number of batches."""
    outputs: dict[str, tuple[Limit, Accumulator]] = {}
    problems = {}
    for candidate, reference in zip(candidates, references, strict=True):
        for theirs, ours in pair_names(candidate, reference).items():
            name = theirs if ours is None else ours
            if name not in outputs:
                limit = limits.of(precision, name) if limits else Limit()
                outputs[name] = limit, Accumulator(limit.atol, limit.rtol, histogram=True)
            if ours is None:
                problems[name] = missing_problem(candidate)
            elif problem := shape_problem(candidate[ours].shape, reference[theirs].shape):
                problems[name] = problem
            else:
                outputs[name][1].add_arrays(candidate[ours], reference[theirs])
    return {
        name: unpaired(problems[name], limit) if name in problems else judge(accumulator, limit)
        for name, (limit, accumulator) in outputs.items()
    }
