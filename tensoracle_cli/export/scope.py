"""The nodes of one ONNX graph as they are written, and what a layer's writer may ask for."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from tensoracle_cli.arrays import Array, numpy_dtype
from tensoracle_cli.deferred import Deferred
from tensoracle_cli.dtypes import LARGEST
from tensoracle_cli.errors import OracleLacksError, UnsupportedError
from tensoracle_cli.ir.graph import Graph, Node
from tensoracle_cli.ir.operators import Op
from tensoracle_cli.oracle.evaluate import fold

NVIDIA = "trt"
_PARSERS_OWN = re.compile("^(ONNXTRT_|tmp_)+")  # It would confuse such a name with one that it makes itself.
_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual")


class NeedsOpset(Exception):
    def __init__(self, version: int, layer: Node) -> None:
        self.version = version
        self.layer = layer


def onnx_type(dtype: str) -> ir.DataType:
    return ir.DataType.from_numpy(numpy_dtype(dtype))


def dtype_of(value: ir.Value) -> str:
    assert value.dtype is not None
    return value.dtype.numpy().name


@dataclass
class File:
    """What the scopes of one file share."""

    graph: Graph
    opset: int
    folded: dict[int, Array]  # It outlasts an attempt at too low an opset.
    initializers: list[ir.Value] = field(default_factory=list)
    stored: dict[int, ir.Value] = field(default_factory=dict)
    value_names: set[str] = field(default_factory=set)
    node_names: set[str] = field(default_factory=set)
    uses_nvidia: bool = False


def unique(name: str, taken: set[str]) -> str:
    name = _PARSERS_OWN.sub("", name)
    found = name
    count = 1
    while found in taken:
        count += 1
        found = f"{name}_{count}"
    taken.add(found)
    return found


class Scope:
    def __init__(self, file: File, values: dict[int, ir.Value], layer: Node) -> None:
        self.file = file
        self.graph = file.graph
        self.values = values
        self.layer = layer
        self.nodes: list[ir.Node] = []

    def refusal(self, why: str) -> UnsupportedError:
        return UnsupportedError(
            f"layer {self.layer.name!r} ({self.layer.kind}) cannot be written as ONNX: {why}", origin=self.layer.origin
        )

    def need(self, version: int) -> None:
        if self.file.opset < version:
            raise NeedsOpset(version, self.layer)

    def shape(self, tensor: int) -> tuple[int, ...]:
        return self.graph.tensors[tensor].shape

    def dtype(self, tensor: int) -> str:
        return self.graph.tensors[tensor].dtype

    def is_stored(self, tensor: int) -> bool:
        """A constant, or weights that a layer only makes narrower, which are stored at that width."""
        if tensor not in self.graph.constants:
            return False
        node = self.graph.producer[tensor]
        is_narrowing = node.op is Op.CAST and self.dtype(node.reads[0]) == "float32" and self.dtype(tensor) in LARGEST
        return node.op in (Op.CONSTANT, Op.QUANTIZE) or is_narrowing

    def known(self, tensor: int | None) -> Array | None:
        """A constant's values, in its own type."""
        if tensor is None or tensor not in self.graph.constants:
            return None
        node = self.graph.producer[tensor]
        dtype = numpy_dtype(self.dtype(tensor))
        if node.op is Op.CONSTANT and node.attrs["weights"] is not None:
            return np.asarray(node.attrs["weights"], dtype).reshape(node.attrs["shape"])
        if tensor not in self.file.folded:
            try:
                self.file.folded[tensor] = fold(self.graph, tensor).astype(dtype)
            except OracleLacksError as error:
                raise self.refusal(error.message) from None
        return self.file.folded[tensor]

    def __getitem__(self, tensor: int) -> ir.Value:
        if tensor in self.values:
            return self.values[tensor]
        if tensor not in self.file.stored:
            self.file.stored[tensor] = self.stored(tensor, lambda values: values)
        return self.file.stored[tensor]

    def stored(self, tensor: int, arrange: Callable[[Array], Array]) -> ir.Value:
        """A constant, reshaped or transposed. Deferred weights are made only as the file is written."""
        node = self.graph.producer[tensor]
        if not isinstance(weights := node.attrs.get("weights"), Deferred):
            return self.constant(arrange(np.asarray(self.known(tensor))), name=node.name)
        shape = node.attrs["shape"]
        dtype = onnx_type(self.dtype(tensor))

        def made() -> ir.Tensor[Array]:
            return ir.Tensor(np.ascontiguousarray(arrange(np.asarray(weights).reshape(shape))))

        sizes = ir.Shape(arrange(np.broadcast_to(0, shape)).shape)
        return self._initializer(ir.LazyTensor(made, dtype, sizes, name=unique(node.name, self.file.value_names)))

    def constant(self, values: Any, dtype: str | None = None, *, name: str | None = None) -> ir.Value:
        name = unique(name or f"{self.layer.name}:constant", self.file.value_names)
        return self._initializer(ir.Tensor(np.asarray(values, dtype and numpy_dtype(dtype), order="C"), name=name))

    def _initializer(self, tensor: ir.Tensor[Array] | ir.LazyTensor) -> ir.Value:
        value = ir.Value(name=tensor.name, shape=tensor.shape, type=ir.TensorType(tensor.dtype), const_value=tensor)
        self.file.initializers.append(value)
        return value

    def like(self, values: Any, x: ir.Value) -> ir.Value:
        return self.constant(values, dtype_of(x))

    def integers(self, tensor: int | None, otherwise: Any = None, *, shape: Sequence[int] | None = None) -> ir.Value:
        """A tensor as int64, which ONNX takes for sizes and axes. `otherwise` is the attribute that it replaces."""
        values = otherwise if tensor is None else self.known(tensor)
        if values is not None:
            return self.constant(values if shape is None else np.reshape(values, shape), "int64")
        assert tensor is not None
        value = self.cast(self[tensor], "int64")
        return value if shape is None or len(shape) == len(self.shape(tensor)) else self.reshape(value, shape)

    def cast(self, x: ir.Value, dtype: str) -> ir.Value:
        return x if dtype_of(x) == dtype else self.add("Cast", x, dtype=dtype, to=int(onnx_type(dtype)))

    def reshape(self, x: ir.Value, shape: Sequence[int]) -> ir.Value:
        return self.add("Reshape", x, self.constant(shape, "int64"))

    def transpose(self, x: ir.Value, order: Sequence[int]) -> ir.Value:
        return x if list(order) == sorted(order) else self.add("Transpose", x, perm=list(order))

    def unsqueeze(self, x: ir.Value, axes: Sequence[int]) -> ir.Value:
        return self.add("Unsqueeze", x, self.constant(axes, "int64")) if axes else x

    def item(self, vector: ir.Value, index: int) -> ir.Value:
        return self.add("Gather", vector, self.constant(index, "int64"))

    def size(self, tensor: int, axis: int) -> ir.Value:
        static = self.shape(tensor)[axis]
        return self.constant(static, "int64") if static >= 0 else self.item(self.add("Shape", self[tensor]), axis)

    def count_to(self, end: ir.Value) -> ir.Value:
        return self.add("Range", self.constant(0, "int64"), end, self.constant(1, "int64"))

    def reduce(self, op_type: str, x: ir.Value, axes: Sequence[int], *, keep: bool = True) -> ir.Value:
        if op_type == "ReduceSum" or self.file.opset >= 18:
            return self.add(op_type, x, self.constant(axes, "int64"), keepdims=int(keep))
        return self.add(op_type, x, axes=list(axes), keepdims=int(keep))

    def add(self, op_type: str, *inputs: ir.Value | None, dtype: str | None = None, **attributes: Any) -> ir.Value:
        """The result has the type of the first input, unless it is given or the operator has its own."""
        first = inputs[op_type == "Where"]
        assert first is not None
        usual = "bool" if op_type in _COMPARISONS else "int64" if op_type == "Shape" else dtype_of(first)
        types = tuple(value and dtype_of(value) for value in inputs)
        if dtype_of(first) in LARGEST and _first_opset(op_type, types, dtype or usual, self.file.opset) is None:
            wide = [self.cast(x, "float32") if x and dtype_of(x) in LARGEST else x for x in inputs]
            return self.cast(self.add(op_type, *wide, dtype=dtype, **attributes), dtype or usual)
        return self.several(op_type, inputs, [dtype or usual], **attributes)[0]

    def several(
        self, op_type: str, inputs: Sequence[ir.Value | None], dtypes: Sequence[str], **attributes: Any
    ) -> Sequence[ir.Value]:
        inputs = list(inputs)
        domain = NVIDIA if op_type.startswith("TRT_") else ""
        while inputs[-1] is None:
            inputs.pop()
        types = tuple(value and dtype_of(value) for value in inputs)
        if domain:
            self.file.uses_nvidia = True
        elif version := _first_opset(op_type, types, dtypes[0], self.file.opset):
            self.need(version)
        else:
            raise self.refusal(f"{op_type} takes no {types[0]}")
        name = unique(f"{self.layer.name}:{op_type.lower()}", self.file.node_names)
        outputs = [self.fresh(name, dtype) for dtype in dtypes]
        self.nodes.append(ir.node(op_type, inputs, attributes, domain=domain, outputs=outputs, name=name))
        return outputs

    def fresh(self, name: str, dtype: str, shape: Sequence[int] | None = None) -> ir.Value:
        dims = None if shape is None else ir.Shape([None if size < 0 else size for size in shape])
        return ir.Value(
            name=unique(f"{name}:output", self.file.value_names), type=ir.TensorType(onnx_type(dtype)), shape=dims
        )


@cache
def _first_opset(op_type: str, inputs: tuple[str | None, ...], output: str, lowest: int) -> int | None:
    """The first opset, from `lowest` up, at which the operator takes these types."""

    def takes(formals: Sequence[Any], dtypes: Sequence[str | None]) -> bool:
        names = (dtype and f"tensor({onnx_type(dtype).name.lower()})" for dtype in dtypes)
        return all(name is None or name in formals[min(at, len(formals) - 1)].types for at, name in enumerate(names))

    for version in range(lowest, onnx.defs.onnx_opset_version() + 1):
        if onnx.defs.has(op_type, version):
            schema = onnx.defs.get_schema(op_type, version)
            if takes(schema.inputs, inputs) and takes(schema.outputs, [output]):
                return version
    return None
