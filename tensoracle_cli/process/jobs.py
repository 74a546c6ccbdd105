"""Running a function in a process of its own. Every process that tensoracle starts comes from here.

That contains a crash in native code, and keeps PyTorch, which never gives its memory back, out of the command.
"""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from importlib import import_module
from multiprocessing.context import SpawnContext
from typing import Any, TypeVar

import pebble

from tensoracle_cli.errors import CrashError, ExecutionError, TensoracleError, summary
from tensoracle_cli.process import progress
from tensoracle_cli.process.streams import secure_streams

T = TypeVar("T")
_OBJECTS_BETWEEN_COLLECTIONS = 50_000  # At Python's default, a tenth of an export's time goes in seeking garbage.
# What a new Python needs in its environment, only as it starts.
_AT_THE_START = {
    "PYTHONSAFEPATH": __name__,  # It imports no user's file in the working folder, such as `random.py`.
    "PYTHONWARNINGS": "ignore:resource_tracker",  # The locks of a job that was killed are cleared without a word.
}
_MEANWHILE: ContextVar[Callable[[], object]] = ContextVar("meanwhile", default=lambda: None)


class _KeepsLocks(SpawnContext):
    """Pebble drops a pool's locks before it ends its processes. One that is just starting would print a traceback."""

    def __init__(self) -> None:
        self.locks: list[Any] = []

    def RLock(self) -> Any:
        self.locks.append(super().RLock())
        return self.locks[-1]


def start(function: Callable[..., T], *arguments: Any, may_fork: bool = False) -> Future[T]:
    """Start a job. Cancelling its future kills it.

    A fork keeps the command's open files, such as /dev/fd/3. It is safe only before any thread or GPU is in use.
    """
    context = multiprocessing.get_context("fork" if may_fork and sys.platform == "linux" else "spawn")
    with _starting():
        return pebble.concurrent.process(context=context, daemon=False)(_run)(function, *arguments)


@contextmanager
def pool(workers: int, *, reuses: bool = False, imports: str = __name__) -> Iterator[Callable[..., Future[Any]]]:
    """Give a function that queues a job, as `start` starts one. Leaving the block kills the unfinished jobs.

    Each job has a process of its own, unless the pool `reuses` one until it crashes or passes a job's `timeout`.
    The first job starts all the processes, and each `imports` a module while it has no job.
    """
    context = _KeepsLocks()
    with _starting():
        processes = pebble.ProcessPool(workers, 0 if reuses else 1, import_module, (imports,), context)
        try:
            yield lambda *call, timeout=None: processes.schedule(_run, call, timeout=timeout)
        finally:
            processes.stop()
            processes.join()
            context.locks.clear()


@contextmanager
def meanwhile(work: Callable[[], object]) -> Iterator[None]:
    """Give the command some work for when it would wait for a job inside the block. It is called at each such wait."""
    token = _MEANWHILE.set(work)
    try:
        yield
    finally:
        _MEANWHILE.reset(token)


def before_waiting() -> None:
    _MEANWHILE.get()()


def result_of(job: Future[T], doing: str | None, *, who: str = "the process", hint: str | None = None) -> T:
    """Wait for a job, and raise what it raised. `doing` completes "crashed while"."""
    try:
        return job.result()
    except pebble.ProcessExpired as ended:
        raise _crash_error(ended.exitcode, doing, who, hint) from None
    except TensoracleError:
        raise
    except Exception as error:
        raise ExecutionError(f"{doing} failed: {summary(error)}") from error


def in_child(doing: str, generator: Callable[..., Iterable[T]], *arguments: Any) -> Generator[T, None, None]:
    """Run a generator as a job, and give each of its values as it comes."""
    reader, writer = multiprocessing.Pipe(duplex=False)
    with progress.step(doing), reader:
        with writer:
            job = start(_send_all, writer, generator, arguments)
        try:
            before_waiting()
            with suppress(EOFError, OSError):
                while True:
                    yield reader.recv()
            result_of(job, doing)
        finally:
            job.cancel()


def be_silent() -> None:
    """Drop all that a job prints. The command itself shows whatever the model's code does."""
    with open(os.devnull, "wb") as nowhere:
        for descriptor in (1, 2):
            os.dup2(nowhere.fileno(), descriptor)


def _send_all(writer: Any, generator: Callable[..., Iterable[object]], arguments: tuple[Any, ...]) -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    secure_streams()
    os.dup2(2, 1)  # The command's stdout may be JSON.
    sys.stdout = sys.stderr
    with writer:
        for value in generator(*arguments):
            writer.send(value)


def _run(function: Callable[..., T], *arguments: Any) -> T:
    """Call the function in the new process, which ends if its parent does."""
    _restore_the_environment()
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    try:
        return function(*arguments)
    except TensoracleError as error:
        error.add_note(traceback.format_exc())  # For --debug.
        raise


def _end_with_the_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


@contextmanager
def _starting() -> Iterator[None]:
    """Set the variables of `_AT_THE_START` for the length of the block, except those that the user has set."""
    for name, value in _AT_THE_START.items():
        os.environ.setdefault(name, value)
    try:
        yield
    finally:
        _restore_the_environment()


def _restore_the_environment() -> None:
    for name, value in _AT_THE_START.items():
        if os.environ.get(name) == value:
            del os.environ[name]


def _crash_error(status: int | None, doing: str | None, who: str, hint: str | None) -> ExecutionError:
    """Describe how a process ended. `status` is its exit code, which is negative for a signal."""
    during = f" while {doing}" if doing else ""
    if status == -9:
        return ExecutionError(f"the process was killed{during}", hint="The system does that when memory runs out.")
    how = f"a sudden exit with code {status}"
    if status and status > 0xFF:  # One of Windows' exceptions.
        how = f"exception {status:#x}"
    elif status and status < 0:
        how = f"signal {-status}, {signal.strsignal(-status)}"
    return CrashError(f"{who} crashed{during} ({how})", hint=hint)
