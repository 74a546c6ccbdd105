"""What TensorRT has compiled or timed on one GPU. It saves seconds, and is always safe to lose."""

from contextlib import suppress
from pathlib import Path

from tensoracle_cli.cache import digest, layout
from tensoracle_cli.cache.remote import sharing
from tensoracle_cli.errors import TensoracleError
from tensoracle_cli.files import write_own

_DIGEST_LENGTH = 32


def blob_of(content: bytes | None) -> bytes | None:
    """A file is a digest, then TensorRT's own bytes: the library is never handed a damaged blob."""
    blob = (content or b"")[_DIGEST_LENGTH:]
    return blob if content and digest.of_bytes(blob).encode() == content[:_DIGEST_LENGTH] else None


class KernelFile:
    """One that belongs to an entry is shared with it, where there is a remote cache."""

    def __init__(self, entry: Path | None, identity: list[object]) -> None:
        self._in_entry, self._remote = entry is not None, sharing.current() if entry else None
        self.path = (entry or layout.kernels()) / f"{digest.of_json(identity)[:16]}.kernels"

    def load(self) -> bytes | None:
        with suppress(OSError):
            if blob := blob_of(self.path.read_bytes()):
                return blob
        content = self._remote.fetch_kernels(self.path.parent.name, self.path.name) if self._remote else None
        if content and (blob := blob_of(content)):
            self._write(content)
            return blob
        if content and self._remote:
            self._remote.listener.warn("the remote cache's compiled kernels are damaged; compiling them again")
        return None

    def save(self, blob: bytes) -> None:
        self._write(content := digest.of_bytes(blob).encode() + blob)
        if self._remote:
            self._remote.share_kernels(self.path.parent.name, self.path.name, content)

    def _write(self, content: bytes) -> None:
        with suppress(OSError, TensoracleError):
            if not self._in_entry:  # An entry that was pruned must not come back as a bare folder.
                self.path.parent.mkdir(parents=True, exist_ok=True)
            write_own(self.path, content)
