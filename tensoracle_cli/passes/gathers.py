"""A gather of two runs of the last axis, as slices. Rotary positions are often written so."""

import numpy as np

from tensoracle_cli.dtypes import LARGEST
from tensoracle_cli.ir.graph import Graph, Node
from tensoracle_cli.ir.operators import Op
from tensoracle_cli.ir.rewriter import Rewriter
from tensoracle_cli.oracle.evaluate import fold


def slice_gathers(graph: Graph, _placement: object) -> Graph:
    rewriter = Rewriter(graph)
    for node in graph.nodes:
        if node.op is Op.GATHER and len(runs := _runs(graph, node)) == 2:
            build = rewriter.at(node)
            axis = node.attrs["axis"]
            result = graph.tensors[node.outputs[0]]
            parts = [build.slice("run", node.reads[0], axis, start, size) for start, size in runs]
            rewriter.substitute(node, build.add("runs", Op.CONCATENATION, parts, result.dtype, result.shape, axis=axis))
    return rewriter.finish()


def _runs(graph: Graph, node: Node) -> list[tuple[int, int]]:
    """The start and the length of each run of consecutive indices."""
    x, indices = (graph.tensors[tensor] for tensor in node.reads)
    is_plain = node.attrs == {"axis": len(x.shape) - 1, "mode": "DEFAULT", "num_elementwise_dims": 0}
    if not is_plain or x.dtype not in LARGEST or len(indices.shape) != 1 or node.reads[1] not in graph.constants:
        return []
    values = fold(graph, node.reads[1])
    if not values.size or values.min() < 0 or values.max() >= x.shape[-1]:
        return []
    return [(int(run[0]), len(run)) for run in np.split(values, np.flatnonzero(np.diff(values) != 1) + 1)]
