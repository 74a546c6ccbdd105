"""Storing once the weights that several layers use, as a tied embedding table and output layer do."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
import onnx_ir as ir

from tensoracle_cli.arrays import Array

_FEWEST = 1024  # Values.
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)  # Codes must stay beside their Dequantize.


def share_weights(graph: ir.Graph) -> None:
    """Make each matrix that equals an earlier one, or its transpose, from that one. A builder folds those nodes."""
    by_size: dict[tuple[ir.DataType, int], list[ir.Value]] = defaultdict(list)
    for value in graph.initializers.values():
        tensor = value.const_value
        if tensor is None or tensor.dtype not in _FLOATS or tensor.size < _FEWEST:
            continue
        is_matrix = len(tensor.shape) >= 2 and math.prod(tensor.shape.numpy()[:-2]) == 1
        if is_matrix and not any(node.op_type.startswith("Conv") for node in value.consumers()):
            by_size[tensor.dtype, tensor.size].append(value)
    for values in by_size.values():
        if len(values) > 1:
            _share(graph, values)


def _share(graph: ir.Graph, values: list[ir.Value]) -> None:
    by_checksum: dict[int, list[ir.Value]] = defaultdict(list)
    for value in values:
        bits = _bits(value)
        earlier = by_checksum[int(bits.sum(dtype=np.uint64))]  # The order of the values does not change it.
        for original in earlier:
            if stand_in := _made_from(graph, original, bits, f"{value.name}:shared"):
                value.replace_all_uses_with(stand_in)
                break
        else:
            earlier.append(value)


def _made_from(graph: ir.Graph, original: ir.Value, bits: Array, name: str) -> ir.Value | None:
    """A value that has these bits and stores nothing. None where the original has others."""
    theirs = _bits(original)
    is_equal = np.array_equal(_matrix(theirs), _matrix(bits))
    if not is_equal and not np.array_equal(_matrix(theirs).T, _matrix(bits)):
        return None
    first = graph[0]

    def add(op_type: str, inputs: list[ir.Value], **attributes: Any) -> ir.Value:
        role = f"{name}_{op_type.lower()}"
        node = ir.node(op_type, inputs, attributes, outputs=[ir.Value(name=f"{role}:output")], name=role)
        graph.insert_before(first, node)
        return node.outputs[0]

    made = original
    last = theirs.ndim - 1
    if not is_equal:
        made = add("Transpose", [made], perm=[*range(last - 1), last, last - 1])
    if theirs.ndim != bits.ndim:
        made = add("Reshape", [made, add("Constant", [], value_ints=list(bits.shape))])
    return made


def _bits(value: ir.Value) -> Array:
    assert value.const_value is not None
    array = value.const_value.numpy()
    return array.view(f"u{array.itemsize}")


def _matrix(array: Array) -> Array:
    return array.reshape(array.shape[-2:])
