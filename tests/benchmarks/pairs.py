"""Where the int8 pairs of convolutional networks go, beside Model Optimizer's:  python tests/benchmarks/pairs.py PYTHON

PYTHON is an interpreter that has nvidia-modelopt[onnx], which pins other versions than ours. It needs no GPU.
"""

import os
import subprocess
import sys
import tempfile
from collections import Counter

import numpy as np
import onnx
import torch
import transformers
from torch import nn

from engines import ours
from torch_models import Calling

SIDE = 128


def unit(inputs, outputs, size=1, stride=1):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.SiLU())


class SplitBlock(nn.Module):
    """Half of the channels go through a residual block, and all the parts are joined."""

    def __init__(self, inputs, outputs):
        super().__init__()
        half = outputs // 2
        self.first = unit(inputs, outputs)
        self.inner = nn.Sequential(unit(half, half, 3), unit(half, half, 3))
        self.last = unit(3 * half, outputs)

    def forward(self, x):
        kept, taken = self.first(x).chunk(2, 1)
        return self.last(torch.cat([kept, taken, taken + self.inner(taken)], 1))


class YoloLike(nn.Module):
    """Two scales, a pyramid of max pools, an upsampling, and a head for boxes and classes."""

    def __init__(self):
        super().__init__()
        self.fine = nn.Sequential(unit(3, 32, 3, 2), unit(32, 64, 3, 2), SplitBlock(64, 64))
        self.coarse = unit(64, 128, 3, 2)
        self.pool = nn.MaxPool2d(5, 1, 2)
        self.pooled = unit(384, 128)
        self.joined = SplitBlock(192, 64)
        self.boxes = nn.Sequential(unit(64, 64, 3), nn.Conv2d(64, 64, 1))
        self.classes = nn.Sequential(unit(64, 64, 3), nn.Conv2d(64, 80, 1))

    def forward(self, pixels):
        fine = self.fine(pixels)
        coarse = self.coarse(fine)
        once = self.pool(coarse)
        coarse = self.pooled(torch.cat([coarse, once, self.pool(once)], 1))
        joined = self.joined(torch.cat([nn.functional.interpolate(coarse, scale_factor=2.0), fine], 1))
        return torch.cat([self.boxes(joined), self.classes(joined)], 1)


def classifier(config):
    model = transformers.AutoModelForImageClassification.from_config(config)
    return Calling(model, lambda inner, pixels: inner(pixels).logits)


RESNET_18 = {"layer_type": "basic", "depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512]}
MODELS = {
    "ResNet-18": lambda: classifier(transformers.ResNetConfig(**RESNET_18, num_labels=1000)),
    "MobileNetV2": lambda: classifier(transformers.MobileNetV2Config(tf_padding=False, num_labels=1000)),
    "A YOLO-like head": YoloLike,
}


def write_model(make):
    torch.manual_seed(0)
    model = make()
    pixels = torch.randn(8, 3, SIDE, SIDE)
    for norm in (each for each in model.modules() if isinstance(each, nn.BatchNorm2d)):
        norm.momentum = 1.0
    with torch.no_grad():
        model(pixels)  # Gives the batch norms real statistics.
    names = {"input_names": ["pixels"], "output_names": ["y"]}
    torch.onnx.export(model.eval(), (pixels,), "model.onnx", **names, external_data=False, verbose=False)
    np.save("pixels.npy", pixels.numpy())


def paired_readers(path):
    """For each kind of node, how many of its inputs are activations that come through a pair."""
    graph = onnx.load(path).graph
    makers = {output: node for node in graph.node for output in node.output}
    varying = {each.name for each in graph.input}
    for node in graph.node:
        if varying.intersection(node.input):
            varying.update(node.output)

    def is_paired(name):
        maker = makers.get(name)
        if maker is not None and maker.op_type == "Cast":
            return is_paired(maker.input[0])
        return maker is not None and maker.op_type == "DequantizeLinear" and name in varying

    readers = [node for node in graph.node if node.op_type != "Cast"]
    return dict(sorted(Counter(node.op_type for node in readers for name in node.input if is_paired(name)).items()))


def main(peer):
    data = ("--input", "pixels.npy")
    for name, make in MODELS.items():
        write_model(make)
        print(name)
        ours("calibrate", "model.onnx", *data, "-p", "int8", "-o", "scales.safetensors")
        for pairs in ("inputs", "fused"):
            narrow = ("model.onnx", "scales.safetensors", "-p", "int8-fp16", "--lowering", f"pairs={pairs}")
            ours("export", *narrow, "-o", "ours.onnx")
            row = ours("check", *narrow, *data, "--device", "cpu")["precisions"]["int8-fp16"]
            assert row["status"] == "reported", row["reason"]
            error = row["predicted"]["y"]["relative_l2_error"]
            print(f"  pairs={pairs}: {paired_readers('ours.onnx')}; error {error:.3f}")
        quantize = [peer, "-m", "modelopt.onnx.quantization", "--onnx_path", "model.onnx", "--quantize_mode", "int8"]
        quantize += ["--calibration_data_path", "pixels.npy", "--calibration_method", "max", "--calibration_eps", "cpu"]
        subprocess.run([*quantize, "--output_path", "peer.onnx"], capture_output=True, check=True)
        print(f"  Model Optimizer: {paired_readers('peer.onnx')}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["TENSORACLE_CACHE_DIR"] = os.path.join(scratch, "cache")
        main(sys.argv[1])
