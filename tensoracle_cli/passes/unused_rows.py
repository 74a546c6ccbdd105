"""Where only a few positions go on, as a decoder's last token or a classifier's first, computing only those.

The gather or slice that picks them moves up through the layers that treat each position alone: in a transformer, to
the end of the last attention.
"""

from typing import NamedTuple

import numpy as np

from tensoracle_cli.arrays import Array
from tensoracle_cli.ir.graph import Graph, Node
from tensoracle_cli.ir.operators import Binary, Op
from tensoracle_cli.ir.rewriter import Builder, Rewriter
from tensoracle_cli.passes.row_wise import inputs_by_rows, is_inside_a_pair, slice_cuts


class _Choice(NamedTuple):
    axis: int
    kept: int
    positions: Array | None  # A slice's. A gather has its own.


def skip_unused_rows(graph: Graph) -> Graph:
    rewriter = Rewriter(graph)
    taken: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in taken or node.op not in (Op.GATHER, Op.SLICE) or not (choice := _choice(graph, node)):
            continue
        region = _region(graph, node, choice.axis)
        sources = {t for each in region for t in each.reads if graph.producer.get(t) not in region} - graph.constants
        parts_a_pair = any(is_inside_a_pair(graph, t) for t in sources)
        if any(each.op is Op.MATRIX_MULTIPLY for each in region) and not parts_a_pair:
            _move_up(rewriter, node, choice, region)
            taken.update(region)
    return rewriter.finish()


def _choice(graph: Graph, node: Node) -> _Choice | None:
    """The positions that a layer chooses. None unless it is known to keep fewer positions of one axis."""
    shape = graph.tensors[node.reads[0]].shape
    if graph.is_constant(node) or graph.scopes[node]:
        return None
    if node.op is Op.GATHER:
        axis = node.attrs["axis"]
        indices = graph.tensors[node.reads[1]].shape
        count = indices[0] if indices else 1
        is_plain = (node.attrs["mode"], node.attrs["num_elementwise_dims"]) == ("DEFAULT", 0) and len(indices) < 2
        return _Choice(axis, count, None) if is_plain and (0 < count < shape[axis] or count == -shape[axis]) else None
    cut = [
        (axis, start + stride * np.arange(size))
        for axis, start, size, stride in slice_cuts(graph, node)
        if (start, size, stride) != (0, shape[axis], 1)
    ]
    if len(cut) != 1:
        return None
    ((axis, positions),) = cut
    fits = 0 < len(positions) < shape[axis] and positions.min() >= 0 and positions.max() < shape[axis]
    return _Choice(axis, len(positions), positions) if fits else None


def _region(graph: Graph, chooser: Node, axis: int) -> dict[Node, list[int]]:
    """The layers that only the chooser needs, last first, each with the places of its inputs that have the axis."""
    region = {chooser: [0]}
    waiting = [chooser]
    while waiting:
        reader = waiting.pop()
        for tensor in (reader.reads[place] for place in region[reader]):
            node = graph.producer.get(tensor)
            if node is None or node in region or graph.is_constant(node) or tensor in graph.outputs.values():
                continue
            is_private = all(
                other in region and all(at in region[other] for at, t in enumerate(other.reads) if t == tensor)
                for other in graph.consumers[tensor]
            )
            if is_private and graph.tensors[tensor].shape[axis] != 1 and (places := inputs_by_rows(graph, node, axis)):
                region[node] = places
                waiting.append(node)
    del region[chooser]
    return region


def _move_up(rewriter: Rewriter, chooser: Node, choice: _Choice, region: dict[Node, list[int]]) -> None:
    graph = rewriter.graph
    build = rewriter.at(chooser)
    axis = choice.axis
    if choice.positions is None:
        positions = build.shuffle(chooser.reads[1], shape=(choice.kept,))
    else:
        positions = build.constant("positions", choice.positions, "int32")
    chosen: dict[int, int] = {}
    for node in reversed(region):
        inputs = list(node.inputs)
        for place in region[node]:
            tensor = node.reads[place]
            if tensor not in chosen:
                chosen[tensor] = _rows_of(build, tensor, positions, axis)
            inputs[place] = chosen[tensor]
        shape = graph.tensors[node.outputs[0]].shape
        chosen[node.outputs[0]] = rewriter.repeat(node, inputs, (*shape[:axis], choice.kept, *shape[axis + 1 :]))
    result = chosen[chooser.reads[0]]
    if len(build.shape(result)) > len(build.shape(chooser.outputs[0])):
        result = build.squeeze(result, axis)
    else:
        result = build.add("rows", Op.IDENTITY, [result], build.dtype(result), build.shape(result))
    rewriter.substitute(chooser, result)


def _rows_of(build: Builder, x: int, positions: int, axis: int) -> int:
    size = build.shape(x)[axis]
    if size == 1:
        return x
    if size < 0:  # It may be 1 at run time, and broadcast.
        found = build.cast("size", build.take("size", build.shape_of(x), [axis], 0), build.dtype(positions))
        one = build.like("one", 1, positions)
        is_longer = build.binary("size", Binary.MIN, build.binary("size", Binary.SUB, found, one), one)
        positions = build.binary("positions", Binary.PROD, positions, is_longer)
    return build.gather("rows", x, positions, axis)
