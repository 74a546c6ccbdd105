"""No command writes over a file that it has read, however it came to read it.

An audit hook sees each file that Python opens. What C code or a child process reads is told to `note_read`.
"""

import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from tensoracle_cli.errors import InputError

_Identity = tuple[int, int]


@dataclass
class _Files:
    unsorted: list[str] = field(default_factory=list)  # Read since the last check.
    read: dict[_Identity, str] = field(default_factory=dict)
    claimed: dict[_Identity, Path] = field(default_factory=dict)


_files: _Files | None = None


@contextmanager
def watching() -> Iterator[None]:
    """Watch the files that are read, for the length of one command."""
    _install_audit_hook()
    with _using(_Files()):
        yield


@contextmanager
def unwatched() -> Iterator[None]:
    """Stop watching, for a look at an old output to see whether it may be replaced."""
    with _using(None):
        yield


def note_read(path: str | bytes | os.PathLike[str]) -> None:
    if _files:
        name = os.fsdecode(path)
        _files.unsorted.append(name if os.path.isabs(name) else os.path.join(os.getcwd(), name))


def claim(path: Path) -> None:
    """Name an output. Call it before the work, to fail early, and again before writing."""
    require_claims_unread()
    if _files and (identity := _identity(path)):
        _files.claimed[identity] = path
        _require_unread(_files, identity)


def require_claims_unread() -> None:
    while _files and _files.unsorted:
        if identity := _identity(path := _files.unsorted.pop()):
            _files.read[identity] = path
            _require_unread(_files, identity)


def _require_unread(files: _Files, identity: _Identity) -> None:
    read = files.read.get(identity)
    output = files.claimed.get(identity)
    # An inode's number is used again once its file has gone.
    if read and output and _identity(read) == _identity(output) == identity:
        raise InputError(f"will not overwrite {output}: this command reads it", hint="Choose another name.")


def _identity(path: str | Path) -> _Identity | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


@contextmanager
def _using(files: _Files | None) -> Iterator[None]:
    global _files
    before = _files
    _files = files
    try:
        yield
    finally:
        _files = before


@cache
def _install_audit_hook() -> None:
    """An audit hook cannot be removed, so there is one, idle between commands."""

    def hook(event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(args[0], int) and not args[2] & (os.O_WRONLY | os.O_TRUNC):
            note_read(args[0])

    sys.addaudithook(hook)
