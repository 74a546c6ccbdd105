"""Making a step's KV cache what an engine keeps: of a fixed capacity, in a narrow float, and updated in place.

A source writes each update as a scatter into an fp32 cache of any length, so that the oracle needs no more positions
than a text has. The values are the same.
"""

from dataclasses import replace

from tensoracle_cli.errors import InputError
from tensoracle_cli.ir import steps
from tensoracle_cli.ir.graph import Graph, Node, TensorInfo
from tensoracle_cli.ir.operators import Op
from tensoracle_cli.ir.rewriter import Rewriter


def cache_update(graph: Graph, past: str) -> Node:
    """The layer that writes the new tokens into one input of the state. Casts may stand on both sides of it."""
    node = graph.producer.get(graph.outputs[graph.state[past]])
    while node and node.op in (Op.CAST, Op.IDENTITY):
        node = graph.producer.get(node.reads[0])
    if node and (node.op is Op.KV_CACHE_UPDATE or _is_scatter_of_positions(node)):
        source = node.reads[0]
        while source in graph.producer and graph.producer[source].op in (Op.CAST, Op.IDENTITY):
            source = graph.producer[source].reads[0]
        if source == graph.inputs[past]:
            return node
    raise InputError(f"the output {graph.state[past]!r} is not {past!r} with the new tokens written in")


def _is_scatter_of_positions(node: Node) -> bool:
    return node.op is Op.SCATTER and (node.attrs["mode"], node.attrs["axis"]) == ("ELEMENT", steps.CONTEXT_AXIS)


def with_cache_layers(graph: Graph, capacity: int) -> Graph:
    rewriter = Rewriter(graph)
    start = graph.inputs[steps.START]
    for past, present in graph.state.items():
        node = cache_update(graph, past)
        build = rewriter.at(node)
        cache = graph.inputs[past]
        (result,) = node.outputs
        rows, heads, _, width = graph.tensors[cache].shape
        about = TensorInfo(graph.tensors[result].dtype, (rows, heads, capacity, width))
        rewriter.tensors[cache] = rewriter.tensors[result] = about
        inputs = (cache, node.reads[2 if node.op is Op.SCATTER else 1], build.cast("start", start, "int32"))
        attrs = {"cache_mode": "LINEAR", "update_form": "PADDED_BHND"}
        rewriter.change(node, op=Op.KV_CACHE_UPDATE, inputs=inputs, attrs=attrs)
        rewriter.outputs[present] = result
    names = {place: name for place, name in graph.dimension_names.items() if name != steps.CONTEXT}
    return replace(rewriter.finish(), dimension_names=names)
