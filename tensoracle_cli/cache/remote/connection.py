"""The store that TENSORACLE_REMOTE_CACHE names: list, get, put and remove, each within a time limit."""

import errno
import math
import os
import re
import threading
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

from tensoracle_cli.errors import InputError, TensoracleError
from tensoracle_cli.process import progress

T = TypeVar("T")

URL = "TENSORACLE_REMOTE_CACHE"
READ_ONLY = f"{URL}_READ_ONLY"
TIMEOUT = f"{URL}_TIMEOUT"
HOME = "cli-v1"
PAGE = 1000  # Objects in one request for a listing.
_OBJECT = re.compile(r"/[0-9a-f]{16}/[0-9a-f]{32}\.[^/]+$")
_FALSE = ("", "0", "false", "no", "off")  # Any other word is the safer meaning: read only.
_USUAL_TIMEOUT = 10.0
_SLOWEST = 4 << 20  # Bytes a second. A transfer gets time for its size at this rate, on top of the timeout.
_FULL = ("XMinioStorageFull", "XMinioAdminBucketQuotaExceeded", "QuotaExceeded", "InsufficientStorage")


class StoreError(TensoracleError):
    """A failure of the remote store. Its text is all ours, as a library's may quote a credential."""


class Connection:
    """Names are relative to the store's versioned folder."""

    def __init__(self, url: str) -> None:
        self._url = url
        self.shown = re.sub(r"[?#].*", "", re.sub(r"(^|(?<=://))(?!.*://).*@", "", url, flags=re.S))
        self.is_read_only = os.environ.get(READ_ONLY, "").strip().lower() not in _FALSE
        try:
            self._timeout = float(os.environ.get(TIMEOUT) or _USUAL_TIMEOUT)
        except ValueError:
            self._timeout = math.nan
        if not 0 < self._timeout <= 86400:
            raise InputError(f"{TIMEOUT} is a number of seconds, up to a day, not {os.environ[TIMEOUT]!r}")

    def sizes(self, folder: str = "") -> dict[str, int]:
        """The size of each object below the folder."""
        if self._bounded(lambda fs, _: _is_s3(fs)):
            return self._sizes_in_s3(folder)

        def listed(fs: Any, home: str) -> dict[str, int]:
            fs.invalidate_cache()
            try:
                found = fs.ls(f"{home}/{folder}", detail=True) if folder else fs.find(home, detail=True).values()
            except FileNotFoundError:
                return {}
            sizes = {each["name"]: each.get("size") for each in found if each["type"] == "file"}
            # A web server's listing is a page of links, with no sizes.
            sizes |= {name: fs.size(name) for name, size in sizes.items() if size is None and _OBJECT.search(name)}
            return {name.removeprefix(f"{home}/"): size for name, size in sizes.items() if isinstance(size, int)}

        return self._bounded(listed)

    def _sizes_in_s3(self, folder: str) -> dict[str, int]:
        """A page at a time, each within the time limit. s3fs would list a missing folder's whole parent."""

        def page(start: dict[str, str], fs: Any, home: str) -> tuple[dict[str, int], str | None]:
            bucket, _, root = home.partition("/")
            prefix = f"{root}/{folder}/" if folder else f"{root}/"
            found = fs.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, MaxKeys=PAGE, **start)
            sizes = {each["Key"].removeprefix(f"{root}/"): each["Size"] for each in found.get("Contents", ())}
            return sizes, found.get("NextContinuationToken")

        sizes, token = self._bounded(partial(page, {}))
        while token:
            more, token = self._bounded(partial(page, {"ContinuationToken": token}))
            sizes |= more
        return sizes

    def require_exists(self) -> None:
        """An object store has no folders, so there it is the bucket that must exist. Listing S3 tells that."""

        def look(fs: Any, home: str) -> None:
            if not fs.async_impl or _is_web(fs):
                fs.ls(home.removesuffix(HOME))
            elif not _is_s3(fs):
                fs.ls(home.partition("/")[0])

        self._bounded(look)

    def written_at(self, name: str) -> float:
        return self._bounded(lambda fs, home: fs.modified(f"{home}/{name}").timestamp())

    def get(self, name: str, size: int, most: int = 1 << 30) -> bytes | None:
        """Since it was listed with `size`, it may have been replaced, or have gone, which gives None."""

        def read(fs: Any, home: str) -> bytes | None:
            try:
                fs.invalidate_cache()
                if _is_web(fs):  # A plain web server serves no ranges, so the file comes as a stream.
                    with fs.open(f"{home}/{name}", "rb", block_size=0) as stream:
                        return _read_up_to(stream, most)
                with fs.open(f"{home}/{name}", "rb", cache_type="none") as file:
                    return file.read(min(file.size, most))
            except FileNotFoundError:
                return None

        return self._bounded(read, min(size, most))

    def put(self, name: str, content: bytes | Path, size: int = 0) -> None:
        """Whole or not at all. An object store sees to that itself, and elsewhere a rename does."""

        def write(fs: Any, home: str) -> None:
            if _is_web(fs):
                raise NotImplementedError
            path = first = f"{home}/{name}"
            if not fs.async_impl:
                fs.makedirs(path.rpartition("/")[0], exist_ok=True)
                first = f"{path}.{os.urandom(4).hex()}.partial"
            if isinstance(content, Path):
                fs.put_file(str(content), first)
            else:
                fs.pipe_file(first, content)
            if first != path:
                fs.mv(first, path)

        self._bounded(write, size if isinstance(content, Path) else len(content))

    def remove(self, name: str) -> None:
        def delete(fs: Any, home: str) -> None:
            try:
                fs.rm_file(f"{home}/{name}")
            except FileNotFoundError:
                return

        self._bounded(delete)

    @cached_property
    def _opened(self) -> tuple[Any, str]:
        import fsspec

        fs, root = fsspec.url_to_fs(self._url)
        return fs, f"{root.rstrip('/')}/{HOME}"

    def _import(self) -> None:
        """Before the clock starts: on a busy machine this takes seconds."""
        import fsspec

        protocol = fsspec.core.split_protocol(self._url.rpartition("::")[2])[0] or "file"
        try:
            fsspec.get_filesystem_class(protocol)
        except ImportError:
            needs = "the [s3] extra" if protocol in ("s3", "s3a") else f"fsspec's package for {protocol}"
            raise StoreError(f"the remote cache {self.shown} needs {needs}, which is not installed") from None
        except ValueError:
            raise StoreError(f"the remote cache {self.shown} is no URL that fsspec knows") from None

    def _bounded(self, work: Callable[[Any, str], T], size: int = 0) -> T:
        """Call the store within a time limit.

        On a thread that is left behind if it hangs. No library's own timeouts and retries add up to a bound.
        """
        results: list[T] = []
        failures: list[str] = []

        def run() -> None:
            try:
                results.append(work(*self._opened))
            except Exception as error:
                failures.append(_cause(error))

        self._import()
        seconds = self._timeout + size / _SLOWEST
        thread = threading.Thread(target=run, daemon=True)
        with progress.step("waiting for the remote cache"):
            thread.start()
            thread.join(min(seconds, threading.TIMEOUT_MAX))
        if not results:
            cause = failures[0] if failures else f"did not answer in {seconds:.3g} s"
            raise StoreError(f"the remote cache {self.shown} {cause}")
        return results[0]


def _read_up_to(stream: Any, most: int) -> bytes:
    content = bytearray()
    while len(content) < most and (part := stream.read(min(most - len(content), 1 << 20))):
        content += part
    return bytes(content)


def _is_web(fs: Any) -> bool:
    return "http" in fs.protocol


def _is_s3(fs: Any) -> bool:
    return "s3" in fs.protocol


def _cause(error: Exception) -> str:
    number = getattr(error, "errno", None)
    code = re.search(r"An error occurred \(([A-Za-z]{1,40})\)", str(error.__cause__))  # S3's own, as botocore has it.
    if number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) or (code and code[1] in _FULL):
        return "is full"
    if isinstance(error, NotImplementedError):
        return "can only be fetched from"
    if isinstance(error, PermissionError):
        return "refuses access"
    if isinstance(error, FileNotFoundError):
        return "does not exist"
    is_systems = isinstance(number, int) and number > 0
    return f"failed ({code[1] if code else os.strerror(number or 0) if is_systems else type(error).__name__})"
