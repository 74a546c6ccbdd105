"""Content digests (XXH3, 128 bits), remembered for big files."""

import json
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import xxhash

from tensoracle_cli.cache import layout
from tensoracle_cli.errors import TensoracleError
from tensoracle_cli.files import unreadable, write_own

REMEMBER_FROM_BYTES = 1 << 20
# A file written twice within one tick of the file system's clock keeps its times. FAT's tick is the longest.
SETTLED_AFTER_NS = 2_000_000_000
_HEX_DIGITS = 32


def of_bytes(data: bytes | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def of_json(value: Any) -> str:
    return of_bytes(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())


def of_file(path: Path, *, remember: bool = True) -> str:
    """The digest of a file's contents.

    Raises OSError. With `remember`, a big file that has not changed since it was hashed is not read.
    """
    with open(path, "rb", buffering=0) as file:
        started = time.time_ns()
        status = os.fstat(file.fileno())
        # On Windows ctime is the time of creation, so it cannot show an edit that kept mtime.
        remember = remember and status.st_size >= REMEMBER_FROM_BYTES and os.name != "nt"
        if remember and (known := _recall(path, status)):
            return known
        hasher = xxhash.xxh3_128()
        buffer = memoryview(bytearray(1 << 18))
        while count := file.readinto(buffer):
            hasher.update(buffer[:count])
        unchanged = _identity(os.fstat(file.fileno())) == _identity(status)
    if remember and unchanged and started - status.st_ctime_ns > SETTLED_AFTER_NS:
        _remember(path, status, hasher.hexdigest())
    return hasher.hexdigest()


def _identity(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino, status.st_dev]


def _memo(path: Path) -> Path:
    return layout.memos() / f"{of_bytes(os.fsencode(os.path.realpath(path)))}.json"


def _recall(path: Path, status: os.stat_result) -> str | None:
    with suppress(OSError, ValueError, TypeError):
        identity, digest, checksum = json.loads(_memo(path).read_bytes())
        if identity == _identity(status) and checksum == of_json([identity, digest]):
            return str(digest)
    return None


def _remember(path: Path, status: os.stat_result, digest: str) -> None:
    fact = [_identity(status), digest]
    with suppress(OSError, TensoracleError):  # The cache may be read-only or full, and a memo is safe to lose.
        layout.memos().mkdir(parents=True, exist_ok=True)
        write_own(_memo(path), json.dumps([*fact, of_json(fact)]).encode())


def forget(path: Path) -> None:
    with suppress(OSError):
        _memo(path).unlink()


def of_files(paths: Iterable[Path]) -> list[str]:
    """The digests of files that the user named."""
    try:
        return [of_file(path) for path in paths]
    except OSError as error:
        raise unreadable(Path(error.filename), error) from None


@cache
def of_own_code() -> str:
    """A digest of this package's source."""
    package = Path(__file__).parent.parent
    sources = sorted(
        os.path.join(at, name) for at, _, names in os.walk(package) for name in names if name[-3:] == ".py"
    )
    return of_json([of_bytes(Path(source).read_bytes()) for source in sources])


def sealed(blob: bytes) -> bytes:
    """The bytes after their own digest, so that TensorRT is never handed a damaged blob."""
    return of_bytes(blob).encode() + blob


def unsealed(content: bytes | None) -> bytes | None:
    """The bytes that were sealed. None where they are damaged."""
    content = content or b""
    blob = content[_HEX_DIGITS:]
    return blob if of_bytes(blob).encode() == content[:_HEX_DIGITS] else None
