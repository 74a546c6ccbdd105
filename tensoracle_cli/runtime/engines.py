"""A plan as a `Program`, on the GPU."""

import ctypes
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from tensoracle_cli.cache.manifest import Manifest
from tensoracle_cli.cache.remote.sharing import Sharing
from tensoracle_cli.engine.device_tensors import run_on_tensors
from tensoracle_cli.engine.execution import Execution
from tensoracle_cli.engine.loading import LoadedPlan
from tensoracle_cli.engine.profiles import Serving
from tensoracle_cli.engine.runner import Runner
from tensoracle_cli.engine.stepping import StepRunner, runner_for
from tensoracle_cli.engine.target import Target
from tensoracle_cli.engine.tf32 import require_true_fp32
from tensoracle_cli.errors import InputError
from tensoracle_cli.process import progress
from tensoracle_cli.runtime.program import Arrays, Program

if TYPE_CHECKING:
    from tensoracle_cli.runtime.tails import Tail

_WAY_ROUND = "Build it again with --force, or with static shapes. --device cpu gives the oracle's result from a model."


def running(precision: object) -> AbstractContextManager[None]:
    doing = f"running the {precision} plan" if precision else "running the plan"
    return progress.step(doing, in_tensorrt=True, hint=_WAY_ROUND)


class Engine(Program):
    """A plan that has a manifest goes onto the GPU when it is first used, and any other at once."""

    device = "gpu"
    plan: Path | None = None  # Its file in the cache.

    def __init__(
        self,
        content: bytes | memoryview,
        target: Target,
        manifest: Manifest | None = None,
        remote: Sharing | None = None,
        kept_shapes: int = 0,
    ) -> None:
        """In a profile that has a range, the first `kept_shapes` shapes each get a context of their own."""
        self.manifest = manifest
        self._content: bytes | memoryview | None = content
        self._target = target
        self._remote = remote
        self._kept_shapes = kept_shapes
        self._loaded: LoadedPlan | None = None
        self._runner: Runner | None = None
        self._executions: weakref.WeakSet[Execution] = weakref.WeakSet()
        serving = Serving.of(manifest) if manifest else self._load().serving
        super().__init__(serving, manifest.precision if manifest else None)
        self._tail: Tail | None = None
        if manifest and (described := manifest.record["outcome"].get("tail")):
            from tensoracle_cli.runtime import tails

            self._tail = tails.Tail(described, serving)

    @property
    def loaded(self) -> LoadedPlan:
        with self.lock:
            return self._loaded or self._load()

    @property
    def runner(self) -> Runner:
        with self.lock:
            self._runner = self._runner or runner_for(self.loaded, kept_shapes=self._kept_shapes)
            return self._runner

    @property
    def stepper(self) -> StepRunner:
        assert isinstance(self.runner, StepRunner)
        return self.runner

    def _submit(self, inputs: Mapping[str, ArrayLike]) -> Callable[[], Arrays]:
        return self._tail.submit(self.runner.submit, inputs) if self._tail else self.runner.submit(inputs)

    def _run_on_tensors(self, inputs: Mapping[str, Any], stream: Any) -> dict[str, Any]:
        self._require_no_tail("CUDA tensors")
        if self.serving.context:
            return super()._run_on_tensors(inputs, stream)
        return run_on_tensors(self.runner, self.loaded, inputs, stream)

    def _require_no_tail(self, what: str) -> None:
        if self._tail:
            raise InputError(
                f"the end of this model runs on the host, so it takes no {what}", hint="Give `run` arrays."
            )

    def warm_up(self, profiles: Sequence[int] | None = None) -> None:
        """Get these profiles ready, or all the fixed ones. A network with a loop is left, as zeros might not end it."""
        if self.manifest and not any("loop" in kind for kind in self.manifest.layers):
            self.runner.warm_up(self.loaded.fixed_profiles if profiles is None else profiles)

    def compiled_kernels(self) -> list[Path]:
        """Compile all the fixed profiles, and list the files that have their kernels."""
        profiles = self.loaded.fixed_profiles
        with progress.step("compiling the plan's kernels", in_tensorrt=True, hint=_WAY_ROUND):
            for profile in progress.counted("compiling kernels", profiles, len(profiles)):
                self.warm_up([profile])
        return [file.path for file in self.loaded.kernel_files if file.path.is_file()]

    def create_execution(self) -> Execution:
        """Make an execution context for the caller's own device buffers and stream."""
        self._require_no_tail("device buffers")
        with self.lock:
            execution = Execution(self.loaded)
            self._executions.add(execution)
            return execution

    def close(self) -> None:
        """Release the GPU memory of the engine and of its executions."""
        with self.lock:
            for execution in self._executions:
                execution.close()
            if self._runner:
                self._runner.close()
            was_on_gpu = self._loaded is not None
            self._runner = self._loaded = self._content = None
        # A context makes many small allocations, and glibc would keep their pages: 0.2 MiB for each engine.
        if was_on_gpu and sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(0)

    def _load(self) -> LoadedPlan:
        if self._content is None:
            raise InputError("this engine is closed")
        gpu = self._target.require_gpu()
        entry = self.plan and self.plan.parent
        with progress.step("loading a plan", in_tensorrt=True, hint=_WAY_ROUND):
            require_true_fp32(self._target)
            self._loaded = LoadedPlan(self._content, self._target.load(), gpu, entry, self._remote, self.manifest)
        self._content = None
        return self._loaded
