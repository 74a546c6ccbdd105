"""How long-running work speaks to whoever started it, without printing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count


class Listener:
    """Receives notes and progress. The base class drops them."""

    def note(self, text: str) -> None:
        """Something worth knowing, such as a wait for another process."""

    def warn(self, text: str) -> None:
        """Something that may make a result differ from what the user expects."""

    def progress(self, task: str, done: int, total: int) -> None:
        """A task advanced. It is over when `done` reaches `total`."""

    @contextmanager
    def counting(self, task: str, total: int) -> Iterator[Callable[[], None]]:
        """Gives a function to call after each step."""
        done = count(1)
        self.progress(task, 0, total)
        try:
            yield lambda: self.progress(task, min(next(done), total - 1), total)
        finally:
            self.progress(task, total, total)
