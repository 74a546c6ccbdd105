"""Reading a real network into a Graph."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tensoracle_cli.dtypes import DTYPE_OF_TENSORRT
from tensoracle_cli.errors import InputError, UnsupportedError
from tensoracle_cli.ir.graph import Graph, Node, TensorInfo, live_nodes
from tensoracle_cli.ir.operators import Op
from tensoracle_cli.network.attributes import ATTENTION, LAYERS, downcast, layer_type, read_attributes
from tensoracle_cli.network.definition import Network, shape_of

ONNX_NODE = re.compile(r"\[ONNX Layer: ([^|\]]+?)\s*[|\]]")


class Readback:
    """A Graph, and the real objects behind its numbers."""

    def __init__(self, network: Network) -> None:
        self.network = network
        # The bindings return one Python object for one C++ object for as long as someone holds it.
        self.handles: list[Any] = []
        self._numbers: dict[int, int] = {}
        raw = network.raw
        self.layers = [downcast(raw.get_layer(i), network.trt) for i in range(raw.num_layers)]
        inputs = self._named("input", [raw.get_input(i) for i in range(raw.num_inputs)])
        outputs = self._named("output", [raw.get_output(i) for i in range(raw.num_outputs)])
        if not outputs:
            raise InputError("the network has no output", hint="Call network.mark_output(tensor) in define.")
        with network.log.ignored():
            nodes = live_nodes(self._nodes(), outputs.values())
        tensors = {number: self._tensor(number, None) for number in inputs.values()}
        tensors |= {number: self._tensor(number, node) for node in nodes for number in node.outputs}
        self.graph = Graph(nodes, tensors, inputs, outputs, self._dimension_names(inputs), len(self.handles))

    def shapes_at(self, inputs: Mapping[str, tuple[int, ...]]) -> dict[int, tuple[int, ...]]:
        """Every tensor's shape for these input shapes, by TensorRT's own inference. -1 where it cannot tell."""
        declared = {name: self.graph.tensors[number].shape for name, number in self.graph.inputs.items()}
        with self.network.log.ignored():
            try:
                self._set_input_shapes(inputs)
                return {
                    number: shape_of(self.handles[number]) or info.shape for number, info in self.graph.tensors.items()
                }
            finally:
                self._set_input_shapes(declared)

    def shape_problem(self, inputs: Mapping[str, tuple[int, ...]]) -> str | None:
        """Why the network cannot take these input shapes together, by TensorRT's own inference."""
        declared = {name: self.graph.tensors[number].shape for name, number in self.graph.inputs.items()}
        self.network.log.errors.clear()
        try:
            self._set_input_shapes(inputs)
            is_sound = all(shape_of(self.handles[number]) is not None for number in self.graph.outputs.values())
            reason = self.network.log.reason()
        finally:
            self._set_input_shapes(declared)
        return None if is_sound else reason

    def label_layers(self) -> None:
        """A kernel's description has its layers' metadata, and not their names. The ONNX parser sets its own."""
        for layer in self.layers:
            layer.metadata = layer.metadata or layer.name

    def shape_inputs(self) -> list[str]:
        """The inputs whose values decide a shape."""
        return [name for name, tensor in self.graph.inputs.items() if self.handles[tensor].is_shape_tensor]

    def _set_input_shapes(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        for name, shape in shapes.items():
            self.handles[self.graph.inputs[name]].shape = shape

    def _number(self, handle: Any) -> int:
        if id(handle) not in self._numbers:
            self._numbers[id(handle)] = len(self.handles)
            self.handles.append(handle)
        return self._numbers[id(handle)]

    def _numbers_of(self, handles: list[Any]) -> tuple[int | None, ...]:
        return tuple(None if handle is None else self._number(handle) for handle in handles)

    def _named(self, side: str, handles: list[Any]) -> dict[str, int]:
        names = [handle.name for handle in handles]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise InputError(f"two {side}s are called {repeated[0]!r}")
        return {handle.name: self._number(handle) for handle in handles}

    def _nodes(self) -> list[Node]:
        nodes = []
        for index, layer in enumerate(self.layers):
            kind = layer_type(layer, self.network.trt)
            if kind == "ATTENTION_INPUT":
                continue
            inputs = self._numbers_of([layer.get_input(k) for k in range(layer.num_inputs)])
            outputs = tuple(self._number(layer.get_output(k)) for k in range(layer.num_outputs))
            op = Op.__members__.get(kind, Op.OPAQUE)
            attributes = read_attributes(layer, LAYERS[kind][1], inputs, self.network) if kind in LAYERS else {}
            scope = getattr(layer, "loop", None) or getattr(layer, "conditional", None)
            origin = self.network.origins.get(index)
            source = ONNX_NODE.search(layer.metadata)
            node = Node(
                index,
                layer.name,
                op,
                inputs,
                outputs,
                {"layer_type": kind} if op is Op.OPAQUE else attributes,
                origin,
                scope and self._number(scope),
                source[1] if source else None,
                module=self.network.modules.get(source[1]) if source else None,
            )
            nodes.append(self._attention(node, layer.attention) if kind == "ATTENTION_OUTPUT" else node)
        return nodes

    def _attention(self, node: Node, attention: Any) -> Node:
        """Read an attention's two boundary layers as one node."""
        scale = attention.normalization_quantize_scale
        optional = [attention.mask, scale, attention.query_lengths, attention.key_value_lengths]
        inputs = self._numbers_of([*(attention.get_input(k) for k in range(3)), *optional])
        attributes = read_attributes(attention, ATTENTION, inputs, self.network)
        attributes["quantize_to"] = scale and DTYPE_OF_TENSORRT[attention.normalization_quantize_to_type.name]
        return replace(node, name=attention.name, op=Op.ATTENTION, inputs=inputs, attrs=attributes)

    def _tensor(self, number: int, node: Node | None) -> TensorInfo:
        """A layer with a wrong shape or type is accepted when it is added, and fails only here."""
        shape = shape_of(self.handles[number])
        if shape is None or self.network.log.errors:
            raise self.network.refusal(node.index if node else None)
        dtype = self.handles[number].dtype.name
        if dtype not in DTYPE_OF_TENSORRT:
            raise UnsupportedError(f"the network contains the type {dtype}, which tensoracle does not know")
        return TensorInfo(DTYPE_OF_TENSORRT[dtype], shape)

    def _dimension_names(self, inputs: Mapping[str, int]) -> dict[tuple[str, int], str]:
        with self.network.log.ignored():
            return {
                (name, axis): label
                for name, number in inputs.items()
                for axis, size in enumerate(self.handles[number].shape)
                if size < 0 and (label := self.handles[number].get_dimension_name(axis))
            }
