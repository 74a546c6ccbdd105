"""What this process is doing, kept where its supervisor can read it, even after a crash.

With no supervisor, as in the Python API, none of this has any effect.
"""

import json
import os
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from tensoracle_cli.errors import TensoracleError

T = TypeVar("T")

_COUNTS_EVERY = 0.1  # Seconds.


@dataclass
class State:
    steps: list[dict[str, Any]] = field(default_factory=list)  # Outermost first: the arguments of `step`.
    parts: list[str] = field(default_factory=list)
    counts: dict[str, list[int]] = field(default_factory=dict)  # Task -> done, total.
    scratch: list[str] = field(default_factory=list)
    exit_code: int | None = None
    takes_ctrl_c: list[bool] = field(default_factory=list)

    @classmethod
    def read(cls, descriptor: int) -> "State":
        """Raises ValueError where it meets a write that is under way."""
        line = os.pread(descriptor, os.fstat(descriptor).st_size, 0).partition(b"\n")[0]
        return cls(**json.loads(line or b"{}"))


_state = State()
_descriptor: int | None = None
_owner = 0
_crashed: Mapping[str, TensoracleError] = {}
_published = 0.0
_lock = threading.RLock()


def report_to(descriptor: int, crashed: Mapping[str, TensoracleError]) -> None:
    """`crashed` has the parts that have ended an earlier attempt at this command."""
    global _descriptor, _owner, _crashed
    _descriptor, _owner, _crashed = descriptor, os.getpid(), crashed


def finish(exit_code: int) -> None:
    _state.exit_code = exit_code
    _publish()


@contextmanager
def step(doing: str, *, in_tensorrt: bool = False, hint: str | None = None) -> Iterator[None]:
    """`doing` completes "crashed while". `hint` is the way round a crash in it."""
    with _listed(_state.steps, {"doing": doing, "in_tensorrt": in_tensorrt, "hint": hint}):
        yield


@contextmanager
def part(name: str) -> Iterator[None]:
    """Work that the command can do without. After a crash in it the command starts again, and this raises instead."""
    if name in _crashed:
        raise _crashed[name]
    with _listed(_state.parts, name):
        yield


@contextmanager
def scratch(*paths: Path) -> Iterator[None]:
    """Files or folders that must go if the process is killed inside the block."""
    if not paths:
        yield
        return
    with _listed(_state.scratch, os.path.abspath(paths[0])), scratch(*paths[1:]):
        yield


@contextmanager
def taking_ctrl_c() -> Iterator[None]:
    """A first Ctrl-C is passed on to this process, which is to finish by itself."""
    with _listed(_state.takes_ctrl_c, True):
        yield


def count(task: str, done: int, total: int) -> None:
    if _descriptor is None:
        return
    with _lock:
        if done < total:
            _state.counts[task] = [done, total]
        else:
            _state.counts.pop(task, None)
        if time.monotonic() - _published > _COUNTS_EVERY:
            _publish()


def counted(task: str, items: Iterable[T], like: Sized) -> Iterator[T]:
    """There are as many items as `like` has."""
    count(task, 0, len(like))
    try:
        for done, item in enumerate(items, 1):
            yield item
            count(task, done, len(like))
    finally:
        count(task, len(like), len(like))


@contextmanager
def _listed(items: list[T], item: T) -> Iterator[None]:
    if _descriptor is None:
        yield
        return
    items.append(item)
    _publish()
    try:
        yield
    finally:
        items.remove(item)
        _publish()


def _publish() -> None:
    global _published
    if _descriptor is not None and os.getpid() == _owner:  # A recipe may fork.
        with _lock:
            os.pwrite(_descriptor, json.dumps(vars(_state)).encode() + b"\n", 0)
            _published = time.monotonic()
