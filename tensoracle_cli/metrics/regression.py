"""Comparing a result with the JSON of an earlier one."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensoracle_cli.errors import InputError, UnsupportedError
from tensoracle_cli.files import read_text
from tensoracle_cli.metrics.limits import checked_limit
from tensoracle_cli.metrics.row_metrics import ROW_METRICS
from tensoracle_cli.metrics.verdict import Verdict

MAX_BYTES = 64 << 20
DEFAULT_SHARE = 0.1
_NOISE = 1e-6  # Two CPUs' float32 sums differ by this much.


@dataclass(frozen=True)
class Change:
    """An error or a time, where less is better."""

    output: str | None
    figure: str
    old: float
    new: float | None  # None where it is not finite.
    regressed: bool


@dataclass(frozen=True)
class Earlier:
    path: Path
    report: Mapping[str, Any]
    share: float

    def require_same(self, what: str, *keys: str, now: str) -> None:
        if self.at(*keys) != now:
            raise InputError(
                f"{self.path} is from {what}, so the two cannot be compared",
                hint="Run the old model on this, with --json, for a new baseline.",
            )

    def nothing_in_common(self) -> UnsupportedError:
        return UnsupportedError(
            f"{self.path} has none of the precisions and outputs that were run",
            hint="Run the old model at these precisions, with --json, for a new baseline.",
        )

    def at(self, *keys: str) -> Any:
        found: Any = self.report
        for key in keys:
            found = found.get(key) if isinstance(found, dict) else None
        return found

    def number(self, *keys: str) -> float | None:
        found = self.at(*keys)
        return float(found) if type(found) in (int, float) and abs(found) < 1e300 else None

    def change(self, output: str | None, figure: str, old: float, new: float | None) -> Change:
        return Change(output, figure, old, new, new is None or new - old > max(self.share * old, _NOISE))

    def errors(self, precision: str, side: str, verdicts: Mapping[str, Verdict]) -> Iterator[Change]:
        """The relative L2 error, and each row metric that has a limit. A floor counts by its distance from 1."""
        for output, verdict in verdicts.items():
            figures = [("relative_l2_error", "rel L2", False)]
            figures += [(m.figure, m.title, m.is_floor) for m in ROW_METRICS if m.limit in verdict.limit.rows]
            for name, title, is_floor in figures:
                old = self.number("precisions", precision, side, output, name)
                new = getattr(verdict.comparison, name)
                if old is not None and is_floor:
                    yield self.change(output, f"1 - {title}", 1 - old, None if new is None else 1 - new)
                elif old is not None:
                    yield self.change(output, title, old, new)


def load_earlier(path: Path | None, share: float | None, command: str) -> Earlier | None:
    if path is None:
        if share is not None:
            raise InputError("--max-regression goes with --baseline")
        return None
    share = DEFAULT_SHARE if share is None else checked_limit("--max-regression", share)
    text = read_text(path, MAX_BYTES)
    try:
        earlier = Earlier(path, json.loads(text), share)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}", hint=f"`tensoracle {command} --json` writes one.") from None
    if earlier.at("command") != command or not isinstance(earlier.at("precisions"), dict):
        raise InputError(
            f"{path} is not a result of `tensoracle {command} --json` that records its data",
            hint="Run the old model again with this release.",
        )
    return earlier
