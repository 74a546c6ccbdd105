"""A DistilBERT sentence classifier, from a Hugging Face checkpoint as it is downloaded.

input_ids, attention_mask (batch, length) -> logits (batch, labels)
"""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tensoracle_cli import EngineBuild, InputError, InputShape, layers, load_weights
from tensoracle_cli.layers import Tensor

INPUTS = ("input_ids", "attention_mask")
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"gelu": layers.gelu, "relu": layers.relu}

declaration: EngineBuild  # `graph` sets it, since the checkpoint decides what fits.


def graph(path: Path) -> Callable[[Any], None]:
    global declaration
    weights = load_weights(path)
    config = json.loads(((path if path.is_dir() else path.parent) / "config.json").read_bytes())
    if config.get("model_type") != "distilbert" or config.get("activation") not in ACTIVATIONS:
        raise InputError(f"this recipe is for model_type = 'distilbert', with an activation in {[*ACTIVATIONS]}")
    heads = config["n_heads"]
    width = config["dim"] // heads
    norm = partial(layers.layer_norm, eps=1e-12)
    longest = config["max_position_embeddings"]
    declaration = EngineBuild(dict.fromkeys(INPUTS, InputShape.ranged((1, 1), (8, min(128, longest)), (64, longest))))

    def block(x: Tensor, visible: Tensor, prefix: str) -> Tensor:
        query, key, value = (
            layers.linear(x, f"{prefix}.attention.{name}_lin").reshape(0, 0, heads, width).transpose(0, 2, 1, 3)
            for name in "qkv"
        )
        mixed = layers.attention(query, key, value, mask=visible).transpose(0, 2, 1, 3).reshape(0, 0, heads * width)
        x = norm(x + layers.linear(mixed, f"{prefix}.attention.out_lin"), f"{prefix}.sa_layer_norm")
        hidden = ACTIVATIONS[config["activation"]](layers.linear(x, f"{prefix}.ffn.lin1"))
        return norm(x + layers.linear(hidden, f"{prefix}.ffn.lin2"), f"{prefix}.output_layer_norm")

    def define(network: Any) -> None:
        model = layers.Model(network, weights)
        ids, mask = (model.input(name, "int32", ("batch", "length")) for name in INPUTS)
        visible = (mask > 0).reshape(0, 1, 1, -1)
        x = layers.embedding(ids, "distilbert.embeddings.word_embeddings")
        x += layers.embedding(layers.positions(ids, 1), "distilbert.embeddings.position_embeddings")
        x = norm(x, "distilbert.embeddings.LayerNorm")
        for index in range(config["n_layers"]):
            x = block(x, visible, f"distilbert.transformer.layer.{index}")
        first = layers.take(x, [0], 1).reshape(0, config["dim"])
        model.output("logits", layers.linear(layers.relu(layers.linear(first, "pre_classifier")), "classifier"))

    return define
