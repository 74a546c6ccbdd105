"""One of TensorRT's execution contexts, tied to one profile, with its CUDA graph."""

from collections.abc import Mapping
from typing import Any

from tensoracle_cli.cache.kernels import KernelFile
from tensoracle_cli.declaration import Shape, format_shape, require_in_range
from tensoracle_cli.engine import cuda
from tensoracle_cli.engine.cuda_graphs import capture
from tensoracle_cli.engine.kernels import Kernels
from tensoracle_cli.engine.loading import LoadedPlan
from tensoracle_cli.errors import InputError


class ProfileContext:
    """The plan's CUDA context must be current in every call."""

    def __init__(
        self, plan: LoadedPlan, profile: int, *, captures: bool = False, scratch: cuda.Resource | None = None
    ) -> None:
        """`scratch` is memory that it shares with contexts which never run at the same time."""
        self.raw: Any = None
        self._plan = plan
        self._captures = captures
        # TensorRT-RTX captures by itself, and keeps a graph for each shape. One of ours can go on any stream.
        is_static = all(shape.min == shape.max for shape in plan.profiles[profile].values())
        self._leaves_capture_to_rtx = plan.kernel_file is not None and not is_static
        self._addresses: dict[str, int] = {}
        self._shapes: str | None = None
        self._kernels: Kernels | None = None
        self._graph: cuda.Resource | None = None
        self._launches = 0  # With the present shapes and addresses.
        self._config = plan.engine.create_runtime_config()
        if plan.kernel_file:
            self._configure_rtx(plan.kernel_file)
        if scratch:
            strategy = plan.trt.ExecutionContextAllocationStrategy.USER_MANAGED
            self._config.set_execution_context_allocation_strategy(strategy)
        self.raw = plan.engine.create_execution_context(self._config)
        if self.raw is None:
            raise plan.failure("make an execution context")
        if profile:
            self._select(profile)
        if scratch:
            self.raw.set_device_memory(scratch.address, plan.engine.device_memory_size_v2)

    def _configure_rtx(self, file: KernelFile) -> None:
        plan = self._plan
        with plan.log.ignored():  # It logs an error for kernels from another driver, and then does without them.
            self._kernels = Kernels.shared(file, self._config, plan.runtime_caches)
        self._config.set_runtime_cache(self._kernels.cache)
        # The default swaps kernels in the background, so that equal inputs could give unequal outputs.
        self._config.dynamic_shapes_kernel_specialization_strategy = (
            plan.trt.DynamicShapesKernelSpecializationStrategy.EAGER
        )
        if self._captures and self._leaves_capture_to_rtx:
            self._config.cuda_graph_strategy = plan.trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE

    def _select(self, profile: int) -> None:
        stream = cuda.stream(self._plan.context)
        is_set = self.raw.set_optimization_profile_async(profile, stream.address)
        cuda.check(cuda.driver().cuStreamSynchronize(stream.handle))
        if not is_set:
            raise self._plan.failure("change to another profile")

    def set_shapes(self, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
        """Set every input's shape, and give the outputs', with -1 where a size depends on the data."""
        plan = self._plan
        self._shapes = None
        self._forget_graph()
        for name, shape in shapes.items():
            require_in_range(name, shape, plan.profile[name])
            if not self.raw.set_input_shape(name, shape):
                raise plan.failure(f"set the shape of {name!r}")
        try:
            outputs = {name: tuple(self.raw.get_tensor_shape(name)) for name in plan.io.outputs}
        except ValueError:
            outputs = {}
        if plan.log.errors or not outputs:
            raise InputError(f"the input shapes do not fit together: {plan.log.reason()}")
        self._shapes = f"({','.join(format_shape(shapes[name]) for name in plan.io.inputs)})"
        return outputs

    def bind(self, addresses: Mapping[str, int]) -> None:
        for name, address in addresses.items():
            if self._addresses.get(name) != int(address):
                if not self.raw.set_tensor_address(name, int(address)):
                    raise self._plan.failure(f"take the address of {name!r}")
                self._addresses[name] = int(address)
                self._forget_graph()

    def allocate_with(self, output: str, allocator: Any) -> None:
        """For an output whose size depends on the data. Such a run cannot be captured."""
        self.raw.set_output_allocator(output, allocator)
        self._captures = False

    def launch(self, stream: int) -> None:
        self._launches += 1
        # The first launch with new shapes may do work that cannot be captured.
        if self._launches == 2 and self._captures and not self._leaves_capture_to_rtx:
            with self._plan.log.ignored():
                self._graph = capture(self._plan.context, stream, lambda: self.raw.execute_async_v3(stream))
        if self._graph:
            cuda.check(cuda.driver().cuGraphLaunch(self._graph.handle, stream))
        elif not self.raw.execute_async_v3(stream):
            raise self._plan.failure("run the plan")
        if self._launches == 1 and self._kernels and self._shapes:
            self._kernels.ran_with(self._shapes)

    @property
    def has_graph(self) -> bool:
        return self._graph is not None

    def _forget_graph(self) -> None:
        self._graph = None
        self._launches = 0

    def close(self) -> None:
        self._graph = self.raw = None  # Before what it uses.
        self._config = self._kernels = None

    def __del__(self) -> None:
        self.raw = None
