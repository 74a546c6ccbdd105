"""Attention and the layers around it. Tensors are (batch, heads, tokens, width)."""

from collections.abc import Sequence

import numpy as np

from tensoracle_cli.arrays import Array, namespace
from tensoracle_cli.ir import rounding
from tensoracle_cli.oracle.ops.indexing import take
from tensoracle_cli.oracle.ops.modes import require
from tensoracle_cli.oracle.ops.reductions import softmax


def attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    scale: Array | None,
    query_lengths: Array | None,
    key_lengths: Array | None,
    *,
    norm_op: str,
    causal_kind: str,
    query_form: str,
    key_value_form: str,
    decomposable: bool,
    quantize_to: str | None,
    types: Sequence[str],
) -> Array:
    """TensorRT applies no 1 / sqrt(width): the caller scales the query."""
    require(query_form, "PADDED_BHND")
    require(key_value_form, "PADDED_BHND")
    require(norm_op, "SOFTMAX", "NONE")
    require(causal_kind, "NONE", "UPPER_LEFT", "LOWER_RIGHT")
    key, value = (np.repeat(part, query.shape[1] // part.shape[1], axis=1) for part in (key, value))
    scores = query @ key.swapaxes(-1, -2)
    queries, keys = scores.shape[-2:]
    ends = keys if key_lengths is None else key_lengths.reshape(-1, 1, 1, 1)
    arange = namespace(scores).arange
    allowed = arange(keys) < ends
    if causal_kind != "NONE":
        offset = ends - queries if causal_kind == "LOWER_RIGHT" else 0
        allowed = allowed & (arange(keys) <= arange(queries)[:, None] + offset)
    if mask is not None and mask.dtype == bool:
        allowed = allowed & mask
    elif mask is not None:
        scores = scores + mask
    if norm_op == "SOFTMAX":
        weights = softmax(np.where(allowed, scores, -np.inf), axes=1 << 3)
    else:
        weights = np.where(allowed, scores, 0)
    if scale is not None and quantize_to:
        weights = rounding.quantize(weights / scale, quantize_to) * scale
    return rounding.round_to(weights, types[0]) @ value  # The second product's operand must exist in the narrow type.


def rotary_embedding(
    x: Array, cos: Array, sin: Array, positions: Array | None = None, *, interleaved: bool, rotary_embedding_dim: int
) -> Array:
    width = rotary_embedding_dim or x.shape[-1]
    cos, sin = (
        (table if positions is None else take(table, positions, 0))[:, None, :, : width // 2] for table in (cos, sin)
    )
    first, second = (
        (np.s_[..., 0:width:2], np.s_[..., 1:width:2])
        if interleaved
        else (np.s_[..., : width // 2], np.s_[..., width // 2 : width])
    )
    result = x.copy()
    result[first] = x[first] * cos - x[second] * sin
    result[second] = x[first] * sin + x[second] * cos
    return result


def kv_cache_update(
    cache: Array, update: Array, starts: Array, lengths: Array | None = None, *, cache_mode: str, update_form: str
) -> Array:
    require(cache_mode, "LINEAR")
    require(update_form, "PADDED_BHND")
    result = cache.copy()
    for batch, start in enumerate(starts.tolist()):
        result[batch, :, start : start + update.shape[2]] = update[batch]
    return result
