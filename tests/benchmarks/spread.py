"""How far int8's error on one prompt moves by chance:  python tests/benchmarks/spread.py

SmolLM2 is quantized in PyTorch, with none of our code: each weight row by its peak, and each input by its peak on the
prompt. Then every input scale is changed at random by about a millionth, a hundred times.
"""

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from timing import ROOT


def rounded(x, scale):
    return (x / scale).round().clamp(-128, 127) * scale


@torch.no_grad()
def main():
    model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
    ids = torch.tensor(np.load(ROOT / "tests/data/smollm2-inputs.npz")["input_ids"])
    linears, peaks, scales = [each for each in model.modules() if isinstance(each, torch.nn.Linear)], {}, {}

    def before(layer, given):
        peaks.setdefault(layer, given[0].abs().max())
        return rounded(given[0], scales[layer]) if scales else None

    for layer in linears:
        layer.register_forward_pre_hook(before)
    exact, errors = model(ids).logits, []
    for layer in linears:
        layer.weight = torch.nn.Parameter(rounded(layer.weight, layer.weight.abs().amax(1, keepdim=True) / 127))
    for factors in 1 + 1e-6 * np.random.default_rng(0).standard_normal((100, len(linears))):
        scales |= {layer: peaks[layer] / 127 * factor for layer, factor in zip(linears, factors, strict=True)}
        error = model(ids).logits - exact
        errors.append((error[:, -1].norm() / exact[:, -1].norm(), error.norm() / exact.norm()))
    for name, found in zip(("the last token", f"all {ids.numel()} tokens"), np.transpose(errors), strict=True):
        print(f"relative L2 error of {name}: {found.min():.2f} to {found.max():.2f}, median {np.median(found):.2f}")


if __name__ == "__main__":
    main()
