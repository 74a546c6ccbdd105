"""The handle through which the API and the commands run a plan."""

import ctypes
import sys
import threading
import weakref
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Self

from numpy.typing import ArrayLike

from tensoracle_cli.arrays import Array
from tensoracle_cli.cache.manifest import Manifest
from tensoracle_cli.cache.remote.sharing import Sharing
from tensoracle_cli.declaration import EngineIO
from tensoracle_cli.engine.execution import Execution
from tensoracle_cli.engine.loading import LoadedPlan
from tensoracle_cli.engine.runner import Runner
from tensoracle_cli.engine.stepping import runner_for
from tensoracle_cli.engine.target import Target
from tensoracle_cli.engine.tf32 import require_true_fp32
from tensoracle_cli.errors import InputError
from tensoracle_cli.plans.cached import Built
from tensoracle_cli.process import progress

_WAY_ROUND = "Build it again with --force, or with static shapes. --device cpu gives the oracle's result from a model."


def load_plan(
    content: bytes | memoryview,
    target: Target,
    entry: Path | None,
    remote: Sharing | None = None,
    manifest: Manifest | None = None,
) -> LoadedPlan:
    gpu = target.require_gpu()
    with progress.step("loading a plan", in_tensorrt=True, hint=_WAY_ROUND):
        require_true_fp32(target)
        return LoadedPlan(content, target.load(), gpu, entry, remote, manifest)


def running(precision: object) -> AbstractContextManager[None]:
    doing = f"running the {precision} plan" if precision else "running the plan"
    return progress.step(doing, in_tensorrt=True, hint=_WAY_ROUND)


class Engine:
    """A cached plan. It goes onto the GPU when it is first used."""

    def __init__(self, built: Built, target: Target) -> None:
        self.cache: str = built.cache
        self.key: str = built.entry.manifest.key
        self.plan: Path = built.entry.plan
        self.io: EngineIO = built.entry.manifest.io
        self._target = target
        self._content = built.entry.content
        self._remote = built.remote
        self._manifest = built.entry.manifest
        self._loaded: LoadedPlan | None = None
        self._runner: Runner | None = None
        self._executions: weakref.WeakSet[Execution] = weakref.WeakSet()
        self._lock = threading.RLock()

    def run(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """One inference. The results are the caller's to keep."""
        return self._own_runner().run(inputs)

    def create_execution(self) -> Execution:
        """An execution context for the caller's own device buffers and stream."""
        with self._lock:
            execution = Execution(self._on_gpu())
            self._executions.add(execution)
            return execution

    def close(self) -> None:
        """Release the GPU memory of the engine and of its executions."""
        with self._lock:
            for execution in self._executions:
                execution.close()
            if self._runner:
                self._runner.close()
            was_on_gpu = self._loaded is not None
            self._runner = self._loaded = self._content = None
        # A context makes many small allocations, and glibc would keep their pages: 0.2 MiB for each engine.
        if was_on_gpu and sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _own_runner(self) -> Runner:
        with self._lock:
            self._runner = self._runner or runner_for(self._on_gpu())
            return self._runner

    def _on_gpu(self) -> LoadedPlan:
        if self._loaded is None:
            if self._content is None:
                raise InputError("this engine is closed")
            self._loaded = load_plan(self._content, self._target, self.plan.parent, self._remote, self._manifest)
            self._content = None
        return self._loaded
