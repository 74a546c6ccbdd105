"""A BERT encoder, from a Hugging Face checkpoint as it is downloaded. A task's head is left out, with a warning.

input_ids, attention_mask (batch, length) -> last_hidden_state, and embedding: its masked mean at unit length.
`--set token_types=true` adds the input token_type_ids. Without it every token has type 0.
"""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tensoracle_cli import EngineBuild, InputError, InputShape, layers, load_weights
from tensoracle_cli.layers import Tensor

MASKED = -3e4  # Its softmax weight is exactly 0, and fp16 can hold it.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": layers.gelu,
    "gelu_new": partial(layers.gelu, approximate=True),
    "gelu_pytorch_tanh": partial(layers.gelu, approximate=True),
    "relu": layers.relu,
    "silu": layers.silu,
}

declaration: EngineBuild  # `graph` sets it, since the checkpoint decides what fits.


def graph(path: Path, token_types: bool = False) -> Callable[[Any], None]:
    global declaration
    weights = load_weights(path)
    config = read_config(path)
    root = "bert." if "bert.embeddings.word_embeddings.weight" in weights else ""
    heads = config["num_attention_heads"]
    width = config["hidden_size"] // heads
    norm = partial(layers.layer_norm, eps=config.get("layer_norm_eps", 1e-12))
    activation = ACTIVATIONS[config["hidden_act"]]

    for name in ("weight", "bias"):
        weights.get(f"{root}pooler.dense.{name}")  # Only a head uses the pooler. Reading it says that it is known.

    names = ["input_ids", "attention_mask", *["token_type_ids"] * token_types]
    longest = config["max_position_embeddings"]
    declaration = EngineBuild(dict.fromkeys(names, InputShape.ranged((1, 1), (8, min(128, longest)), (64, longest))))

    def embed(ids: Tensor, types: Tensor) -> Tensor:
        x = layers.embedding(ids, f"{root}embeddings.word_embeddings")
        x += layers.embedding(types, f"{root}embeddings.token_type_embeddings")
        x += layers.embedding(layers.positions(ids, 1), f"{root}embeddings.position_embeddings")
        return norm(x, f"{root}embeddings.LayerNorm")

    def attention(x: Tensor, visible: Tensor, prefix: str) -> Tensor:
        query, key, value = (
            layers.linear(x, f"{prefix}.self.{name}").reshape(0, 0, heads, width).transpose(0, 2, 1, 3)
            for name in ("query", "key", "value")
        )
        scores = query @ key.transpose(0, 1, 3, 2) * width**-0.5
        mixed = layers.softmax(layers.where(visible, scores, MASKED)) @ value
        return layers.linear(mixed.transpose(0, 2, 1, 3).reshape(0, 0, heads * width), f"{prefix}.output.dense")

    def feed_forward(x: Tensor, prefix: str) -> Tensor:
        hidden = activation(layers.linear(x, f"{prefix}.intermediate.dense"))
        return layers.linear(hidden, f"{prefix}.output.dense")

    def pool(x: Tensor, visible: Tensor) -> Tensor:
        total = layers.where(visible, x, 0).sum(1)  # The mean's divisor cancels in the next line.
        return total / layers.maximum(layers.sqrt((total * total).sum(-1, keepdims=True)), 1e-12)

    def define(network: Any) -> None:
        model = layers.Model(network, weights)
        ids, mask, *types = (model.input(name, "int32", ("batch", "length")) for name in names)
        visible = mask > 0
        keys_visible = visible.reshape(0, 1, 1, -1)
        x = embed(ids, types[0] if types else model.constant([0]))
        for index in range(config["num_hidden_layers"]):
            prefix = f"{root}encoder.layer.{index}"
            x = norm(x + attention(x, keys_visible, f"{prefix}.attention"), f"{prefix}.attention.output.LayerNorm")
            x = norm(x + feed_forward(x, prefix), f"{prefix}.output.LayerNorm")
        model.output("last_hidden_state", x)
        model.output("embedding", pool(x, visible.reshape(0, 0, 1)))

    return define


def read_config(path: Path) -> dict[str, Any]:
    """Refuse the look-alikes, whose weights would load and give wrong results."""
    config = json.loads(((path if path.is_dir() else path.parent) / "config.json").read_bytes())
    known: dict[str, list[Any]] = {
        "model_type": ["bert"],
        "position_embedding_type": ["absolute"],
        "is_decoder": [False],
        "is_causal": [False],
        "hidden_act": [*ACTIVATIONS],
    }
    for name, values in known.items():
        if config.setdefault(name, values[0]) not in values:
            raise InputError(f"config.json has {name} = {config[name]!r}, but this recipe is for {values}")
    return config
