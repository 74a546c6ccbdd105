"""fp16 and bf16: giving the chosen layers narrow inputs, with casts only at the borders of their regions."""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial

import numpy as np

from tensoracle_cli.deferred import narrowed
from tensoracle_cli.dtypes import LARGEST, short_name
from tensoracle_cli.ir.graph import Graph, Node
from tensoracle_cli.ir.operators import RESHAPES, WEIGHT_ATTRIBUTES, Op
from tensoracle_cli.ir.rewriter import Rewriter
from tensoracle_cli.oracle.evaluate import fold
from tensoracle_cli.quantization.placement import Placement


def narrow_regions(graph: Graph, placement: Placement) -> Graph:
    rewriter = Rewriter(graph)
    converted: dict[Hashable, int] = {}

    def as_type(tensor: int | None, dtype: str, reader: Node) -> int | None:
        if tensor is None or graph.tensors[tensor].dtype != "float32":
            return tensor
        if dtype == rewriter.tensors[tensor].dtype:
            return tensor
        key = (_before_new_axes(graph, tensor), graph.tensors[tensor].shape, dtype)
        if key not in converted:
            converted[key] = rewriter.at(reader).cast(f"to_{short_name(dtype)}", tensor, dtype)
        return converted[key]

    types = {node: placement.of(node).floats.dtype for node in graph.nodes if not graph.is_constant(node)}
    for node, dtype in types.items():
        if dtype != "float32":
            rewriter.tensors |= {tensor: replace(graph.tensors[tensor], dtype=dtype) for tensor in node.outputs}
    for node, dtype in types.items():
        inputs = node.inputs if node.op is Op.SHAPE else tuple(as_type(tensor, dtype, node) for tensor in node.inputs)
        own = {
            name: narrowed(node.attrs[name].size, partial(np.asarray, node.attrs[name]), dtype)
            for name in WEIGHT_ATTRIBUTES
            if dtype != "float32" and node.attrs.get(name) is not None
        }
        if own or inputs != node.inputs:
            rewriter.change(node, inputs=inputs, attrs={**node.attrs, **own} if own else node.attrs)
    for name, tensor in graph.outputs.items():
        if rewriter.tensors[tensor] != graph.tensors[tensor]:
            rewriter.outputs[name] = rewriter.at(graph.producer[tensor]).cast("to_fp32", tensor, "float32")
    return rewriter.finish()


def _before_new_axes(graph: Graph, tensor: int) -> int:
    """The ONNX parser gives shared weights a leading axis anew for each layer. They are narrowed only once."""
    node = graph.producer.get(tensor)
    if node is None or node.op not in RESHAPES or tensor not in graph.constants or -1 in graph.tensors[tensor].shape:
        return tensor
    orders = [node.attrs.get(name, ()) for name in ("first_transpose", "second_transpose")]
    return node.reads[0] if all(list(order) == sorted(order) for order in orders) else tensor


def store_constants_narrow(graph: Graph, placement: Placement) -> Graph:
    """This comes after quantizing, so that no time goes on weights that a format has replaced."""
    rewriter = Rewriter(graph)
    for node in graph.nodes:
        is_added = node.op is Op.CAST and node.outputs[0] not in placement.simplified.tensors
        if is_added and graph.is_constant(node) and (dtype := graph.tensors[node.outputs[0]].dtype) in LARGEST:
            build = rewriter.at(node)
            shape = graph.tensors[node.reads[0]].shape
            values = partial(fold, graph, node.reads[0])
            is_known = -1 not in shape
            made = (
                build.narrowed("constant", shape, values, dtype)
                if is_known
                else build.constant("constant", values(), dtype)
            )
            rewriter.substitute(node, made)
    return rewriter.finish()
