"""Proving that a mask shows each query just the keys up to its own position, whatever the lengths are."""

from dataclasses import dataclass

import numpy as np

from tensoracle_cli.arrays import Array
from tensoracle_cli.ir.graph import Graph, Node
from tensoracle_cli.ir.operators import RESHAPES, Binary, Op, Unary
from tensoracle_cli.oracle.axes.factors import same_size
from tensoracle_cli.oracle.axes.tracing import Axes
from tensoracle_cli.oracle.evaluate import fold

# What a condition is where the key comes before the query, where they are level, and where the key comes after.
Truth = tuple[bool, ...]
_QUERIES, _KEYS = -2, -1  # Axes of the scores.
_WHOLE = ("int32", "int64")
_COMPARISONS = {
    Binary.LESS: (True, False, False),
    Binary.EQUAL: (False, True, False),
    Binary.GREATER: (False, False, True),
}


def is_lower_triangle(visible: Array, queries: int, keys: int) -> bool:
    return min(queries, keys) > 0 and bool((visible == np.tri(queries, keys, dtype=bool)).all())


def is_causal(graph: Graph, axes: Axes, scores: int, condition: int, *, shows: bool) -> bool:
    """Whether a condition that is computed from positions is the causal mask."""
    return _Proof(graph, axes, scores).truth(condition) == (shows, shows, not shows)


@dataclass(frozen=True)
class _Proof:
    graph: Graph
    axes: Axes
    scores: int

    def truth(self, tensor: int, depth: int = 8) -> Truth | None:
        graph = self.graph
        node = graph.producer.get(tensor)
        if node is None or not depth:
            return None
        if tensor in graph.constants:
            values = fold(graph, tensor)
            return (bool(values.any()),) * 3 if values.any() == values.all() else None
        if node.operator in _COMPARISONS:
            counted = tuple(map(self._counted_axis, node.reads))
            truth = _COMPARISONS[Binary[node.attrs["op"]]]
            if counted == (_KEYS, _QUERIES):
                return truth
            return truth[::-1] if counted == (_QUERIES, _KEYS) else None
        if node.op is Op.UNSQUEEZE and graph.tensors[tensor].shape[-2:] == graph.tensors[node.reads[0]].shape[-2:]:
            return None if 1 in graph.tensors[tensor].shape[-2:] else self.truth(node.reads[0], depth - 1)
        if node.operator not in (Unary.NOT, Binary.AND, Binary.OR):
            return None
        parts = [self.truth(each, depth - 1) for each in node.reads]
        if None in parts:
            return None
        combine = all if node.operator is Binary.AND else any
        cases = zip(*filter(None, parts), strict=True)
        return tuple(combine(case) != (node.operator is Unary.NOT) for case in cases)

    def _counted_axis(self, tensor: int) -> int | None:
        """The axis of the scores, from the end, along the whole of which a tensor counts 0, 1, 2 and so on.

        A count of any other length would broadcast where that length is 1, as it is in a step of decoding.
        """
        graph = self.graph
        shape = graph.tensors[tensor].shape
        long = [axis - len(shape) for axis, size in enumerate(shape) if size != 1]
        if len(long) != 1 or not same_size(self.axes.of(tensor)[long[0]], self.axes.of(self.scores)[long[0]]):
            return None
        node = graph.producer.get(tensor)
        while node and (node.op in RESHAPES or node.op is Op.CAST):
            given = graph.tensors[node.reads[0]]
            is_plain = sum(size != 1 for size in given.shape) == 1 and graph.tensors[node.outputs[0]].dtype in _WHOLE
            node = graph.producer.get(node.reads[0]) if is_plain else None
        return long[0] if node and _counts_up(graph, node) else None


def _counts_up(graph: Graph, node: Node) -> bool:
    if node.op is not Op.FILL or node.attrs["operation"] != "LINSPACE":
        return False
    for position, name, expected in ((1, "alpha", 0), (2, "beta", 1)):
        given = node.inputs[position] if position < len(node.inputs) else None
        if given is not None and given not in graph.constants:
            return False
        if not np.all((node.attrs[name] if given is None else fold(graph, given)) == expected):
            return False
    return True
