"""Real models exported at each precision, and each file compared with its source:

python tests/benchmarks/exports.py [MODEL...]

A file must pass onnx's full checker, and err on the oracle as its source does. onnxruntime's error is shown too.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

from accuracy import DATA, checkpoint
from tensoracle_cli.errors import UnsupportedError
from tensoracle_cli.sources.onnx.runtime import Runtime
from timing import OURS, ROOT

PRECISIONS = ("fp32", "fp16", "int8-fp16", "int8row-fp16", "fp8-fp16", "int4-fp16")
AS_ITS_SOURCE = (0.75, 1.33)


def shipped(recipe, repository, data):
    return lambda: ([ROOT / "recipes" / recipe, checkpoint(repository)], dict(np.load(DATA / data)))


def exported(model, given, **options):
    import torch

    tensors = tuple(map(torch.from_numpy, given.values()))
    torch.onnx.export(model.eval(), tensors, "source.onnx", input_names=list(given), verbose=False, **options)
    return ["source.onnx"], given


def distilbert():
    from transformers import AutoModelForSequenceClassification as Model

    model = Model.from_pretrained(checkpoint("distilbert/distilbert-base-uncased-finetuned-sst-2-english"))
    given = {name: np.int64(np.load(DATA / "sst2-inputs.npz")[name]) for name in ("input_ids", "attention_mask")}
    return exported(model, given, dynamic_shapes=[{0: "batch", 1: "length"}] * 2)


def distilgpt2():
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    class WithPast(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = AutoModelForCausalLM.from_pretrained(checkpoint("distilbert/distilgpt2"))

        def forward(self, input_ids, *past):
            cache = DynamicCache()
            for layer in range(len(past) // 2):
                cache.update(past[2 * layer], past[2 * layer + 1], layer)
            result = self.model(input_ids=input_ids, past_key_values=cache)
            return result.logits, *(part for each in cache.layers for part in (each.keys, each.values))

    model, ids = WithPast().eval(), np.random.default_rng(0).integers(5000, size=(2, 24))
    with torch.no_grad():
        past = model(torch.from_numpy(ids[:, :16]))[1:]
    given = {"input_ids": ids[:, 16:].copy(), **{f"past.{at}": each.numpy() for at, each in enumerate(past)}}
    return exported(model, given, dynamic_shapes=({0: "batch", 1: "length"}, ({0: "batch", 2: "past"},) * len(past)))


def dinov2():
    from transformers import AutoModel

    (pixels,) = np.load(DATA / "resnet18-inputs.npz").values()
    return exported(
        AutoModel.from_pretrained(checkpoint("facebook/dinov2-small")), {"pixel_values": np.float32(pixels)}
    )


def whisper():
    from transformers import WhisperModel

    features = np.random.default_rng(0).uniform(-1, 1, (1, 80, 3000)).astype(np.float32)
    return exported(WhisperModel.from_pretrained(checkpoint("openai/whisper-tiny")).encoder, {"features": features})


MODELS = {
    "minilm": shipped("bert.py", "sentence-transformers/all-MiniLM-L6-v2", "minilm-inputs.npz"),
    "resnet18": shipped("resnet.py", "timm/resnet18.a1_in1k", "resnet18-inputs.npz"),
    "smollm2": shipped("llama.py", "HuggingFaceTB/SmolLM2-135M-Instruct", "smollm2-inputs.npz"),
    **{each.__name__: each for each in (distilbert, distilgpt2, dinov2, whisper)},
}


def ours(*arguments):
    done = subprocess.run([*OURS, *map(str, arguments), "--json"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-1000:]
    return json.loads(done.stdout)


def first_output(*source):
    ours("run", *source, "-i", "inputs.npz", "--device", "cpu", "-o", "outputs.npz")
    return next(iter(np.load("outputs.npz").values()))


def measure(name):
    source, given = MODELS[name]()
    np.savez("inputs.npz", **given)
    ours("calibrate", *source, "-i", "inputs.npz", "-o", "scales.safetensors")
    exact, is_sound = first_output(*source), True

    def error(found):
        return np.linalg.norm(np.float64(found) - exact) / np.linalg.norm(exact)

    for precision in PRECISIONS:
        arguments = (*source, "scales.safetensors", "-p", precision)
        about = ours("export", *arguments, "-o", "model.onnx")
        onnx.checker.check_model("model.onnx", full_check=True)
        meant, found = error(first_output(*arguments)), error(first_output("model.onnx"))
        try:
            theirs = f"{error(next(iter(Runtime(Path('model.onnx')).run(given).values()))):.3g}"
        except UnsupportedError as refusal:
            theirs = refusal.message
        is_sound &= found < 1e-5 if precision == "fp32" else AS_ITS_SOURCE[0] < found / meant < AS_ITS_SOURCE[1]
        size = f"opset {about['opset']}, {about['bytes'] / 2**20:.0f} MiB"
        print(f"{name}, {precision}: {size}; source {meant:.3g}, file {found:.3g}, onnxruntime {theirs}", flush=True)
    return is_sound


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(MODELS):
        sys.exit(f"there is no {', '.join(unknown)}; choose from: {', '.join(MODELS)}")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        verdicts = [measure(name) for name in sys.argv[1:] or MODELS]
        sys.exit(not all(verdicts))
