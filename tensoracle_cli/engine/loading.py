"""A plan on the GPU: its inputs, outputs and profiles."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tensoracle_cli import support
from tensoracle_cli.cache import digest
from tensoracle_cli.cache.kernels import KernelFile
from tensoracle_cli.cache.manifest import Manifest
from tensoracle_cli.cache.remote.sharing import Sharing
from tensoracle_cli.cache.store import Entry
from tensoracle_cli.declaration import EngineIO, InputShape, Shape, TensorSpec, ValueRange, are_fixed
from tensoracle_cli.engine import cuda
from tensoracle_cli.engine.profiles import Serving
from tensoracle_cli.errors import ExecutionError, TensoracleError, UnsupportedError
from tensoracle_cli.network import library
from tensoracle_cli.network.log import OTHER_MODEL_OF_GPU


class LoadedPlan:
    """`entry` is the cache folder in which compiled kernels are kept, where the plan has one."""

    def __init__(
        self,
        plan: bytes | memoryview,
        loaded: library.Loaded,
        gpu: cuda.Gpu,
        entry: Path | None,
        remote: Sharing | None = None,
        manifest: Manifest | None = None,
    ) -> None:
        self.gpu = gpu
        self.trt = loaded.trt
        self.log = loaded.log
        self.context = cuda.Context(gpu)
        self.log.errors.clear()
        with self.context:
            self._runtime = self.trt.Runtime(self.log)
            self.engine = self._runtime.deserialize_cuda_engine(plan)
        if self.engine is None or any(OTHER_MODEL_OF_GPU in error.text for error in self.log.errors):
            raise _refusal(f"{loaded.library} cannot load this plan on {gpu}", self.log.reason())
        if manifest is None and self.engine.get_engine_stat(self.trt.EngineStat.STRIPPED_WEIGHTS_SIZE) > 0:
            raise UnsupportedError(
                "this plan was built with its weights stripped, and would run with none",
                hint="Refit it, or build it without --stripWeights.",
            )
        self.io = self._read_io()
        # Inputs that hold a shape are read on the host.
        self.on_host = {name for name in self.io.inputs if self.engine.get_tensor_location(name).name == "HOST"}
        self.profiles = [self._read_profile(index) for index in range(max(1, self.engine.num_optimization_profiles))]
        # What any of them takes.
        self.profile = {name: _spanning([each[name] for each in self.profiles]) for name in self.io.inputs}
        described = Serving.of(manifest) if manifest else Serving(self.io, self.profile, ())
        self.serving = replace(described, profiles=self.profiles)
        # Where padding is skipped, the mask is read on the host too, to choose a profile.
        skipping = self.serving.padding.skipping
        self.read_on_host = self.on_host | ({skipping.mask} if skipping else set())
        # Each profile has a file of its own, so that several processes can compile a plan. TensorRT 11 has none.
        self.kernel_files: list[KernelFile] = []
        self.runtime_caches = loaded.runtime_caches
        self._machine = [gpu.name, gpu.driver, str(loaded.library), [library.tf32_override(), loaded.tf32_is_known_off]]
        if loaded.library.name == support.RTX:
            plan_digest = manifest.plan_digest if manifest else digest.of_bytes(plan)
            self.kernel_files = self._kernel_files(entry, plan_digest, remote)
        for file in self.kernel_files[1:]:
            file.similar = self.kernel_files[0]  # Every context starts on the first profile, and needs its kernels.

    def _kernel_files(self, entry: Path | None, plan_digest: str, remote: Sharing | None = None) -> list[KernelFile]:
        profiles = ([index] if index else [] for index in range(len(self.profiles)))
        return [KernelFile(entry, [*self._machine, plan_digest, *profile], remote) for profile in profiles]

    def start_from_kernels_of(self, other: Entry) -> None:
        """For a plan of the same layers with other weights, which would otherwise compile each shape again."""
        others = self._kernel_files(other.folder, other.manifest.plan_digest)
        for file, similar in zip(self.kernel_files, others, strict=False):
            file.similar = similar

    def use_shipped_kernels(self, files: Iterable[Path]) -> None:
        """A file's name has a digest of the plan, the GPU and the library, so those for another are left unused."""
        by_name = {file.name: file for file in files}
        for file in self.kernel_files:
            file.shipped = by_name.get(file.path.name)

    @property
    def fixed_profiles(self) -> list[int]:
        """The profiles that take one shape, whose kernels can all be compiled ahead."""
        return [index for index, profile in enumerate(self.profiles) if are_fixed(profile) and not self.on_host]

    def _read_io(self) -> EngineIO:
        sides: dict[str, dict[str, TensorSpec]] = {"INPUT": {}, "OUTPUT": {}}
        for name in map(self.engine.get_tensor_name, range(self.engine.num_io_tensors)):
            spec = TensorSpec(self.engine.get_tensor_dtype(name), self.engine.get_tensor_shape(name))
            layout = self.engine.get_tensor_format(name).name
            if layout != "LINEAR" or spec.dtype in ("int4", "float4_e2m1fn"):
                raise UnsupportedError(
                    f"the plan's tensor {name!r} is {spec.dtype} in the layout {layout}, which is not read"
                )
            sides[self.engine.get_tensor_mode(name).name][name] = spec
        return EngineIO(sides["INPUT"], sides["OUTPUT"])

    def _read_profile(self, index: int) -> dict[str, InputShape]:
        return {
            name: InputShape(*self.engine.get_tensor_profile_shape(name, index))
            if -1 in spec.shape
            else InputShape.fixed(spec.shape)
            for name, spec in self.io.inputs.items()
        }

    def fit(self, shapes: Mapping[str, Shape], values: Mapping[str, Sequence[int]]) -> tuple[int, dict[str, Shape]]:
        """As `Serving.fit`, among the profiles that admit these values of the inputs that decide a shape."""
        return self.serving.fit(shapes, [index for index in range(len(self.profiles)) if self._admits(index, values)])

    def _admits(self, index: int, values: Mapping[str, Sequence[int]]) -> bool:
        ranges = {name: ValueRange(*self.engine.get_tensor_profile_values(index, name)) for name in values}
        return all(ranges[name].admits(given) for name, given in values.items())

    def failure(self, what: str) -> ExecutionError:
        return ExecutionError(f"TensorRT could not {what}: {self.log.reason() or 'it gave no reason'}")


def _refusal(message: str, reason: str) -> TensoracleError:
    if re.search(r"host ?code|lean runtime", reason, re.IGNORECASE):
        return UnsupportedError(
            f"{message}: it contains host code, which is not run",
            hint="Build it without --versionCompatible, and with no plugins inside it.",
        )
    if OTHER_MODEL_OF_GPU in reason:
        return UnsupportedError(f"{message}: it is tuned to another model of GPU", hint="Build it again here.")
    return ExecutionError(f"{message}: {reason or 'it gave no reason'}")


def _spanning(shapes: Sequence[InputShape]) -> InputShape:
    lows = zip(*(each.min for each in shapes), strict=True)
    highs = zip(*(each.max for each in shapes), strict=True)
    return InputShape.ranged(map(min, lows), shapes[0].opt, map(max, highs))
