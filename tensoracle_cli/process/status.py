"""The file in which a command keeps what it is doing, so that its supervisor can read that even after a crash."""

import json
import os
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tensoracle_cli.errors import TensoracleError

_COUNTS_EVERY = 0.1  # Seconds.


@dataclass
class Status:
    steps: list[dict[str, Any]] = field(default_factory=list)  # Outermost first: the arguments of `progress.step`.
    parts: list[str] = field(default_factory=list)
    counts: dict[str, list[int]] = field(default_factory=dict)  # Task -> done, total.
    scratch: list[str] = field(default_factory=list)
    exit_code: int | None = None
    takes_ctrl_c: list[bool] = field(default_factory=list)

    @classmethod
    def read(cls, descriptor: int) -> "Status":
        """Read a status file. Raises ValueError where it meets a write that is under way."""
        line = os.pread(descriptor, os.fstat(descriptor).st_size, 0).partition(b"\n")[0]
        return cls(**json.loads(line or b"{}"))


class StatusFile:
    def __init__(self, descriptor: int, crashed: Mapping[str, TensoracleError], started: float) -> None:
        """`crashed` has the parts that have ended an earlier attempt at this command, which began at `started`."""
        self.status = Status()
        self.crashed = crashed
        self.started = started
        self._descriptor = descriptor
        self._owner = os.getpid()
        self._written_at = 0.0
        self._lock = threading.RLock()

    def count(self, task: str, done: int, total: int) -> None:
        with self._lock:
            if done < total:
                self.status.counts[task] = [done, total]
            else:
                self.status.counts.pop(task, None)
            if time.monotonic() - self._written_at > _COUNTS_EVERY:
                self.write()

    def write(self) -> None:
        if os.getpid() == self._owner:  # A recipe may fork.
            with self._lock:
                os.pwrite(self._descriptor, json.dumps(vars(self.status)).encode() + b"\n", 0)
                self._written_at = time.monotonic()
