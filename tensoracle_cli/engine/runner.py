"""Running a plan on NumPy arrays: buffers that are kept, asynchronous copies on one stream, and a CUDA graph."""

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tensoracle_cli.arrays import Array, numpy_dtype
from tensoracle_cli.dtypes import is_float
from tensoracle_cli.engine import cuda
from tensoracle_cli.engine.buffers import Buffer
from tensoracle_cli.engine.cuda_graphs import capture
from tensoracle_cli.engine.execution import Execution, LoadedPlan
from tensoracle_cli.tensors.convert import conform


class Runner(Execution):
    def __init__(self, plan: LoadedPlan, *, capture_graphs: bool = True) -> None:
        self._captures = capture_graphs and not plan.on_host
        super().__init__(plan, capture_graphs=self._captures)
        self._stream = cuda.stream(plan.context)
        self._lock = threading.Lock()
        specs = {**plan.io.inputs, **plan.io.outputs}
        self._buffers = {name: Buffer(plan.context, numpy_dtype(spec.dtype)) for name, spec in specs.items()}
        for name in plan.io.outputs:  # A KV cache is updated in place.
            if alias := plan.engine.get_aliased_input_tensor(name):
                self._buffers[name] = self._buffers[alias]
        self._host_inputs: dict[str, Array] = {}
        self._prepared_for: list[object] | None = None
        self._allocator: Any = None
        self._graph: cuda.Resource | None = None
        self._launches = 0  # With the present shapes.

    def run(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        plan = self._open()
        arrays = conform(inputs, plan.io.inputs, plan.served)
        if not plan.padding:
            return self._run(plan, arrays)
        return plan.padding.cut(self._run(plan, plan.padding.padded(arrays, plan.profiles)), arrays)

    def _run(self, plan: LoadedPlan, inputs: Mapping[str, Array]) -> dict[str, Array]:
        cu = cuda.driver()
        stream = self._stream.handle
        arrays = {name: np.asarray(array, order="C") for name, array in inputs.items()}
        with self._lock, plan.context:
            self._prepare(plan, arrays)
            outputs = {}
            try:
                for name, array in arrays.items():
                    if name not in plan.on_host:
                        self._buffers[name].upload(array, stream)
                self._launch(self._stream.address)
                for name in plan.io.outputs:
                    outputs[name] = host = self._buffers[name].host_array()
                    cuda.check(cu.cuMemcpyDtoHAsync(host.ctypes.data, self._buffers[name].address, host.nbytes, stream))
            finally:
                status = cu.cuStreamSynchronize(stream)  # On every path: the copies use memory that is about to go.
            cuda.check(status)
        return {name: _as_fp32(array, plan.io.outputs[name].dtype) for name, array in outputs.items()}

    def gpu_milliseconds(self, count: int) -> list[float]:
        """Run the last inputs again and again, with no copies, each time between two CUDA events."""
        plan = self._open()
        cu = cuda.driver()
        stream = self._stream.handle
        times = []
        with self._lock, plan.context, cuda.event(plan.context) as start, cuda.event(plan.context) as end:
            for _ in range(count):
                cuda.check(cu.cuEventRecord(start, stream))
                self._launch(self._stream.address)
                cuda.check(cu.cuEventRecord(end, stream))
                cuda.check(cu.cuEventSynchronize(end))
                times.append(cuda.check(cu.cuEventElapsedTime(start, end)))
        return times

    def report_kernels_to(self, profiler: Any) -> None:
        """A trt.IProfiler. It hears nothing from inside a CUDA graph."""
        self._context.profiler = profiler

    def describe_kernels(self) -> str:
        """TensorRT's own JSON, for the present shapes."""
        plan = self._open()
        with plan.context, plan.log.ignored():
            inspector = plan.engine.create_engine_inspector()
            inspector.execution_context = self._context
            return str(inspector.get_engine_information(plan.trt.LayerInformationFormat.JSON))

    def device_bytes(self) -> int:
        """Weights, TensorRT's scratch memory for the largest shape, and the I/O buffers."""
        plan = self._open()
        weights = plan.engine.get_engine_stat(plan.trt.EngineStat.TOTAL_WEIGHTS_SIZE)
        return (
            max(weights, 0) + plan.engine.device_memory_size_v2 + sum(buffer.size for buffer in self._buffers.values())
        )

    def _launch(self, stream: int) -> None:
        plan = self._open()
        self._launches += 1
        # The first launch with new shapes may do work that cannot be captured.
        if self._launches == 2 and self._captures and not (self._kernels or self._allocator):
            with plan.log.ignored():
                self._graph = capture(plan.context, self._stream, lambda: self._context.execute_async_v3(stream))
        if self._graph:
            cuda.check(cuda.driver().cuGraphLaunch(self._graph.handle, stream))
        else:
            super()._launch(stream)

    def _prepare(self, plan: LoadedPlan, arrays: Mapping[str, Array]) -> None:
        signature: list[object] = [
            array.tolist() if name in plan.on_host else array.shape for name, array in arrays.items()
        ]
        if signature == self._prepared_for:
            return
        self._prepared_for = None
        self._graph = None
        self._launches = 0
        if plan.profiles[1:]:
            if not self._context.set_optimization_profile_async(plan.profile_for(arrays), self._stream.address):
                raise plan.failure("change to another profile")
            self._addresses.clear()
        self._host_inputs = {name: arrays[name].copy() for name in plan.on_host}
        self._bind({name: array.ctypes.data for name, array in self._host_inputs.items()})
        shapes = {name: array.shape for name, array in arrays.items()}
        for name, shape in (shapes | self.set_input_shapes(shapes)).items():
            if -1 in shape:
                self._allocator = self._allocator or _output_allocator(plan.trt, self._buffers)
                self._context.set_output_allocator(name, self._allocator)
            elif name not in plan.on_host:
                self._buffers[name].resize(shape)
                self._bind({name: self._buffers[name].address})
        self._prepared_for = signature

    def close(self) -> None:
        with self._lock:
            self._graph = None
            super().close()
            for buffer in self._buffers.values():
                buffer.close()
            self._stream.close()


def _as_fp32(array: Array, dtype: str) -> Array:
    """Another tool's plan may have narrow outputs."""
    return array.astype(np.float32, copy=False) if is_float(dtype) else array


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
