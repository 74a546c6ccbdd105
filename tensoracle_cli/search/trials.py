"""The records of a search: what is known of each config that it has tried, and the jobs that find out more."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from tensoracle_cli.errors import TensoracleError
from tensoracle_cli.ir.precision import FP32, AnyPrecision, Format, Precision
from tensoracle_cli.metrics.verdict import Verdicts
from tensoracle_cli.model.config import BuildConfig, Detour
from tensoracle_cli.quantization.policy import Rule
from tensoracle_cli.quantization.shares import Shares
from tensoracle_cli.search.variations import Variation

Rules = tuple[Rule, ...]
Ladder = Sequence[tuple[Rules, Precision]]  # In turn: the rules to start from, and the precision to widen layers to.


class Status(Enum):
    UNJUDGED = auto()
    FAILED = auto()
    PASSED = auto()  # On the held-out samples.
    CONFIRMED = auto()  # On all the samples, and any engine agrees with the oracle.


class Action(Enum):
    """What a job does to a trial. The value completes "crashed while"."""

    PREPARE = "preparing"  # Complete its config, and start building its plan.
    DESCRIBE = "lowering"  # Find its shares and its size.
    JUDGE_ONE_SAMPLE = "trying"
    CHECK_SAMPLES = "checking the samples on"
    PREDICT = "predicting"  # Have the oracle's outputs ready for its confirming.
    JUDGE = "judging"
    TIME = "timing"
    CONFIRM = "confirming"
    RETIME = "timing again"  # In turns with the job's other trials.
    # These make new trials from it.
    FIT = "fitting"
    DROP_FUSED_PAIRS = "dropping the fused pairs of"
    WIDEN = "widening"
    VARY_PROFILES = "choosing profiles for"
    TRY_PLAIN_FORM = "taking the plain form of"
    FIND_DETOUR = "looking for the fault in the engine of"
    VARY_LOWERINGS = "varying"
    COMBINE = "combining the changes to"


class HostTime(NamedTuple):
    """The host's part of the whole job. It is the same at every precision."""

    ms: float = 0.0  # For as many items as a trial's `gpu_ms` is.
    overlaps: bool = False  # With many items, the host and the GPU work at once.


@dataclass(frozen=True, eq=False)
class Trial:
    precision: AnyPrecision
    config: BuildConfig = field(default_factory=BuildConfig)  # With its scales, rules and changes.
    number: int = 0  # Its place in the search's list.
    parent: int | None = None  # The trial that it repairs or varies.
    status: Status = Status.UNJUDGED
    done: frozenset[Action] = frozenset()
    reason: str | None = None  # Why it failed, or could not be judged.
    failure: TensoracleError | None = None  # The error that ended it.
    is_by_passes: bool = False  # The passes place its types, so it can be fitted and widened.
    is_as_written: bool = False  # It is a Q/DQ file with its own pairs.
    needs_scales: bool = False  # It cannot be judged until it is fitted. Placeholder scales let it be timed.
    scales: Path | None = None  # What fitting added to the config.
    has_fused_pairs: bool = False  # The search has added them, and may drop them.
    rules: Rules = ()  # What widening added.
    detour: Detour | None = None  # What was added so that TensorRT would not fail on it.
    changes: Sequence[Variation] = ()  # What the search for speed added.
    predicted: Verdicts | None = None  # On held-out samples, from the oracle.
    measured: Verdicts | None = None  # Likewise, from its engine.
    samples_judged: int = 0  # How many of the held-out samples those figures are of.
    error: float | None = None  # The relative L2 error of the worst output that has a limit.
    misses_by: float = 0  # Its errors are surely over this many times the limits.
    is_engine_wrong: bool = False  # It errs by more than its precision explains.
    has_margin: bool = False  # It was confirmed with room to spare.
    shares: Shares = field(default_factory=Shares)
    weight_bytes: int = 0
    is_named: bool = False  # The user has asked for its precision.
    estimate: float | None = None  # With no GPU: its time, as a share of fp16's.
    gpu_ms: float | None = None  # For one sample's worth of items, or for one item where the goal is latency.
    host: HostTime = HostTime()  # noqa: RUF009 (it is a tuple)
    gain: float | None = None  # Of its changes: its parent's time over its own, taken in turns.

    def __str__(self) -> str:
        return f"{self.precision} with {self.description}" if self.changes else str(self.precision)

    @property
    def description(self) -> str:
        return ", ".join(change.description for change in self.changes)

    @property
    def goal_ms(self) -> float | None:
        """The time that the search minimizes."""
        if self.gpu_ms is None:
            return None
        return max(self.gpu_ms, self.host.ms) if self.host.overlaps else self.gpu_ms + self.host.ms

    @property
    def passed(self) -> bool | None:
        return None if self.status is Status.UNJUDGED else self.status is not Status.FAILED

    @property
    def judged(self) -> Verdicts:
        return self.measured or self.predicted or Verdicts()

    @property
    def placed(self) -> Precision | None:
        """The precision, if the passes place it."""
        is_placed = self.is_by_passes and self.precision != FP32
        return self.precision if is_placed and isinstance(self.precision, Precision) else None

    @property
    def format(self) -> Format | None:
        return self.placed.format if self.placed else None

    @property
    def is_named_format(self) -> bool:
        """Whether the user has asked for its format, and some layer has it, or may once it is fitted."""
        return self.is_named and (bool(self.shares.quantized) or (self.needs_scales and not self.weight_bytes))

    def can(self, action: Action) -> bool:
        """Whether an action has yet to be done to it."""
        return action not in self.done and self.failure is None


class Job(NamedTuple):
    action: Action
    trial: Trial
    others: Sequence[Trial] = ()  # To time beside it, or whose changes to combine.
    ladder: Ladder = ()
    is_required: bool = False  # It runs whatever the time limit says, so that there is always a result.
    is_alone: bool = False  # The plans of all other precisions wait for what this trial's times show.
