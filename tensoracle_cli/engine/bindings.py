"""One profile's context with buffers of its own. Their addresses stay, so its CUDA graph does too."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensoracle_cli.arrays import Array, numpy_dtype
from tensoracle_cli.declaration import Shape
from tensoracle_cli.engine.buffers import Buffer
from tensoracle_cli.engine.contexts import ProfileContext
from tensoracle_cli.engine.loading import LoadedPlan


class Binding:
    def __init__(self, plan: LoadedPlan, context: ProfileContext, state: Mapping[str, int]) -> None:
        """`state` has the addresses of the tensors that all the profiles share."""
        self.context = context
        specs = {name: spec for name, spec in {**plan.io.inputs, **plan.io.outputs}.items() if name not in state}
        self.buffers = {name: Buffer(plan.context, numpy_dtype(spec.dtype)) for name, spec in specs.items()}
        for name in plan.io.outputs.keys() - state.keys():  # A KV cache is updated in place.
            if alias := plan.engine.get_aliased_input_tensor(name):
                self.buffers[name] = self.buffers[alias]
        context.bind(state)
        self._plan = plan
        self._host_inputs: dict[str, Array] = {}
        self._prepared_for: object = None
        self._allocator: Any = None

    def prepare(self, shapes: Mapping[str, Shape], values: Mapping[str, Sequence[int]]) -> None:
        """Set the inputs' shapes, and the values of those that are read on the host."""
        if (shapes, values) == self._prepared_for:
            return
        self._prepared_for = None
        inputs = self._plan.io.inputs
        self._host_inputs = {name: np.array(each, numpy_dtype(inputs[name].dtype)) for name, each in values.items()}
        self.context.bind({name: array.ctypes.data for name, array in self._host_inputs.items()})
        for name, shape in {**shapes, **self.context.set_shapes(shapes)}.items():
            if -1 in shape:
                self._allocator = self._allocator or _output_allocator(self._plan.trt, self.buffers)
                self.context.allocate_with(name, self._allocator)
            elif name in self.buffers and name not in values:
                self.buffers[name].resize(shape)
                self.context.bind({name: self.buffers[name].address})
        self._prepared_for = (shapes, values)

    def close(self) -> None:
        self.context.close()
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
