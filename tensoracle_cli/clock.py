"""A time limit that a search checks, so that it can stop and keep its best."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tensoracle_cli import activity
from tensoracle_cli.events import Listener


class OutOfTime(BaseException):
    """Like KeyboardInterrupt, it is no fault of the work that it passes through."""


class Clock(Listener):
    """Passes all on to a listener. Any report of progress is a moment at which the work may be stopped."""

    def __init__(self, seconds: float | None, listener: Listener) -> None:
        self._end, self._listener = None if seconds is None else time.monotonic() + seconds, listener
        self.is_interrupted, self.has_stopped, self._is_running = False, False, False

    def note(self, text: str) -> None:
        self._listener.note(text)

    def warn(self, text: str) -> None:
        self._listener.warn(text)

    def progress(self, task: str, done: int, total: int) -> None:
        self._listener.progress(task, done, total)
        if done < total:
            self.check()

    def check(self) -> None:
        if self._is_running and (self.is_interrupted or (self._end is not None and time.monotonic() >= self._end)):
            raise OutOfTime

    @contextmanager
    def running(self) -> Iterator[None]:
        """The block ends early at the limit, or at a first Ctrl-C."""
        is_main = threading.current_thread() is threading.main_thread()
        before = signal.getsignal(signal.SIGINT) if is_main else signal.SIG_IGN
        if before != signal.SIG_IGN:
            signal.signal(signal.SIGINT, lambda *_: self._interrupt(before is signal.default_int_handler))
        self._is_running = True
        try:
            with activity.taking_ctrl_c():
                yield
        except OutOfTime:
            self.has_stopped = True
        finally:
            self._is_running = False
            if before != signal.SIG_IGN:
                signal.signal(signal.SIGINT, before)

    def _interrupt(self, is_alone: bool) -> None:
        """Under a supervisor one Ctrl-C may come twice, and it is the supervisor that acts on a second."""
        if self.is_interrupted and is_alone:
            raise KeyboardInterrupt
        self.is_interrupted = True
