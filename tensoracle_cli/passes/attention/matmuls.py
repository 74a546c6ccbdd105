"""Attention as matmuls and a softmax, for a build and for an export."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tensoracle_cli.declaration import Shape
from tensoracle_cli.ir.graph import Graph, Node
from tensoracle_cli.ir.operators import Binary, Op
from tensoracle_cli.ir.rewriter import Builder, Rewriter


def attention_as_matmuls(
    build: Builder, scores: int, masks: Iterable[Callable[[int], int]], value: int, shape: Shape, **attrs: Any
) -> int:
    """Add the layers that follow the scores: the masks, a softmax and the product with the values.

    The product has this shape and these attributes. TensorRT fuses the layers where nothing comes between them.
    """
    for apply_mask in masks:
        scores = apply_mask(scores)
    last_axis = 1 << len(build.shape(scores)) - 1
    weights = build.add("softmax", Op.SOFTMAX, [scores], build.dtype(scores), build.shape(scores), axes=last_axis)
    return build.add("mix", Op.MATRIX_MULTIPLY, [weights, value], build.dtype(value), shape, **attrs)


def with_attention_as_matmuls(graph: Graph, is_chosen: Callable[[Node], bool]) -> Graph:
    """Write out the chosen attention layers. Those with lengths or a scale of their own stay as they are."""
    rewriter = Rewriter(graph)
    for node in graph.nodes:
        if node.is_plain_attention and is_chosen(node):
            rewriter.substitute(node, _written_out(rewriter.at(node), node))
    return rewriter.finish()


def _written_out(build: Builder, node: Node) -> int:
    query = node.reads[0]
    key, value = (_for_each_head(build, each, build.shape(query)[1]) for each in node.reads[1:3])
    mask = node.inputs[3]
    causal = node.attrs["causal_kind"]

    def apply_own_mask(scores: int) -> int:
        if mask is None:
            return scores
        if build.dtype(mask) == "bool":
            return build.select("mask", mask, scores, build.like("hidden", -math.inf, scores))
        return build.binary("mask", Binary.SUM, scores, mask)

    def hide_the_future(scores: int) -> int:
        if causal == "NONE":
            return scores
        future = _future(build, query, key, ends_align=causal == "LOWER_RIGHT")
        return build.select("causal", future, build.like("hidden", -math.inf, scores), scores)

    scores = build.matmul("scores", query, key)
    shape = build.shape(node.outputs[0])
    return attention_as_matmuls(build, scores, [apply_own_mask, hide_the_future], value, shape, op0="NONE", op1="NONE")


def _for_each_head(build: Builder, tensor: int, heads: int) -> int:
    groups = build.shape(tensor)[1]
    return tensor if groups in (1, heads) else build.take("heads", tensor, np.arange(heads) // (heads // groups), 1)


def _future(build: Builder, query: int, key: int, *, ends_align: bool) -> int:
    """True where a key comes after a query."""

    def positions(tensor: int, shape: tuple[int, ...]) -> int:
        count = build.take("count", build.shape_of(tensor), [2], 0)
        inputs = [count, build.constant("first", 0, "int64"), build.constant("step", [1], "int64")]
        attrs = {"operation": "LINSPACE", "shape": None, "alpha": None, "beta": None}
        found = build.add("positions", Op.FILL, inputs, "int64", build.shape(tensor)[2:3], **attrs)
        return build.shuffle(build.binary("from_end", Binary.SUB, found, count) if ends_align else found, shape=shape)

    return build.compare("future", Binary.GREATER, positions(key, (1, 1, 1, -1)), positions(query, (1, 1, -1, 1)))
