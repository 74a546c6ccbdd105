"""What a checkpoint and a file with `module(path)` have in common: an export that is proved, and then cached."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensoracle_cli.errors import BuildError
from tensoracle_cli.process.child import in_child
from tensoracle_cli.sources.pytorch import exports
from tensoracle_cli.sources.pytorch.exports import Export, Traced

if TYPE_CHECKING:
    from tensoracle_cli.network.library import Loaded

# It writes the ONNX file at a path, in a child process. It gives a Traced, and then each Probe.
Tracer = Callable[[Path], Iterator[Any]]


class PyTorchModel(ABC):
    def __init__(self, name: str) -> None:
        self.name = name
        self._export: Export | None = None

    @abstractmethod
    def files(self) -> list[Path]:
        """The model's own files."""

    @abstractmethod
    def identity(self) -> object:
        """All that shapes the export, apart from the exporters and from what the user's code turns out to read."""

    @abstractmethod
    def tracer(self) -> Tracer:
        """A function that can be pickled."""

    def warnings(self) -> list[str]:
        return []

    def key(self) -> str:
        return exports.key_for(self.identity())

    def export(self, library: "Loaded") -> Export:
        """Find the export, or make it. `library` parses it for its proof."""
        if self._export is None:
            key = self.key()
            self._export = exports.obtain(key, self.name, partial(self._write, key, library))
        return self._export

    def _write(self, key: str, library: "Loaded", path: Path) -> Traced:
        from tensoracle_cli.sources.pytorch.proof import prove

        traced, *probes = in_child(f"exporting {self.name}", self.tracer(), path)
        prove(self.name, path, probes, library)
        if self.key() != key or traced.reading.files_changed():
            raise BuildError(f"a file changed while {self.name} was being exported", hint="Run it again.")
        return traced
