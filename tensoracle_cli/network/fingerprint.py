"""A digest of all that decides what a network's plan does."""

from typing import Any

from tensoracle_cli.cache import digest
from tensoracle_cli.deferred import described
from tensoracle_cli.ir.graph import Graph
from tensoracle_cli.ir.operators import Op
from tensoracle_cli.network.attributes import ATTENTION, LAYERS, layer_type, read_attribute
from tensoracle_cli.network.readback import Readback

# A Graph has these in another form: as edges, scopes, types and names.
_ELSEWHERE = {
    *("attention", "conditional", "loop", "mask", "name", "type", "num_inputs", "num_outputs", "causal", "padding_nd"),
    *("key_value_lengths", "query_lengths", "normalization_quantize_scale", "normalization_quantize_to_type"),
    "update_lengths",
}


def of_values(graph: Graph) -> str:
    """A digest of all that a Graph computes. Its layers' names are no part of that."""
    layers = [
        [
            node.index,
            node.op.name,
            node.inputs,
            node.outputs,
            node.scope,
            {k: described(v) for k, v in node.attrs.items()},
        ]
        for node in graph.nodes
    ]
    tensors = [[number, tensor.dtype, tensor.shape] for number, tensor in graph.tensors.items()]
    return digest.of_json([layers, tensors, list(graph.inputs.items()), list(graph.outputs.items())])


def of_names(graph: Graph) -> str:
    """A plan holds the names of its layers, and requires axes of one name to be equal."""
    layers = [[node.name, node.also_serves] for node in graph.nodes]
    return digest.of_json([layers, sorted(graph.dimension_names.items())])


def is_whole(graph: Graph) -> bool:
    return all(node.op is not Op.OPAQUE for node in graph.nodes)


def of_the_rest(readback: Readback) -> str:
    """A digest of each property that the network has and its Graph lacks, so that a newer library's are in it too."""
    network = readback.network
    graph = readback.graph
    with network.log.ignored():
        layers = [_further_properties(readback.layers[node.index], network.trt) for node in graph.nodes]
        edges = [
            _properties(readback.handles[tensor], set()) for tensor in (*graph.inputs.values(), *graph.outputs.values())
        ]
        debugged = [tensor for tensor in graph.tensors if network.raw.is_debug_tensor(readback.handles[tensor])]
    name = None if network.raw.name.startswith("Unnamed Network") else network.raw.name  # The default has a count.
    return digest.of_json([name, layers, edges, debugged])


def _further_properties(layer: Any, trt: Any) -> dict[str, str]:
    kind = layer_type(layer, trt)
    listed = ATTENTION if kind == "ATTENTION_OUTPUT" else LAYERS.get(kind, ("", ""))[1]
    known = _ELSEWHERE | {entry.partition("@")[0] for entry in listed.split()}
    return _properties(getattr(layer, "attention", layer), known)


def _properties(owner: Any, known: set[str]) -> dict[str, str]:
    kind = type(owner)
    names = (name for name in dir(kind) if name not in known and isinstance(getattr(kind, name), property))
    return {name: repr(read_attribute(owner, name)) for name in names}
