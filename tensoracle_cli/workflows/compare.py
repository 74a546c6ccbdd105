"""`compare`: two files of arrays, streamed."""

from dataclasses import dataclass
from pathlib import Path

from tensoracle_cli.comparison import streaming, verdict
from tensoracle_cli.comparison.limits import Limit, Limits
from tensoracle_cli.comparison.metrics import Accumulator, shape_problem
from tensoracle_cli.comparison.verdict import Verdict
from tensoracle_cli.errors import InputError
from tensoracle_cli.ir.precision import AnyPrecision, OtherPrecision
from tensoracle_cli.passes.formats import precision_names
from tensoracle_cli.tensors.headers import open_tensors
from tensoracle_cli.tensors.stored import StoredTensor


@dataclass(frozen=True)
class Compared:
    candidate: Path
    reference: Path
    outputs: dict[str, Verdict]
    not_compared: list[str]  # Arrays that only the candidate has.
    limits_given: bool

    @property
    def passed(self) -> bool | None:
        return verdict.overall(output.passed for output in self.outputs.values())


def compare(
    candidate: Path, reference: Path, limits: Limits, precision: AnyPrecision | None = None, *, histogram: bool = False
) -> Compared:
    ours, theirs = open_tensors(candidate), open_tensors(reference)
    if not theirs.tensors:
        raise InputError(f"{reference} holds no arrays")
    if (
        isinstance(precision, OtherPrecision) and precision.name not in limits.precisions
    ):  # It would get general limits.
        raise InputError(f"unknown precision {precision.name!r}", hint=f"The precisions are: {precision_names()}.")
    pairs = verdict.pair_names(ours.tensors, theirs.tensors)
    # An npy file's array has no name of its own, so it goes by its partner's.
    shown = {
        name: partner if theirs.format == "npy" != ours.format and partner else name for name, partner in pairs.items()
    }
    limits.require_outputs(list(shown.values()))
    outputs = {}
    for name, partner in pairs.items():
        limit = limits.of(str(precision) if precision else None, shown[name])
        if partner is None:
            outputs[shown[name]] = verdict.unpaired(verdict.missing_problem(ours.tensors), limit)
        else:
            outputs[shown[name]] = _judged(ours.tensors[partner], theirs.tensors[name], limit, histogram)
    paired = set(pairs.values())
    return Compared(candidate, reference, outputs, [name for name in ours.tensors if name not in paired], bool(limits))


def _judged(candidate: StoredTensor, reference: StoredTensor, limit: Limit, histogram: bool) -> Verdict:
    if problem := shape_problem(candidate.shape, reference.shape):
        return verdict.unpaired(problem, limit)
    accumulator = Accumulator(limit.atol, limit.rtol, histogram=histogram)
    streaming.accumulate(accumulator, candidate, reference)
    return verdict.judge(accumulator, limit)
