"""The query, key and value as the attention layer takes them: (batch, heads, tokens, width)."""

import math
from typing import NamedTuple

import numpy as np

from tensoracle_cli.errors import TensoracleError
from tensoracle_cli.ir.graph import Graph
from tensoracle_cli.ir.operators import MOVES
from tensoracle_cli.oracle.evaluate import Evaluator
from tensoracle_cli.passes.attention.pattern import Pattern, scaling

_EXACT_IN_FLOAT32 = 1 << 24


class Operands(NamedTuple):
    query: int
    key: int
    value: int
    key_is_transposed: bool  # Its last two axes are (width, tokens).
    scale: float
    suit_layer: bool = True  # Otherwise their shapes are such as only matmuls take.


def operands_of(graph: Graph, found: Pattern) -> Operands:
    """Keys and values that were repeated over a group come unrepeated."""
    (query, query_scale), (key, key_scale) = (_unscaled(graph, tensor) for tensor in found.first.reads)
    value = found.last.reads[1]
    transposed = found.first.attrs["op1"] == "NONE"
    q, k, v = (graph.tensors[tensor].shape for tensor in (query, key, value))
    k = (*k[:-2], k[-1], k[-2]) if transposed else k
    heads = q[1:-2]
    groups = k[1:-2]
    shared = groups in (heads, (*heads[:-1], 1)) and -1 not in heads
    batches_agree = q[0] == k[0] == v[0] or 1 not in (q[0], k[0], v[0])
    if not (shared and batches_agree and groups == v[1:-2] and q[-1] == k[-1] == v[-1] > 0):
        return Operands(found.first.reads[0], found.first.reads[1], value, transposed, found.scale, suit_layer=False)
    scale = found.scale * query_scale * key_scale
    keys = _sources(graph, key, transposed)
    values = _sources(graph, value, False)
    if (fewest := min(keys.keys() & values.keys(), default=0)) and (fewest < heads[0] or key != found.first.reads[1]):
        return Operands(query, keys[fewest], values[fewest], False, scale)
    return Operands(query, key, value, transposed, scale)


def _unscaled(graph: Graph, tensor: int) -> tuple[int, float]:
    factor = 1.0
    while tensor in graph.producer and (scaled := scaling(graph, graph.producer[tensor])):
        tensor = scaled[0]
        factor = factor * scaled[1]
    return tensor, factor


def _sources(graph: Graph, tensor: int, transposed: bool) -> dict[int, int]:
    """The tensors that give this one when each head is repeated, by number of heads. Positions are traced to tell."""
    shape = graph.tensors[tensor].shape
    source = tensor
    found: dict[int, int] = {}
    if len(shape) != 4 or -1 in shape or math.prod(shape) > _EXACT_IN_FLOAT32:
        return {}
    batch, heads, tokens, width = (*shape[:2], *shape[:1:-1]) if transposed else shape
    while True:
        sizes = graph.tensors[source].shape
        if len(sizes) == 4 and (sizes[0], *sizes[2:]) == (batch, tokens, width) and sizes[1] > 0 == heads % sizes[1]:
            positions = np.arange(math.prod(sizes), dtype=np.float32).reshape(sizes)
            try:
                (moved,) = Evaluator(graph).compute(graph, [tensor], {source: positions})
            except TensoracleError:
                return found
            if np.array_equal(moved.swapaxes(2, 3) if transposed else moved, positions.repeat(heads // sizes[1], 1)):
                found[sizes[1]] = source
        node = graph.producer.get(source)
        if node is None or node.op not in MOVES or not graph.constants.issuperset(node.reads[1:]):
            return found
        source = node.reads[0]
