"""A profile's execution contexts, with their compiled kernels, their CUDA graphs and the buffers that they share."""

import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tensoracle_cli.arrays import Array, numpy_dtype
from tensoracle_cli.cache.kernels import KernelFile
from tensoracle_cli.declaration import Shape, are_fixed, format_shape, require_in_range
from tensoracle_cli.engine import cuda
from tensoracle_cli.engine.buffers import Buffer
from tensoracle_cli.engine.loading import LoadedPlan
from tensoracle_cli.errors import InputError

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
        self._leaves_capture_to_rtx = bool(plan.kernel_files) and not are_fixed(plan.profiles[profile])
        self._addresses: dict[str, int] = {}
        self._shapes: str | None = None
        self._kernels: Kernels | None = None
        self._graph: cuda.Resource | None = None
        self._launches = 0  # With the present shapes and addresses.
        self._config = plan.engine.create_runtime_config()
        if plan.kernel_files:
            self._configure_rtx(plan.kernel_files[profile])
        if scratch:
            strategy = plan.trt.ExecutionContextAllocationStrategy.USER_MANAGED
            self._config.set_execution_context_allocation_strategy(strategy)
        self.raw = plan.engine.create_execution_context(self._config)
        if self.raw is None:
            raise plan.failure("make an execution context")
        self.raw.nvtx_verbosity = plan.trt.ProfilingVerbosity.NONE  # The plan's own level would slow each launch.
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


def capture(context: cuda.Context, stream: int, enqueue: Callable[[], bool]) -> cuda.Resource | None:
    """Capture a run as a CUDA graph. None where that fails, as with a loop or a size that depends on the data."""
    cu = cuda.driver()
    cuda.check(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))
    try:
        recorded = enqueue()
    finally:
        status, graph = cu.cuStreamEndCapture(stream)
    if status:
        return None
    try:
        return (
            cuda.Resource(context, lambda: cu.cuGraphInstantiate(graph, 0), cu.cuGraphExecDestroy) if recorded else None
        )
    finally:
        cu.cuGraphDestroy(graph)


class Binding:
    def __init__(
        self, plan: LoadedPlan, new_context: Callable[[], ProfileContext], state: Mapping[str, int], kept_shapes: int
    ) -> None:
        """`state` has the addresses of the tensors that all the profiles share.

        The first `kept_shapes` shapes each keep a context, as changing a context's shapes takes milliseconds.
        All later ones share one more.
        """
        self._plan = plan
        self._new_context = new_context
        self._state = state
        self._kept_shapes = kept_shapes
        self._kept: dict[object, tuple[ProfileContext, Mapping[str, Shape]]] = {}  # With its outputs' shapes.
        self._shared: ProfileContext | None = None
        self.context = self._shared_context()  # The one for the shapes that were last prepared.
        specs = {name: spec for name, spec in {**plan.io.inputs, **plan.io.outputs}.items() if name not in state}
        self.buffers = {name: Buffer(plan.context, numpy_dtype(spec.dtype)) for name, spec in specs.items()}
        for name in plan.io.outputs.keys() - state.keys():  # A KV cache is updated in place.
            if alias := plan.engine.get_aliased_input_tensor(name):
                self.buffers[name] = self.buffers[alias]
        self._host_inputs: dict[str, Array] = {}
        self._prepared_for: object = None
        self._allocator: Any = None

    def prepare(self, shapes: Mapping[str, Shape], values: Mapping[str, Sequence[int]]) -> None:
        """Set the inputs' shapes, and the values of those that are read on the host."""
        if (shapes, values) == self._prepared_for:
            return
        self._prepared_for = None
        self.context, outputs = self._kept.get(frozenset(shapes.items())) or self._with_shapes(shapes, values)
        for name, shape in {**shapes, **outputs}.items():
            if -1 in shape:
                self._allocator = self._allocator or _output_allocator(self._plan.trt, self.buffers)
                self.context.allocate_with(name, self._allocator)
            elif name in self.buffers and name not in values:
                self.buffers[name].resize(shape)
                self.context.bind({name: self.buffers[name].address})
        self._prepared_for = (shapes, values)

    def _with_shapes(
        self, shapes: Mapping[str, Shape], values: Mapping[str, Sequence[int]]
    ) -> tuple[ProfileContext, Mapping[str, Shape]]:
        """A context that has been set to these inputs, and the shapes of its outputs."""
        context = self._shared_context()
        inputs = self._plan.io.inputs
        self._host_inputs = {name: np.array(each, numpy_dtype(inputs[name].dtype)) for name, each in values.items()}
        context.bind({name: array.ctypes.data for name, array in self._host_inputs.items()})
        outputs = context.set_shapes(shapes)
        goes_by_shapes_alone = not values and not any(-1 in shape for shape in outputs.values())
        if goes_by_shapes_alone and len(self._kept) < self._kept_shapes:
            self._kept[frozenset(shapes.items())] = context, outputs
            self._shared = None
        return context, outputs

    def _shared_context(self) -> ProfileContext:
        if self._shared is None:
            self._shared = self._new_context()
            self._shared.bind(self._state)
        return self._shared

    def close(self) -> None:
        for context, _ in self._kept.values():
            context.close()
        if self._shared:
            self._shared.close()
        for buffer in self.buffers.values():
            buffer.close()


def _output_allocator(trt: Any, buffers: Mapping[str, Buffer]) -> Any:
    """An allocator for outputs whose size depends on the data."""

    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
            return buffers[name].reserve(size)

        def reallocate_output_async(self, name: str, memory: int, size: int, alignment: int, stream: int) -> int:
            return buffers[name].reserve(size)

        def notify_shape(self, name: str, shape: Any) -> None:
            buffers[name].resize(tuple(shape))

    return Allocator()
