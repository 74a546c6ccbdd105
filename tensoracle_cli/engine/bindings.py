"""One profile's contexts, with the buffers that they share. Their addresses stay, so the CUDA graphs do too."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tensoracle_cli.arrays import Array, numpy_dtype
from tensoracle_cli.declaration import Shape
from tensoracle_cli.engine.buffers import Buffer
from tensoracle_cli.engine.contexts import ProfileContext
from tensoracle_cli.engine.loading import LoadedPlan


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
