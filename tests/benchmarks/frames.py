"""From 1280 x 720 frames on the host to boxes, for YOLO11s with random weights. It needs a GPU, and Ultralytics.

python tests/benchmarks/frames.py make FOLDER [CARD]
python tests/benchmarks/frames.py time FOLDER [--wait FILE]

Ours is the folder that `optimize` writes in fp16, with --frame and without. The peer is Ultralytics on PyTorch in fp16.
"""

import os
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from ultralytics import YOLO

import tensoracle_cli
from engines import names_asked, ours, wait_for_turn
from timing import medians

BOXES = 100  # About this many raw boxes of a frame are confident, as with a trained model in a street.


def write_frames():
    """One scene, with a camera's noise. In other scenes a random network finds no boxes, or thousands."""
    Path("frames").mkdir()
    random = np.random.default_rng(0)
    scene = Image.fromarray(random.integers(256, size=(45, 80, 3), dtype=np.uint8)).resize((1280, 720))
    for number in range(24):
        noisy = np.asarray(scene) + random.integers(-1, 2, size=(720, 1280, 3))
        Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(f"frames/{number}.bmp")


def read_frames():
    return [np.asarray(Image.open(f"frames/{number}.bmp")).copy() for number in range(8)]


def write_model(frames):
    torch.manual_seed(0)
    peer = YOLO("yolo11s.yaml")
    pixels = torch.from_numpy(np.stack(frames[:2])[:, ::2, ::2]).permute(0, 3, 1, 2) / 255
    pixels = torch.nn.functional.pad(pixels, (0, 0, 140, 140), value=114 / 255)
    for norm in (each for each in peer.model.modules() if isinstance(each, torch.nn.BatchNorm2d)):
        norm.momentum = 1.0
        norm.weight.data *= 0.3  # Otherwise a random network amplifies each rounding.
    with torch.no_grad():
        peer.model.train()(pixels)
        lowest = peer.model.eval()(pixels)[0][:, 4:].amax(1).topk(BOXES).values[:, -1].mean()
        for branch in peer.model.model[-1].cv3:
            branch[-1].bias += torch.tensor(0.25).logit() - lowest.logit()
    peer.save("yolo11s.pt")
    with patch.dict(os.environ):  # An export on the CPU would hide the GPU from whatever starts later.
        YOLO("yolo11s.pt").export(format="onnx", dynamic=True, simplify=False, device="cpu")


def make(card=None):
    """With a card's name, the plans are built with no GPU."""
    write_frames()
    write_model(read_frames())
    line = ("optimize", "yolo11s.onnx", "--samples", "frames", "--min", "map_agreement=0.05", "-p", "fp16")
    line += ("--goal", "latency", *(("--sm", card) if card else ()))
    for flags in (("--frame", "1280x720", "-o", "framed"), ("-o", "plain")):
        print([(each["precision"], each["reason"]) for each in ours(*line, *flags)["candidates"]], flush=True)


def compare():
    frames = read_frames()
    models = {"with --frame": tensoracle_cli.load("framed"), "without": tensoracle_cli.load("plain")}
    assert all((each.device, each.precision) == ("gpu", "fp16") for each in models.values())
    sides = {name: (each.predict, frames) for name, each in models.items()}
    peer = partial(YOLO("yolo11s.pt").predict, quantize=16, verbose=False)
    in_bgr = [each[..., ::-1].copy() for each in frames]
    sides["Ultralytics"] = (lambda items: [{"boxes": it.boxes.data.cpu()} for it in peer(items)], in_bgr)
    for name, (predict, items) in sides.items():
        print(f"{name}: {[len(each['boxes']) for each in predict(items)]} boxes", flush=True)
    wait_for_turn()
    for count in (1, 8):
        times = medians(*(partial(predict, items[:count]) for predict, items in sides.values()), rounds=5, calls=10)
        found = (
            f"{name} {1e3 * time:.2f} ms ({time / times[0]:.1f}x)" for name, time in zip(sides, times, strict=True)
        )
        print(f"{count} a call: {', '.join(found)}", flush=True)


if __name__ == "__main__":
    step, folder, *card = names_asked()
    Path(folder).mkdir(exist_ok=True)
    os.chdir(folder)
    os.environ["TENSORACLE_CACHE_DIR"] = os.path.abspath("cache")
    {"make": partial(make, *card), "time": compare}[step]()
