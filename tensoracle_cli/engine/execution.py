"""A plan on the GPU, and executions of it with the caller's own buffers."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from tensoracle_cli import support
from tensoracle_cli.arrays import Array
from tensoracle_cli.cache import digest
from tensoracle_cli.cache.kernels import KernelFile
from tensoracle_cli.cache.remote.sharing import Sharing
from tensoracle_cli.declaration import EngineIO, InputShape, Shape, TensorSpec, format_shape, require_in_range
from tensoracle_cli.engine import cuda
from tensoracle_cli.engine.kernels import Kernels
from tensoracle_cli.engine.profiles import Padding, no_profile_takes
from tensoracle_cli.errors import ExecutionError, InputError, UnsupportedError, listing
from tensoracle_cli.network import library
from tensoracle_cli.tensors.convert import require_names


class LoadedPlan:
    """`entry` is the cache folder in which compiled kernels are kept, where the plan has one."""

    def __init__(
        self,
        plan: bytes | memoryview,
        loaded: library.Loaded,
        gpu: cuda.Gpu,
        entry: Path | None,
        remote: Sharing | None = None,
        padding: Padding | None = None,
    ) -> None:
        self.padding = padding or Padding()
        self.trt = loaded.trt
        self.log = loaded.log
        self.context = cuda.Context(gpu)
        self.log.errors.clear()
        with self.context:
            self._runtime = self.trt.Runtime(self.log)
            self.engine = self._runtime.deserialize_cuda_engine(plan)
        if self.engine is None:
            raise ExecutionError(f"{loaded.library} cannot load this plan on {gpu}: {self.log.reason()}")
        self.io = self._read_io()
        # Inputs that hold a shape are read on the host.
        self.on_host = {name for name in self.io.inputs if self.engine.get_tensor_location(name).name == "HOST"}
        self.profiles = [self._read_profile(index) for index in range(max(1, self.engine.num_optimization_profiles))]
        # What any of them takes.
        self.profile = {name: _spanning([each[name] for each in self.profiles]) for name in self.io.inputs}
        self.served = self.padding.taken_by(self.profile)  # What the runner takes.
        self.kernel_file = None
        self.runtime_caches = loaded.runtime_caches
        if loaded.library.name == support.RTX:
            tf32 = [library.tf32_override(), loaded.tf32_is_known_off]
            self.kernel_file = KernelFile(
                entry, [gpu.name, gpu.driver, str(loaded.library), tf32, digest.of_bytes(plan)], remote
            )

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

    def profile_for(self, arrays: Mapping[str, Array]) -> int:
        """The first that takes these inputs' shapes, and the values of those that decide a shape."""
        for index, profile in enumerate(self.profiles):
            ranges = [(profile[name].min, array.shape, profile[name].max) for name, array in arrays.items()]
            for name in self.on_host:
                low, _, high = self.engine.get_tensor_profile_values(index, name)
                ranges.append((low, tuple(arrays[name].flat), high))
            if all(low <= size <= high for each in ranges for low, size, high in zip(*each, strict=True)):
                return index
        raise no_profile_takes({name: array.shape for name, array in arrays.items()}, self.profiles)

    def failure(self, what: str) -> ExecutionError:
        return ExecutionError(f"TensorRT could not {what}: {self.log.reason() or 'it gave no reason'}")


def _spanning(shapes: Sequence[InputShape]) -> InputShape:
    lows = zip(*(each.min for each in shapes), strict=True)
    highs = zip(*(each.max for each in shapes), strict=True)
    return InputShape.ranged(map(min, lows), shapes[0].opt, map(max, highs))


def _signature(shapes: list[Shape]) -> str:
    return f"({','.join(map(format_shape, shapes))})"


class Execution:
    """One execution context. It serves one stream at a time, and owns none of the caller's buffers."""

    def __init__(self, plan: LoadedPlan, *, capture_graphs: bool = False) -> None:
        self._plan: LoadedPlan | None = plan
        self._addresses: dict[str, int] = {}
        is_static = all(-1 not in spec.shape for spec in plan.io.inputs.values())
        self._shapes = _signature([spec.shape for spec in plan.io.inputs.values()]) if is_static else None
        self._kernels: Kernels | None = None
        with plan.context:
            self._config = plan.engine.create_runtime_config()
            if plan.kernel_file:
                self._configure_rtx(plan, plan.kernel_file, capture_graphs)
            self._context = plan.engine.create_execution_context(self._config)
        if self._context is None:
            raise plan.failure("make an execution context")

    def _configure_rtx(self, plan: LoadedPlan, file: KernelFile, capture_graphs: bool) -> None:
        with plan.log.ignored():  # It logs an error for kernels from another driver, and then does without them.
            self._kernels = Kernels.shared(file, self._config, plan.runtime_caches)
        self._config.set_runtime_cache(self._kernels.cache)
        # The default swaps kernels in the background, so that equal inputs could give unequal outputs.
        self._config.dynamic_shapes_kernel_specialization_strategy = (
            plan.trt.DynamicShapesKernelSpecializationStrategy.EAGER
        )
        if capture_graphs:
            self._config.cuda_graph_strategy = plan.trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE

    def set_input_shapes(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, Shape]:
        """Set the shapes of the next run's inputs.

        Returns the outputs' shapes, with -1 where a size depends on the data. Static inputs may be left out.
        """
        plan = self._open()
        given = {name: spec.shape for name, spec in plan.io.inputs.items() if -1 not in spec.shape}
        given |= {name: tuple(shape) for name, shape in shapes.items()}
        require_names(given, plan.io.inputs)
        self._shapes = None
        with plan.context:
            for name, shape in given.items():
                require_in_range(name, shape, plan.profile[name])
                if not self._context.set_input_shape(name, shape):
                    raise plan.failure(f"set the shape of {name!r}")
            try:
                outputs = {name: tuple(self._context.get_tensor_shape(name)) for name in plan.io.outputs}
            except ValueError:
                outputs = {}
        if plan.log.errors or not outputs:
            raise InputError(f"the input shapes do not fit together: {plan.log.reason()}")
        self._shapes = _signature([given[name] for name in plan.io.inputs])
        return outputs

    def enqueue(self, addresses: Mapping[str, int], *, stream: Any) -> None:
        """Queue one inference and return. `stream` is a CUstream, its address, or a PyTorch or CuPy stream."""
        plan = self._open()
        names = [*plan.io.inputs, *plan.io.outputs]
        if addresses.keys() != set(names):
            raise InputError(f"addresses were given for {listing(addresses)}, but are needed for {listing(names)}")
        if self._shapes is None:
            raise InputError("the plan has dynamic inputs", hint="Call set_input_shapes first.")
        with plan.context:
            self._bind(addresses)
            self._launch(int(getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))))

    def _bind(self, addresses: Mapping[str, int]) -> None:
        for name, address in addresses.items():
            if self._addresses.get(name) != int(address):
                if not self._context.set_tensor_address(name, int(address)):
                    raise self._open().failure(f"take the address of {name!r}")
                self._addresses[name] = int(address)

    def _launch(self, stream: int) -> None:
        plan = self._open()
        if not self._context.execute_async_v3(stream):
            raise plan.failure("run the plan")
        if self._kernels and self._shapes:
            self._kernels.ran_with(self._shapes)

    def _open(self) -> LoadedPlan:
        if self._plan is None:
            raise InputError("this execution is closed")
        return self._plan

    def close(self) -> None:
        """Wait for the stream first: the context's memory is freed."""
        if self._plan is not None:
            with self._plan.context:
                self._context = None  # Before what it uses.
                self._config = self._kernels = self._plan = None

    def __del__(self) -> None:
        self._context = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
