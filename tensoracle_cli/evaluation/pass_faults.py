"""Telling a fault in one of our passes from the error of a precision."""

import shlex
from dataclasses import dataclass

from tensoracle_cli.evaluation.reference import Fp32Reference
from tensoracle_cli.metrics.limits import Limits
from tensoracle_cli.passes.unused_rows import skip_unused_rows
from tensoracle_cli.process import progress
from tensoracle_cli.quantization import equivalence
from tensoracle_cli.quantization.placement import Placement


@dataclass(frozen=True)
class PassFault:
    made_by: str
    layer: str
    error: float  # Relative L2, of that layer's result.

    def __str__(self) -> str:
        return (
            f"the fault is tensoracle's, not the precision's: with no rounding at all, its pass {self.made_by} "
            f"changes layer {self.layer!r} by {self.error:.3g} in relative L2"
        )

    @property
    def way_round(self) -> str:
        if self.made_by == skip_unused_rows.__name__:
            return f"make the input of {self.layer!r} an output too, so that the pass leaves it alone"
        return f"--keep {shlex.quote(self.layer)} leaves that layer out of the pass"


def find_pass_fault(fp32: Fp32Reference, placement: Placement, limits: Limits) -> PassFault | None:
    """`fp32` has one sample. The passes are taken one by one only if together they change an output."""
    with progress.step("checking the passes without their rounding"):
        stages = list(equivalence.stages(placement))
        if not stages:
            return None
        unrounded = fp32.evaluate(fp32.oracle(stages[-1].after))
        verdicts = fp32.tally(unrounded, fp32.outputs, limits, placement.precision).values()
        explained = sum(stage.tolerance.relative for stage in stages)
        errors = [verdict.comparison.relative_l2_error for verdict in verdicts]
        if all(error is not None and error <= explained for error in errors):
            return None
        as_written = {node.index: node.name for node in placement.plain.nodes}
        for stage in stages:
            if fault := equivalence.fault_in(stage, fp32.batch(0), fp32.backend):
                return PassFault(fault.made_by, as_written[fault.layer.index], fault.error)
    return None
