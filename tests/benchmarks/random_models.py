"""Checkpoints of real models' shapes with random weights, and samples for them. They need only NumPy."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from safetensors.numpy import save_file


def write_checkpoint(folder, shards, config, dtype):
    """`shards` has the shape of each tensor. Each is written by itself, to take little memory. Returns their size."""

    def values(random, name, shape):
        spread = random.random(shape, np.float32)
        spread -= 0.5
        spread *= np.float32((12 / shape[-1]) ** 0.5 * config.get("weight_gain", 1))
        return (spread + 1 if len(shape) == 1 and name.endswith("weight") else spread).astype(dtype, copy=False)

    def write(at):
        random = np.random.default_rng(at)
        save_file({name: values(random, name, shape) for name, shape in shards[at].items()}, folder / files[at])

    folder.mkdir()
    files = [f"model-{at}.safetensors" for at in range(len(shards))]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, range(len(shards))))
    where = {name: file for file, shard in zip(files, shards, strict=True) for name in shard}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": where}))
    return sum(int(np.prod(shape)) for shard in shards for shape in shard.values())


def write_llama(folder, width, inner, layers, vocabulary, dtype, *, length, shared_keys=1, is_tied=False):
    """`shared_keys` heads use each key and value."""
    layer = {f"self_attn.{name}_proj": (width, width) for name in "qo"}
    layer |= {f"self_attn.{name}_proj": (width // shared_keys, width) for name in "kv"}
    layer |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner)}
    layer |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (width,))
    shards = [{f"model.layers.{at}.{name}.weight": shape for name, shape in layer.items()} for at in range(layers)]
    shards.append({"model.embed_tokens.weight": (vocabulary, width), "model.norm.weight": (width,)})
    if not is_tied:
        shards.append({"lm_head.weight": (vocabulary, width)})
    heads = max(1, width // 128) if shared_keys == 1 else 32
    config = {"hidden_size": width, "num_attention_heads": heads, "num_key_value_heads": heads // shared_keys}
    config |= {"num_hidden_layers": layers, "max_position_embeddings": length, "rms_norm_eps": 1e-5}
    return write_checkpoint(folder, shards, config | {"tie_word_embeddings": is_tied}, dtype)


def write_tokens(folder, vocabulary, count, length):
    folder.mkdir()
    for at, ids in enumerate(np.random.default_rng(1).integers(0, vocabulary, (count, 1, length))):
        np.savez(folder / f"{at}.npz", input_ids=ids)


def write_bert_base(folder):
    """Its weights have the spread of 0.02 that transformers starts from."""
    width, inner = 768, 3072
    shapes = {f"attention.{name}": (width, width) for name in ("self.query", "self.key", "self.value", "output.dense")}
    shapes |= {"intermediate.dense": (inner, width), "output.dense": (width, inner)}
    shapes |= {"attention.output.LayerNorm": (width,), "output.LayerNorm": (width,)}
    layer = {f"{name}.weight": shape for name, shape in shapes.items()}
    layer |= {f"{name}.bias": shape[:1] for name, shape in shapes.items()}
    shards = [{f"encoder.layer.{at}.{name}": shape for name, shape in layer.items()} for at in range(12)]
    tables = {"word": 30522, "position": 512, "token_type": 2}
    shards.append({f"embeddings.{name}_embeddings.weight": (rows, width) for name, rows in tables.items()})
    shards.append({f"embeddings.LayerNorm.{name}": (width,) for name in ("weight", "bias")})
    config = {"hidden_size": width, "num_attention_heads": 12, "num_hidden_layers": 12, "hidden_act": "gelu"}
    write_checkpoint(folder, shards, config | {"max_position_embeddings": 512, "weight_gain": 0.55}, np.float32)


def write_sentences(folder, count, rows=32):
    """The logarithms of their lengths are normal, 3.5 ± 0.6, and each batch is padded to its longest."""
    folder.mkdir()
    random = np.random.default_rng(1)
    for at in range(count):
        lengths = np.exp(random.normal(3.5, 0.6, (rows, 1))).round().clip(6, 128)
        mask = (np.arange(lengths.max()) < lengths).astype(np.int32)
        np.savez(folder / f"{at:02}.npz", input_ids=random.integers(1, 30000, mask.shape) * mask, attention_mask=mask)
