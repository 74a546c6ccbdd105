"""Each format's error on real models, plain and fitted, on the oracle:

python tests/benchmarks/accuracy.py [MODEL...] [FORMAT...]

Each is calibrated on one set of samples and judged on another, with fp16 around the format. It needs no GPU.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from huggingface_hub import snapshot_download

from timing import OURS, ROOT, peak_mib

DATA = ROOT / "tests" / "data"
FORMATS = ("int8row", "int8", "fp8", "fp8row", "mxfp8", "int4", "nvfp4")
NEED_SCALES = ("int8", "fp8", "nvfp4")
PHOTOGRAPHS = {
    "calibration": ("astronaut", "rocket", "hubble_deep_field", "immunohistochemistry", "retina", "camera"),
    "test": ("chelsea", "coffee"),
}


class Subject(NamedTuple):
    source: list
    output: str
    metric: str = "relative_l2_error"
    tests: tuple = ("test",)


def checkpoint(repository):
    return snapshot_download(repository, allow_patterns=["config.json", "model.safetensors"])


def save_batches(folder, arrays, size):
    os.mkdir(folder)
    for start in range(0, len(next(iter(arrays.values()))), size):
        np.savez(f"{folder}/{start:03}.npz", **{name: array[start : start + size] for name, array in arrays.items()})


def save_crops(name):
    """Eight of each photograph, normalized as for ImageNet."""
    from skimage import color, data, transform

    random = np.random.default_rng(0)
    for folder, photographs in PHOTOGRAPHS.items():
        crops = []
        for image in (getattr(data, each)() for each in photographs):
            image = image if image.ndim == 3 else color.gray2rgb(image)
            for side in random.integers(min(image.shape[:2]) // 2, min(image.shape[:2]), 8):
                top, left = (random.integers(size - side + 1) for size in image.shape[:2])
                crops.append(transform.resize(image[top : top + side, left : left + side], (224, 224)))
        pixels = (np.stack(crops) - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        save_batches(folder, {name: pixels.transpose(0, 3, 1, 2).astype(np.float32)}, 4)


def minilm():
    for folder, file in (("calibration", "prose-calibration"), ("test", "prose-test"), ("other", "inputs")):
        save_batches(folder, dict(np.load(DATA / f"minilm-{file}.npz")), 32)
    source = [ROOT / "recipes/bert.py", checkpoint("sentence-transformers/all-MiniLM-L6-v2")]
    return Subject(source, "embedding", tests=("test", "other"))


def smollm2():
    for folder in ("calibration", "test"):
        save_batches(folder, dict(np.load(DATA / f"smollm2-prose-{folder}.npz")), 4)
    source = [ROOT / "recipes/llama.py", checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct")]
    return Subject([*source, "--set", "all_positions=true", "--keep", "lm_head=fp16"], "logits", "mean_kl")


def dinov2():
    import torch
    from transformers import AutoModel

    save_crops("pixel_values")
    model, given = AutoModel.from_pretrained(checkpoint("facebook/dinov2-small")).eval(), torch.zeros(4, 3, 224, 224)
    torch.onnx.export(model, (given,), "model.onnx", output_names=["last_hidden_state", "pooled"], verbose=False)
    return Subject(["model.onnx"], "last_hidden_state")


def resnet18():
    save_crops("pixels")
    return Subject([ROOT / "recipes/resnet.py", checkpoint("timm/resnet18.a1_in1k")], "logits")


def errors(subject, format, scales):
    found = []
    for folder in subject.tests:
        arguments = ["check", *subject.source, scales, "-p", f"{format}-fp16", "--samples", folder, "--device", "cpu"]
        limit = ["--max-kl", "1e9"] * (subject.metric == "mean_kl")  # Long rows are measured only under a limit.
        result = json.loads(subprocess.run([*OURS, *map(str, arguments), *limit, "--json"], stdout=-1).stdout)
        found.append(f"{result['precisions'][f'{format}-fp16']['predicted'][subject.output][subject.metric]:.3g}")
    return ", ".join(found)


def measure(name, formats):
    subject = MODELS[name]()
    calibrate = [*OURS, "calibrate", *subject.source, "--samples", "calibration"]
    peak_mib(*calibrate, *(word for each in NEED_SCALES for word in ("-p", each)), "-o", "plain.safetensors")
    print(f"{name}: {subject.metric} of {subject.output}, on {' and '.join(subject.tests)}", flush=True)
    for format in formats:
        start = time.perf_counter()
        peak = peak_mib(*calibrate, "--method", "fit", "-p", format, "-o", "fit.safetensors")
        cost = f"{time.perf_counter() - start:.0f} s, {peak:.0f} MiB"
        plain, fitted = (errors(subject, format, f"{each}.safetensors") for each in ("plain", "fit"))
        print(f"  {format}: plain {plain}; fitted {fitted}, in {cost}", flush=True)


MODELS = {each.__name__: each for each in (minilm, smollm2, dinov2, resnet18)}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - {*MODELS, *FORMATS}:
        sys.exit(f"there is no {', '.join(unknown)}; choose from: {', '.join([*MODELS, *FORMATS])}")
    models, formats = ([each for each in known if each in sys.argv] or known for known in (MODELS, FORMATS))
    for model in models:
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(scratch)
            measure(model, formats)
            os.chdir(Path.home())
