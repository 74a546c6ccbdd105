"""Saying how a process ended that should not have."""

import signal

from tensoracle_cli.errors import ExecutionError


def crash_error(status: int, doing: str | None, *, who: str = "the process", hint: str | None = None) -> ExecutionError:
    """`status` is its exit code, which is negative for a signal. `doing` completes "crashed while"."""
    during = f" while {doing}" if doing else ""
    if status == -signal.SIGKILL:
        return ExecutionError(f"the process was killed{during}", hint="The system does that when memory runs out.")
    how = f"signal {-status}, {signal.strsignal(-status)}" if status < 0 else f"a sudden exit with code {status}"
    return ExecutionError(f"{who} crashed{during} ({how})", hint=hint)
