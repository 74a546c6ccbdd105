"""What TensorRT has compiled or timed on one GPU. It saves seconds, and is always safe to lose."""

from contextlib import suppress
from pathlib import Path

from tensoracle_cli.cache import digest, layout
from tensoracle_cli.cache.remote.sharing import Sharing
from tensoracle_cli.errors import TensoracleError
from tensoracle_cli.files import write_own


class KernelFile:
    """A file of compiled kernels. One that belongs to a cache entry is shared through `remote`."""

    def __init__(self, entry: Path | None, identity: list[object], remote: Sharing | None = None) -> None:
        self._in_entry = entry is not None
        self._remote = remote
        self.similar: KernelFile | None = None  # Another file to start from. TensorRT takes the kernels that match.
        self.shipped: Path | None = None  # A copy in a folder of `optimize`'s, which is only read.
        self.path = (entry or layout.kernels()) / f"{digest.of_json(identity)[:16]}.kernels"

    def load(self) -> bytes | None:
        for path in filter(None, (self.path, self.shipped)):
            with suppress(OSError):
                if blob := digest.unsealed(path.read_bytes()):
                    return blob
        content = self._remote.fetch_kernels(self.path.parent.name, self.path.name) if self._remote else None
        if content and (blob := digest.unsealed(content)):
            self._write(content)
            return blob
        if content and self._remote:
            self._remote.listener.warn("the remote cache's compiled kernels are damaged; compiling them again")
        return None

    def save(self, blob: bytes) -> None:
        self._write(content := digest.sealed(blob))
        if self._remote:
            self._remote.share_kernels(self.path.parent.name, self.path.name, content)

    def _write(self, content: bytes) -> None:
        with suppress(OSError, TensoracleError):
            if not self._in_entry:  # An entry that was pruned must not come back as a bare folder.
                self.path.parent.mkdir(parents=True, exist_ok=True)
            write_own(self.path, content)
