"""The kernels that TensorRT-RTX compiles for a plan on one GPU, kept across contexts and processes."""

import threading
from pathlib import Path
from typing import Any

from tensoracle_cli.cache.kernels import KernelFile

_lock = threading.Lock()


class Kernels:
    """The stored blob is a line of the shapes that have been compiled, then TensorRT's own bytes."""

    def __init__(self, file: KernelFile, config: Any) -> None:
        self._file = file
        self.cache = config.create_runtime_cache()
        shapes, _, blob = (file.load() or b"").partition(b"\n")
        if not blob and file.similar:
            blob = (file.similar.load() or b"").partition(b"\n")[2]
        self._compiled = set(shapes.split()) if blob and self.cache.deserialize(blob) else set()

    @staticmethod
    def shared(file: KernelFile, config: Any, by_file: dict[Path, "Kernels"]) -> "Kernels":
        with _lock:
            if file.path not in by_file:
                by_file[file.path] = Kernels(file, config)
            return by_file[file.path]

    def ran_with(self, shapes: str) -> None:
        """Store the kernels, if these shapes are new."""
        with _lock:
            if shapes.encode() not in self._compiled:
                self._compiled.add(shapes.encode())
                self._file.save(b" ".join(sorted(self._compiled)) + b"\n" + bytes(self.cache.serialize()))
