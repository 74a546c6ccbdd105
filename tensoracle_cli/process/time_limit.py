"""A time limit on a search, which then stops and keeps its best."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tensoracle_cli.process import progress


class OutOfTime(BaseException):
    """The time limit has passed. Like KeyboardInterrupt, it is no fault of the work that it passes through."""


class TimeLimit:
    """Cancels a search at a time, or at a first Ctrl-C. The time counts from the start of the command."""

    def __init__(self, seconds: float | None) -> None:
        self._watchers = progress.watchers()
        status_file = self._watchers.status_file
        self._start = status_file.started if status_file else time.monotonic()
        self._seconds = math.inf if seconds is None else seconds
        self._seconds_shown = -1
        self.is_interrupted = False
        self.has_deadline = seconds is not None
        self.has_stopped = False

    @contextmanager
    def running(self) -> Iterator[None]:
        """End the block early, at the first report of progress after the limit."""
        is_main = threading.current_thread() is threading.main_thread()
        before = signal.getsignal(signal.SIGINT) if is_main else signal.SIG_IGN
        if before != signal.SIG_IGN:
            signal.signal(signal.SIGINT, lambda *_: self._interrupt(before is signal.default_int_handler))
        try:
            with progress.taking_ctrl_c(), progress.watched(check=self._check):
                yield
        except OutOfTime:
            self.has_stopped = True
        finally:
            self._show(self._seconds)
            if before != signal.SIG_IGN:
                signal.signal(signal.SIGINT, before)

    def _check(self) -> None:
        spent = time.monotonic() - self._start
        if self.is_interrupted or spent >= self._seconds:
            raise OutOfTime
        if int(spent) != self._seconds_shown:
            self._seconds_shown = int(spent)
            self._show(self._seconds_shown)

    def _show(self, spent: float) -> None:
        if math.isfinite(self._seconds):
            self._watchers.count("seconds of the time limit", math.ceil(spent), math.ceil(self._seconds))

    def _interrupt(self, is_alone: bool) -> None:
        """Handle Ctrl-C. Under a supervisor one may come twice, and it is the supervisor that acts on a second."""
        if self.is_interrupted and is_alone:
            raise KeyboardInterrupt
        self.is_interrupted = True
