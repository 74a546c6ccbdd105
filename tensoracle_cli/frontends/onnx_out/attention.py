"""Writers of attention and the layers around it."""

import math
from typing import Any

from onnx_ir import Value

from tensoracle_cli.frontends.onnx_out.scope import Scope


def attention(s: Scope, query: int, key: int, value: int, mask: int | None, *_: int | None, **attrs: Any) -> Value:
    """As matmuls, which any TensorRT parses. From opset 23 it is one node, where the parser's layer has a kernel."""
    if not s.layer.is_plain_attention:
        raise s.refusal(
            "only softmax attention over padded tensors is written, with no lengths and no scale of its own"
        )
    causal = attrs["causal_kind"]
    if s.file.opset >= 23 and s.dtype(query) != "float32" and mask is None and causal != "LOWER_RIGHT":
        return s.add("Attention", s[query], s[key], s[value], scale=1.0, is_causal=int(causal != "NONE"))
    keys, values = (_repeated(s, each, s.shape(query)[1]) for each in (key, value))
    scores = s.add("MatMul", s[query], s.transpose(keys, [0, 1, 3, 2]))
    if mask is not None and s.dtype(mask) != "bool":
        scores = s.add("Add", scores, s[mask])
    elif mask is not None:
        scores = s.add("Where", s[mask], scores, s.like(-math.inf, scores))
    if causal != "NONE":
        queries, count = s.size(query, 2), s.size(key, 2)
        last_seen = s.count_to(queries)
        last_seen = s.add("Add", last_seen, s.add("Sub", count, queries)) if causal == "LOWER_RIGHT" else last_seen
        future = s.add("Greater", s.count_to(count), s.unsqueeze(last_seen, [1]))
        scores = s.add("Where", future, s.like(-math.inf, scores), scores)
    return s.add("MatMul", s.add("Softmax", scores, axis=3), values)


def _repeated(s: Scope, tensor: int, heads: int) -> Value:
    _, groups, _, width = s.shape(tensor)
    if groups in (1, heads):
        return s[tensor]
    if min(groups, heads, width) < 0:
        raise s.refusal("grouped keys need static heads and a static width")
    spread = s.add("Expand", s.unsqueeze(s[tensor], [2]), s.constant([1, 1, heads // groups, 1, 1], "int64"))
    return s.reshape(spread, [0, heads, -1, width])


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
