"""What `optimize` picks on a GPU:  python tests/benchmarks/choices.py llama2048|resnet [OPTION...]

The weights are random, so the limits are wide: they let every 8-bit format through, and speed decides.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch_models
from timing import OURS, ROOT

# The recipe, and the largest relative L2 error.
MODELS = {"llama2048": ("llama", 0.5), "resnet": ("resnet", 1.0)}


def ours(*arguments):
    return json.loads(subprocess.run([*OURS, *map(str, arguments), "--json"], stdout=subprocess.PIPE).stdout)


def error_in(row):
    return next((each["relative_l2_error"] for each in (row["measured"] or row["predicted"] or {}).values()), None)


def main(model, options, folder):
    subject, (recipe, limit) = torch_models.made(model), MODELS[model]
    torch_models.save_checkpoint(subject, folder)
    torch_models.save_samples(subject, samples := folder / "samples", 2)
    files, start = [ROOT / "recipes" / f"{recipe}.py", folder / "model.safetensors"], time.monotonic()
    given = ["--max-rel-l2", limit, "--device", "gpu"]
    found = ours("optimize", *files, "--samples", samples, *given, "-o", folder / "best", *options)
    chosen = found["chosen"]
    print(f"{model}: {chosen['precision']}, after {time.monotonic() - start:.0f} s", flush=True)
    for each in found["candidates"]:
        took = f"{each['gpu_ms']:.3f} ms, {each['speedup_over_fp16']:.2f}x fp16" if each["gpu_ms"] else "not timed"
        print(f"  {each['precision']}: {took}; error {error_in(each)}; {each['reason'] or 'chosen'}", flush=True)
    stored = set((folder / "cache").glob("*/entries/*"))
    row = ours("check", *files, *chosen["arguments"], "--input", samples / "1.npz", *given)["precisions"]
    error = error_in(row[chosen["precision"]])
    built = len(set((folder / "cache").glob("*/entries/*")) - stored)
    print(f"  check, with its arguments: error {error}; {built} plans were built", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TENSORACLE_CACHE_DIR"] = os.path.join(scratch, "cache")
        main(sys.argv[1], sys.argv[2:], Path(scratch))
