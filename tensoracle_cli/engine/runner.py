"""Running a plan in buffers of our own, on one stream, in the tightest profile that serves each batch."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from tensoracle_cli.arrays import Array, numpy_dtype
from tensoracle_cli.declaration import Shape, are_fixed
from tensoracle_cli.dtypes import is_float
from tensoracle_cli.engine import cuda
from tensoracle_cli.engine.buffers import Fetcher, Memory
from tensoracle_cli.engine.contexts import Binding, ProfileContext
from tensoracle_cli.engine.loading import LoadedPlan
from tensoracle_cli.engine.profiles import padded_inputs
from tensoracle_cli.errors import InputError

_REMEMBERED_SHAPES = 256
_RUNS_TO_CAPTURE = 2


class Runner:
    def __init__(self, plan: LoadedPlan, *, capture_graphs: bool = True, kept_shapes: int = 0) -> None:
        """In a profile that has a range, the first `kept_shapes` shapes each get a context of their own."""
        self._plan: LoadedPlan | None = plan
        self._kept_shapes = kept_shapes
        self._captures = capture_graphs and not plan.on_host
        self._stream = cuda.stream(plan.context)
        self._event = cuda.ordering_event(plan.context)
        self._finished = cuda.ordering_event(plan.context)  # The end of the last run that was queued.
        self._in_flight: object = None
        self.lock = threading.RLock()
        # The contexts take turns, so they need only one scratch memory.
        has_several = len(plan.profiles) > 1 or (kept_shapes > 0 and not are_fixed(plan.profile))
        size = plan.engine.device_memory_size_v2
        self._scratch = cuda.device_memory(plan.context, size) if has_several else None
        self._state: dict[str, int] = {}
        self._bindings: dict[int, Binding] = {}
        # A batch's profile and padded shapes. A cache that is emptied and refilled would wake Python's garbage
        # collector, whose full pass stalls a call for tens of milliseconds. This one drops an entry for each new one.
        self._fit = lru_cache(_REMEMBERED_SHAPES)(lambda shapes, values: plan.fit(dict(shapes), dict(values)))
        self._last: Binding | None = None
        self._kept: deque[tuple[cuda.Resource, object]] = deque()  # A caller's tensors, until an event has passed.
        self._fetchers = {
            name: Fetcher(plan.context, numpy_dtype(plan.io.inputs[name].dtype)) for name in plan.read_on_host
        }

    def submit(self, inputs: Mapping[str, ArrayLike]) -> Callable[[], dict[str, Array]]:
        """Queue an inference, once the last one has ended. Gives a function that waits for its outputs."""
        plan = self._open()
        cu = cuda.driver()
        arrays = plan.serving.conformed(inputs)
        shapes = {name: array.shape for name, array in arrays.items()}
        outputs: dict[str, Array] = {}
        with self.lock, plan.context:
            cuda.check(cu.cuEventSynchronize(self._finished.handle))
            self._in_flight = queued = (arrays, outputs)  # The copies use their memory, even if the caller gives up.
            try:
                binding = self._uploaded(plan, arrays)
                binding.context.launch(self._stream.address)
                for name in plan.io.outputs:
                    buffer = binding.buffers[name]
                    shape = plan.serving.padding.cut_shape(name, buffer.shape, shapes)
                    outputs[name] = buffer.download(shape, self._stream.handle)
            finally:
                cu.cuEventRecord(self._finished.handle, self._stream.handle)

        def collect() -> dict[str, Array]:
            with self.lock, self._open().context:
                if self._in_flight is queued:  # Otherwise a later call has waited for this one.
                    cuda.check(cu.cuEventSynchronize(self._finished.handle))
                    self._in_flight = None
            return {name: _as_fp32(array, plan.io.outputs[name].dtype) for name, array in outputs.items()}

        return collect

    def run(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        return self.submit(inputs)()

    def run_on_device(
        self,
        inputs: Mapping[str, Memory],
        arrays: Mapping[str, Array],
        copy_out: Callable[[Memory, Shape, str], Any],
        stream: int,
    ) -> dict[str, Any]:
        """Queue a run between what is on the caller's stream now and what comes next.

        The inputs have the plan's types and shapes. Those that the host reads may be in `arrays` instead.
        `copy_out` queues on that stream a new tensor of a shape and type, from the corner of an output's buffer.
        """
        plan = self._open()
        cu = cuda.driver()
        shapes = {name: each.shape for given in (inputs, arrays) for name, each in given.items()}
        with self.lock, plan.context:
            on_host = {**arrays, **self._fetched(plan, inputs, stream)}
            computed = plan.serving.padding.computed_positions(on_host)
            binding, padded = self._prepared(plan, plan.serving.padding.shapes_of(shapes, computed), on_host)
            # A capture would take in whatever another thread puts on the caller's stream, so it is made on ours.
            used = stream if binding.context.has_graph else self._stream.address
            cuda.check(cu.cuStreamWaitEvent(used, self._finished.handle, 0))
            self._order(stream, used)
            try:
                for name in inputs.keys() - plan.on_host:
                    binding.buffers[name].copy_from(inputs[name], used)
                sent = {name: arrays[name] for name in arrays.keys() - plan.on_host}
                for name, array in padded_inputs(sent, computed, padded).items():
                    # The driver has read it when this returns.
                    cuda.check(
                        cu.cuMemcpyHtoDAsync(binding.buffers[name].address, array.ctypes.data, array.nbytes, used)
                    )
                binding.context.launch(used)
                self._order(used, stream)
                used = stream
                outputs = {}
                for name, spec in plan.io.outputs.items():
                    buffer = binding.buffers[name]
                    shape = plan.serving.padding.cut_shape(name, buffer.shape, shapes)
                    outputs[name] = copy_out(Memory(buffer.address, buffer.shape), shape, spec.dtype)
                return outputs
            finally:
                cuda.check(cu.cuEventRecord(self._finished.handle, used))
                self._order(used, stream)

    def keep_until_done(self, tensors: object, stream: int) -> None:
        """Keep a caller's tensors alive until the work that is on a stream now has run. A later call lets them go."""
        plan = self._open()
        cu = cuda.driver()
        with self.lock, plan.context:
            event = None
            while self._kept and not cu.cuEventQuery(self._kept[0][0].handle)[0]:
                event, _ = self._kept.popleft()
            event = event or cuda.ordering_event(plan.context)
            cuda.check(cu.cuEventRecord(event.handle, stream))
            self._kept.append((event, tensors))

    def _fetched(self, plan: LoadedPlan, inputs: Mapping[str, Memory], stream: int) -> dict[str, Array]:
        """The inputs whose values decide a profile or a shape, which the host has to wait for."""
        arrays = {name: self._fetchers[name].fetch(inputs[name], stream) for name in plan.read_on_host & inputs.keys()}
        if arrays:
            cuda.check(cuda.driver().cuStreamSynchronize(stream))
        return arrays

    def _order(self, earlier: int, later: int) -> None:
        if earlier != later:
            cu = cuda.driver()
            cuda.check(cu.cuEventRecord(self._event.handle, earlier))
            cuda.check(cu.cuStreamWaitEvent(later, self._event.handle, 0))

    def warm_up(self, profiles: Iterable[int]) -> None:
        """Run each of these fixed profiles on zeros, so that no later call waits for its kernels, buffers or graph."""
        plan = self._open()
        for profile in profiles:
            with self._waited_for():
                binding = self._binding(plan, profile)
                binding.prepare({name: shape.max for name, shape in plan.profiles[profile].items()}, {})
                for buffer in (binding.buffers[name] for name in plan.io.inputs if name in binding.buffers):
                    cuda.check(cuda.driver().cuMemsetD8Async(buffer.address, 0, buffer.size, self._stream.handle))
                for _ in range(_RUNS_TO_CAPTURE):
                    binding.context.launch(self._stream.address)
                for name in plan.io.outputs.keys() & binding.buffers.keys():
                    binding.buffers[name].pin()

    def stage(self, inputs: Mapping[str, ArrayLike]) -> None:
        """Put a batch on the GPU for `gpu_milliseconds`."""
        plan = self._open()
        with self._waited_for():
            self._uploaded(plan, plan.serving.conformed(inputs))

    def gpu_milliseconds(self, count: int) -> list[float]:
        """Run the last inputs again and again, with no copies, each time between two CUDA events."""
        plan = self._open()
        cu = cuda.driver()
        stream = self._stream.handle
        times = []
        with self.lock, plan.context, cuda.event(plan.context) as start, cuda.event(plan.context) as end:
            for _ in range(count):
                cuda.check(cu.cuEventRecord(start, stream))
                self._last_context().launch(self._stream.address)
                cuda.check(cu.cuEventRecord(end, stream))
                cuda.check(cu.cuEventSynchronize(end))
                times.append(cuda.check(cu.cuEventElapsedTime(start, end)))
        return times

    def report_kernels_to(self, profiler: Any) -> None:
        """A trt.IProfiler, for the last inputs. It hears nothing from inside a CUDA graph."""
        self._last_context().raw.profiler = profiler

    def describe_kernels(self) -> str:
        """TensorRT's own JSON, for the last inputs."""
        plan = self._open()
        with plan.context, plan.log.ignored():
            inspector = plan.engine.create_engine_inspector()
            context = self._last_context().raw
            context.nvtx_verbosity = plan.engine.profiling_verbosity
            inspector.execution_context = context
            return str(inspector.get_engine_information(plan.trt.LayerInformationFormat.JSON))

    def device_bytes(self) -> int:
        """Weights, TensorRT's scratch memory for the largest shape, and the I/O buffers."""
        plan = self._open()
        weights = plan.engine.get_engine_stat(plan.trt.EngineStat.TOTAL_WEIGHTS_SIZE)
        buffers = sum(buffer.size for binding in self._bindings.values() for buffer in binding.buffers.values())
        return max(weights, 0) + plan.engine.device_memory_size_v2 + buffers

    @contextmanager
    def _waited_for(self) -> Iterator[None]:
        """Have the GPU to oneself, and wait for the stream on every path: its copies use memory that is about to go."""
        with self.lock, self._open().context:
            cuda.check(cuda.driver().cuStreamWaitEvent(self._stream.handle, self._finished.handle, 0))
            try:
                yield
            finally:
                status = cuda.driver().cuStreamSynchronize(self._stream.handle)
            cuda.check(status)

    def _uploaded(self, plan: LoadedPlan, arrays: Mapping[str, Array]) -> Binding:
        computed = plan.serving.padding.computed_positions(arrays)
        shapes = plan.serving.padding.shapes_of({name: array.shape for name, array in arrays.items()}, computed)
        binding, shapes = self._prepared(plan, shapes, arrays)
        padded = padded_inputs(arrays, computed, shapes)
        for name in padded.keys() - plan.on_host:
            binding.buffers[name].upload(padded[name], self._stream.handle)
        return binding

    def _prepared(
        self, plan: LoadedPlan, shapes: Mapping[str, Shape], arrays: Mapping[str, Array]
    ) -> tuple[Binding, dict[str, Shape]]:
        """The binding that serves a batch, and the shapes that it now takes. `arrays` has the host's inputs."""
        values = {name: tuple(arrays[name].reshape(-1).tolist()) for name in plan.on_host}
        profile, padded = self._fit(tuple(shapes.items()), tuple(values.items()))
        self._last = self._binding(plan, profile)
        self._last.prepare(padded, values)
        return self._last, padded

    def _binding(self, plan: LoadedPlan, profile: int) -> Binding:
        if profile not in self._bindings:
            new_context = partial(ProfileContext, plan, profile, captures=self._captures, scratch=self._scratch)
            self._bindings[profile] = Binding(plan, new_context, self._state, self._kept_shapes)
        return self._bindings[profile]

    def _last_context(self) -> ProfileContext:
        assert self._last, "a batch must have been run or staged"
        return self._last.context

    def _open(self) -> LoadedPlan:
        if self._plan is None:
            raise InputError("this engine is closed")
        return self._plan

    def close(self) -> None:
        with self.lock:
            if self._plan is None:
                return
            with self._plan.context:
                cuda.driver().cuEventSynchronize(self._finished.handle)
                for binding in self._bindings.values():
                    binding.close()
            for resource in filter(None, (self._scratch, self._event, self._finished, self._stream)):
                resource.close()
            self._kept.clear()
            self._bindings = {}
            self._fetchers = {}
            self._plan = self._last = None
            del self._fit  # It holds the plan.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _as_fp32(array: Array, dtype: str) -> Array:
    """Another tool's plan may have narrow outputs."""
    return array.astype(np.float32, copy=False) if is_float(dtype) else array
