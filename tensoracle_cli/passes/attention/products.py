"""An attention layer written out as matmuls and a softmax."""

import math

import numpy as np

from tensoracle_cli.ir.graph import Graph, Node
from tensoracle_cli.ir.operators import Binary, Op
from tensoracle_cli.ir.rewriter import Builder, Rewriter


def with_attention_as_products(graph: Graph) -> Graph:
    """Those with lengths, a scale of their own or dynamic heads stay as they are."""
    rewriter = Rewriter(graph)
    for node in graph.nodes:
        if node.is_plain_attention and all(graph.tensors[each].shape[1] > 0 for each in node.reads[:3]):
            rewriter.substitute(node, _products(rewriter.at(node), node))
    return rewriter.finish()


def _products(build: Builder, node: Node) -> int:
    query, mask, causal = node.reads[0], node.inputs[3], node.attrs["causal_kind"]
    key, value = (_for_each_head(build, each, build.shape(query)[1]) for each in node.reads[1:3])
    scores = build.matmul("scores", query, key)
    if mask is not None and build.dtype(mask) != "bool":
        scores = build.binary("mask", Binary.SUM, scores, mask)
    elif mask is not None:
        scores = build.select("mask", mask, scores, build.like("hidden", -math.inf, scores))
    if causal != "NONE":
        future = _future(build, query, key, ends_align=causal == "LOWER_RIGHT")
        scores = build.select("causal", future, build.like("hidden", -math.inf, scores), scores)
    weights = build.add("softmax", Op.SOFTMAX, [scores], build.dtype(scores), build.shape(scores), axes=1 << 3)
    shape = build.shape(node.outputs[0])
    return build.add("mix", Op.MATRIX_MULTIPLY, [weights, value], build.dtype(value), shape, op0="NONE", op1="NONE")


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
