"""A Llama decoder over a whole prompt, from a Hugging Face checkpoint as it is downloaded.

input_ids (batch, length), with no padding -> next_token_logits (batch, vocabulary).
`--set all_positions=true` gives logits (batch, length, vocabulary) in its place.
"""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensoracle_cli import EngineBuild, InputError, InputShape, layers, load_weights
from tensoracle_cli.layers import Tensor

MASKED = -3e4  # Its softmax weight is exactly 0, and fp16 can hold it.

declaration: EngineBuild  # `graph` sets it, since the checkpoint decides what fits.


def graph(path: Path, all_positions: bool = False) -> Callable[[Any], None]:
    global declaration
    weights = load_weights(path)
    config = read_config(path)
    heads = config["num_attention_heads"]
    groups = config.get("num_key_value_heads") or heads
    width = config.get("head_dim") or config["hidden_size"] // heads
    norm = partial(layers.rms_norm, eps=config["rms_norm_eps"])
    limit = config["max_position_embeddings"]
    declaration = EngineBuild({"input_ids": InputShape.ranged((1, 1), (1, min(128, limit)), (4, min(2048, limit)))})

    # Element i of a head turns with element i + width / 2.
    angles = np.tile(np.outer(np.arange(limit, dtype=np.float32), frequencies(config, width)), 2)
    partner, sign = np.roll(np.arange(width), width // 2), np.repeat([-1, 1], width // 2)

    def attention(x: Tensor, cos: Tensor, sin: Tensor, future: Tensor, prefix: str) -> Tensor:
        def project(name: str, per_group: int) -> Tensor:
            """(batch, groups, heads in a group, length, width): keys and values broadcast over a group."""
            split = layers.linear(x, f"{prefix}.{name}").reshape(0, 0, groups, per_group, width)
            return split.transpose(0, 2, 3, 1, 4)

        def rotate(y: Tensor) -> Tensor:
            return y * cos + layers.take(y, partner, -1) * sin

        query, key, value = (
            rotate(project("q_proj", heads // groups)),
            rotate(project("k_proj", 1)),
            project("v_proj", 1),
        )
        scores = query @ key.transpose(0, 1, 2, 4, 3) * width**-0.5
        mixed = layers.softmax(layers.where(future, MASKED, scores)) @ value
        return layers.linear(mixed.transpose(0, 3, 1, 2, 4).reshape(0, 0, heads * width), f"{prefix}.o_proj")

    def feed_forward(x: Tensor, prefix: str) -> Tensor:
        hidden = layers.silu(layers.linear(x, f"{prefix}.gate_proj")) * layers.linear(x, f"{prefix}.up_proj")
        return layers.linear(hidden, f"{prefix}.down_proj")

    def define(network: Any) -> None:
        model = layers.Model(network, weights)
        ids = model.input("input_ids", "int32", (-1, -1))
        position = layers.positions(ids, 1)
        cos, sin = (
            layers.take(model.constant(table), position, 0) for table in (np.cos(angles), np.sin(angles) * sign)
        )
        future = position > position.reshape(-1, 1)
        x = layers.embedding(ids, "model.embed_tokens")
        for index in range(config["num_hidden_layers"]):
            prefix = f"model.layers.{index}"
            x += attention(norm(x, f"{prefix}.input_layernorm"), cos, sin, future, f"{prefix}.self_attn")
            x += feed_forward(norm(x, f"{prefix}.post_attention_layernorm"), f"{prefix}.mlp")
        x = norm(x if all_positions else layers.take(x, position.max(0), 1), "model.norm")
        is_tied = config.get("tie_word_embeddings") and "lm_head.weight" not in weights  # As in transformers.
        tied = "model.embed_tokens.weight" if is_tied else None
        model.output("logits" if all_positions else "next_token_logits", layers.linear(x, "lm_head", weight=tied))

    return define


def frequencies(config: dict[str, Any], width: int) -> NDArray[np.float32]:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}  # In transformers' order.
    if rope.get("partial_rotary_factor", 1) != 1:
        raise InputError("config.json has a partial_rotary_factor, but this recipe turns the whole of each head")
    theta = rope.get("rope_theta", config.get("rope_theta", 10000.0))
    plain = theta ** -(np.arange(0, width, 2) / width)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return plain.astype(np.float32)
    if kind == "linear":
        return (plain / rope["factor"]).astype(np.float32)
    if kind == "llama3":  # Slow waves are stretched, fast ones kept, and those between blended.
        name = "original_max_position_embeddings"
        turns = config.get(name, rope.get(name, config["max_position_embeddings"])) * plain / (2 * np.pi)
        kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clip(0, 1)
        return (plain * (kept + (1 - kept) / rope["factor"])).astype(np.float32)
    raise InputError(f"config.json has the rope type {kind!r}, but this recipe is for default, linear and llama3")


def read_config(path: Path) -> dict[str, Any]:
    """Refuse the look-alikes, whose weights would load and give wrong results."""
    config = json.loads(((path if path.is_dir() else path.parent) / "config.json").read_bytes())
    known = {
        "model_type": "llama",
        "hidden_act": "silu",
        "rope_interleaved": False,
        "is_causal": True,
        "partial_rotary_factor": 1,
    }
    for name, value in known.items():
        if config.get(name, value) != value:
            raise InputError(f"config.json has {name} = {config[name]!r}, but this recipe is for {value!r}")
    return config
