"""What TensorRT has compiled or timed on one GPU. It saves seconds, and is always safe to lose."""

from contextlib import suppress
from pathlib import Path

from tensoracle_cli.cache import digest, layout
from tensoracle_cli.errors import TensoracleError
from tensoracle_cli.files import write_own

_DIGEST_LENGTH = 32


class KernelFile:
    """A digest, then TensorRT's own bytes: the library is never handed a damaged blob."""

    def __init__(self, entry: Path | None, identity: list[object]) -> None:
        self._in_entry = entry is not None
        self.path = (entry or layout.kernels()) / f"{digest.of_json(identity)[:16]}.kernels"

    def load(self) -> bytes | None:
        with suppress(OSError):
            content = self.path.read_bytes()
            blob = content[_DIGEST_LENGTH:]
            if digest.of_bytes(blob).encode() == content[:_DIGEST_LENGTH]:
                return blob
        return None

    def save(self, blob: bytes) -> None:
        with suppress(OSError, TensoracleError):
            if not self._in_entry:  # An entry that was pruned must not come back as a bare folder.
                self.path.parent.mkdir(parents=True, exist_ok=True)
            write_own(self.path, digest.of_bytes(blob).encode() + blob)
