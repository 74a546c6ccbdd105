"""Writers of attention and the layers around it."""

from typing import Any

from onnx_ir import Value

from tensoracle_cli.export.scope import Scope
from tensoracle_cli.ir.graph import Graph, Node
from tensoracle_cli.passes.attention.matmuls import with_attention_as_matmuls


def with_writable_attention(graph: Graph, opset: int) -> Graph:
    """Write attention as matmuls, which any TensorRT parses, unless this opset has a node that is as fast."""

    def needs_matmuls(node: Node) -> bool:
        heads, *groups = (graph.tensors[each].shape[1] for each in node.reads[:3])
        has_known_groups = all(count in (1, heads) or min(count, heads) > 0 for count in groups)
        return has_known_groups and not _is_one_node(graph, node, opset)

    return with_attention_as_matmuls(graph, needs_matmuls)


def _is_one_node(graph: Graph, node: Node, opset: int) -> bool:
    is_narrow = graph.tensors[node.reads[0]].dtype != "float32"
    return opset >= 23 and is_narrow and node.inputs[3] is None and node.attrs["causal_kind"] != "LOWER_RIGHT"


def attention(s: Scope, query: int, key: int, value: int, *_: int | None, **attrs: Any) -> Value:
    """Write a layer that `with_writable_attention` has left."""
    if not s.layer.is_plain_attention:
        raise s.refusal(
            "only softmax attention over padded tensors is written, with no lengths and no scale of its own"
        )
    if not _is_one_node(s.file.graph, s.layer, s.file.opset):
        raise s.refusal("grouped keys need static heads")
    return s.add("Attention", s[query], s[key], s[value], scale=1.0, is_causal=int(attrs["causal_kind"] != "NONE"))


def rotary_embedding(
    s: Scope, x: int, cos: int, sin: int, positions: int | None = None, *, interleaved: bool, rotary_embedding_dim: int
) -> Value:
    inputs = s[x], s[cos], s[sin], None if positions is None else s.integers(positions)
    return s.add("RotaryEmbedding", *inputs, interleaved=int(interleaved), rotary_embedding_dim=rotary_embedding_dim)


def kv_cache_update(
    s: Scope, cache: int, update: int, starts: int, lengths: int | None = None, *, cache_mode: str, update_form: str
) -> Value:
    if lengths is not None or (cache_mode, update_form) != ("LINEAR", "PADDED_BHND"):
        raise s.refusal("only a linear cache with padded updates is written")
    return s.add("TensorScatter", s[cache], s[update], s.integers(starts), axis=-2)
