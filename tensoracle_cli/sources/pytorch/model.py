"""What a checkpoint and a file with `module(path)` have in common: an export that is proved, and then cached."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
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

    @abstractmethod
    def loader(self) -> Callable[[], Any]:
        """A function that can be pickled, and gives the module as its users would run it."""

    def timed(self, batches: Sequence[Mapping[str, Any]], runs: int) -> dict[str, list[float] | str]:
        """By each way of running it in PyTorch: the milliseconds of each inference, or why there are none."""
        return dict(in_child(f"timing {self.name} in PyTorch", _timed, self.loader(), batches, runs))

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


def _timed(loader: Callable[[], Any], batches: Sequence[Mapping[str, Any]], runs: int) -> list[tuple[str, Any]]:
    from tensoracle_cli.sources.pytorch.timing import time_module
    from tensoracle_cli.sources.pytorch.tracing.traceable import silenced

    with silenced():
        return list(time_module(loader(), batches, runs))
