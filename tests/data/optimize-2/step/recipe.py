"""A Llama, Mistral, Qwen2 or Qwen3 decoder, from a Hugging Face checkpoint as it is downloaded.

input_ids (batch, length), with no padding -> next_token_logits (batch, vocabulary).
`--set all_positions=true` gives logits (batch, length, vocabulary) in its place.
`--generate` gives one step of generation, with a KV cache.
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
FAMILIES = ["llama", "mistral", "qwen2", "qwen3"]

Mix = Callable[[Tensor, Tensor, Tensor], Tensor]  # From the query, key and value to attention's result.

declaration: EngineBuild  # `graph` sets it, since the checkpoint decides what fits.


def graph(path: Path, all_positions: bool = False, generate: bool = False) -> Callable[[Any], None]:
    global declaration
    weights = load_weights(path)
    config = read_config(path)
    heads = config["num_attention_heads"]
    groups = config.get("num_key_value_heads") or heads
    width = config.get("head_dim") or config["hidden_size"] // heads
    norm = partial(layers.rms_norm, eps=config["rms_norm_eps"])
    limit = config["max_position_embeddings"]
    longest = limit if generate else min(2048, limit)
    declaration = EngineBuild({"input_ids": InputShape.ranged((1, 1), (1, min(128, limit)), (4, longest))})

    # Element i of a head turns with element i + width / 2.
    angles = np.tile(np.outer(np.arange(limit, dtype=np.float32), frequencies(config, width)), 2)
    partner, sign = np.roll(np.arange(width), width // 2), np.repeat([-1, 1], width // 2)

    def attention(x: Tensor, cos: Tensor, sin: Tensor, mix: Mix, prefix: str) -> Tensor:
        def project(name: str, per_group: int) -> Tensor:
            """(batch, groups, heads in a group, length, width): keys and values broadcast over a group."""
            split = layers.linear(x, f"{prefix}.{name}").reshape(0, 0, groups, per_group, width)
            if config["model_type"] == "qwen3" and name != "v_proj":
                split = norm(split, f"{prefix}.{name[0]}_norm")
            return split.transpose(0, 2, 3, 1, 4)

        def rotate(y: Tensor) -> Tensor:
            return y * cos + layers.take(y, partner, -1) * sin

        query, key, value = (
            rotate(project("q_proj", heads // groups)),
            rotate(project("k_proj", 1)),
            project("v_proj", 1),
        )
        mixed = mix(query, key, value)
        return layers.linear(mixed.transpose(0, 3, 1, 2, 4).reshape(0, 0, heads * width), f"{prefix}.o_proj")

    def over_the_prompt(hidden: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        scores = query @ key.transpose(0, 1, 2, 4, 3) * width**-0.5
        return layers.softmax(layers.where(hidden, MASKED, scores)) @ value

    def through_the_cache(step: layers.Step, index: int, *parts: Tensor) -> Tensor:
        query, key, value = (part.reshape(0, groups * part.shape[2], -1, width) for part in parts)
        mixed = step.attention(query, key, value, str(index), window=window_of(config, index))
        return mixed.reshape(0, groups, heads // groups, -1, width)

    def feed_forward(x: Tensor, prefix: str) -> Tensor:
        hidden = layers.silu(layers.linear(x, f"{prefix}.gate_proj")) * layers.linear(x, f"{prefix}.up_proj")
        return layers.linear(hidden, f"{prefix}.down_proj")

    def decoder(ids: Tensor, cos: Tensor, sin: Tensor, mixes: list[Mix]) -> Tensor:
        x = layers.embedding(ids, "model.embed_tokens")
        for index, mix in enumerate(mixes):
            prefix = f"model.layers.{index}"
            x += attention(norm(x, f"{prefix}.input_layernorm"), cos, sin, mix, f"{prefix}.self_attn")
            x += feed_forward(norm(x, f"{prefix}.post_attention_layernorm"), f"{prefix}.mlp")
        return x

    def head(x: Tensor) -> Tensor:
        is_tied = config.get("tie_word_embeddings") and "lm_head.weight" not in weights  # As in transformers.
        return layers.linear(norm(x, "model.norm"), "lm_head", weight="model.embed_tokens.weight" if is_tied else None)

    def rotations(position: Tensor) -> list[Tensor]:
        tables = (np.cos(angles), np.sin(angles) * sign)
        return [layers.take(position.model.constant(table), position, 0) for table in tables]

    def define(network: Any) -> None:
        model = layers.Model(network, weights)
        ids = model.input("input_ids", "int32", (-1, -1))
        position = layers.positions(ids, 1)
        cos, sin = rotations(position)
        future = position > position.reshape(-1, 1)
        windows = [window_of(config, index) for index in range(config["num_hidden_layers"])]
        hidden = {None: future} | {
            window: layers.where(future, future, position.reshape(-1, 1) - position > window - 1)
            for window in sorted(set(filter(None, windows)))
        }
        x = decoder(ids, cos, sin, [partial(over_the_prompt, hidden[window]) for window in windows])
        x = x if all_positions else layers.take(x, position.max(0), 1)
        model.output("logits" if all_positions else "next_token_logits", head(x))

    def define_step(network: Any) -> None:
        step = layers.Step(layers.Model(network, weights))
        cos, sin = rotations(step.positions.reshape(0, 1, 1, -1))
        layer_count = config["num_hidden_layers"]
        step.output(
            head(decoder(step.ids, cos, sin, [partial(through_the_cache, step, at) for at in range(layer_count)]))
        )

    return define_step if generate else define


def window_of(config: dict[str, Any], index: int) -> int | None:
    """How many tokens one sees in a layer with a sliding window. The defaults are transformers'."""
    window: int | None = config.get("sliding_window", 4096)
    if config["model_type"] == "mistral":
        return window
    if config["model_type"] == "llama" or not config.get("use_sliding_window"):
        return None
    if kinds := config.get("layer_types"):
        return window if kinds[index] == "sliding_attention" else None
    return window if index >= config.get("max_window_layers", 28) else None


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
        "hidden_act": "silu",
        "rope_interleaved": False,
        "is_causal": True,
        "partial_rotary_factor": 1,
    }
    for name, value in known.items():
        if config.get(name, value) != value:
            raise InputError(f"config.json has {name} = {config[name]!r}, but this recipe is for {value!r}")
    if config.setdefault("model_type", "llama") not in FAMILIES:
        raise InputError(f"config.json has model_type = {config['model_type']!r}, but this recipe is for {FAMILIES}")
    return config
