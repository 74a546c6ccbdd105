"""Peak memory over the size of the weights:  python tests/benchmarks/memory.py [--size 512MiB] [--form bf16] [VERB...]

The models are Llamas with random weights. `7B` has Llama 2 7B's shape, and its only verb, `gpu`, needs a GPU.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from timing import OURS, ROOT, peak_mib

# Width, inner width, layers, vocabulary.
SIZES = {"512MiB": (2048, 5632, 2, 7680), "2GiB": (2048, 5632, 10, 7680), "7B": (4096, 11008, 32, 32000)}
VERBS = {
    "check": "check -p fp16 --samples samples",
    "explain": "explain -p fp16 --input samples/0.npz",
    "tune": "tune -p int8row-fp16 --samples samples --max-rel-l2 0.02 --trials 6 -o policy.toml",
    "optimize": "optimize --samples samples --max-rel-l2 0.1 -o best",
    "build": "build -p fp16",
    "gpu": "check -p int8row-fp16 --device gpu --input samples/0.npz --max-rel-l2 1 --markdown report.md",
}
LENGTH = 32


def write_llama(folder, width, inner, layers, vocabulary, dtype):
    """A shard for each layer, so that writing takes little memory. Returns the number of weights."""
    random, where, count = np.random.default_rng(0), {}, 0
    attention = {f"self_attn.{name}_proj": (width, width) for name in "qkvo"}
    layer = attention | {
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    layer |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (width,))
    shards = [{f"model.layers.{at}.{name}": shape for name, shape in layer.items()} for at in range(layers)]
    shards.append({"model.embed_tokens": (vocabulary, width), "lm_head": (vocabulary, width), "model.norm": (width,)})

    def values(shape):
        spread = (random.random(shape, np.float32) - 0.5) * np.float32((12 / shape[-1]) ** 0.5)
        return (spread if len(shape) > 1 else spread + 1).astype(dtype, copy=False)

    folder.mkdir()
    for at, shard in enumerate(shards):
        tensors = {f"{name}.weight": values(shape) for name, shape in shard.items()}
        save_file(tensors, folder / f"model-{at}.safetensors")
        where |= dict.fromkeys(tensors, f"model-{at}.safetensors")
        count += sum(each.size for each in tensors.values())
    config = {"hidden_size": width, "num_attention_heads": max(1, width // 128), "num_hidden_layers": layers}
    config |= {"max_position_embeddings": 2 * LENGTH, "rms_norm_eps": 1e-5}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": where}))
    return count


def write_samples(folder, vocabulary):
    folder.mkdir()
    for at, ids in enumerate(np.random.default_rng(1).integers(0, vocabulary, (3, 1, LENGTH))):
        np.savez(folder / f"{at}.npz", input_ids=ids)


def measure(size, form, verbs):
    dtype = ml_dtypes.bfloat16 if form == "bf16" else np.float32
    mib = write_llama(Path("llama"), *SIZES[size], dtype) * 4 / 2**20
    write_samples(Path("samples"), SIZES[size][-1])
    model = [ROOT / "recipes" / "llama.py", "llama", "--shape", f"input_ids=1x{LENGTH}"]
    if form == "onnx":
        subprocess.run([*OURS, "export", *model, "-o", "llama.onnx"], check=True, stdout=subprocess.DEVNULL)
        model = ["llama.onnx", *model[2:]]
    for verb in verbs:
        (name, *rest), start = VERBS[verb].split(), time.perf_counter()
        peak = peak_mib(*OURS, name, *model, *rest)
        took = time.perf_counter() - start
        print(f"{size} {form} {verb}: {peak:.0f} MiB, {peak / mib:.2f} x the weights in fp32; {took:.0f} s", flush=True)
        if verb == "gpu":
            print(Path("report.md").read_text())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("verbs", nargs="*", default=["check", "explain", "tune", "optimize"])
    parser.add_argument("--size", choices=SIZES, default="512MiB")
    parser.add_argument("--form", choices=("fp32", "bf16", "onnx"), default="fp32")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["TENSORACLE_CACHE_DIR"] = os.path.join(scratch, "cache")
        measure(given.size, given.form, given.verbs)
