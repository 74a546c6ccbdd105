"""timm's ResNets with basic or bottleneck blocks (resnet18 to resnet152, wide_resnet and resnext).

pixels (batch, 3, height, width), normalized -> logits. Every size comes from the checkpoint's own tensors.
"""

import json
import re
from collections.abc import Callable
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from tensoracle_cli import EngineBuild, InputError, InputShape, layers, load_weights
from tensoracle_cli.layers import Tensor

PLAIN_RESNET = re.compile(r"(conv1|bn1|fc|layer[1-4]\.\d+\.(conv[123]|bn[123]|downsample\.[01]))\.[a-z_]+")
PLAIN_ARCHITECTURE = re.compile(
    r"((tv|ssl|swsl|gluon|ig)_)?(resnet\d+(_v1b)?|wide_resnet\d+_2|resnext\d+_\d+x\d+d)(\..*)?"
)
SIZES_ONLY = {
    "num_classes",
    "in_chans",
    "layers",
    "channels",
    "base_width",
    "cardinality",
    "drop_rate",
    "drop_path_rate",
}

declaration: EngineBuild  # `graph` sets it, since the checkpoint decides what fits.


def graph(path: Path) -> Callable[[Any], None]:
    global declaration
    weights = load_weights(path)
    require_plain_config((path if path.is_dir() else path.parent) / "config.json")
    # A deep stem, squeeze-and-excitation and the like would otherwise be left out in silence.
    if extra := [name for name in weights if not PLAIN_RESNET.fullmatch(name) and not name.endswith("_scale")]:
        raise InputError(f"this is not a plain timm ResNet: it has the tensor {extra[0]!r}")
    colours = weights["conv1.weight"].shape[1]
    pixels = InputShape.ranged((1, colours, 32, 32), (32, colours, 224, 224), (64, colours, 512, 512))
    declaration = EngineBuild({"pixels": pixels})

    def unit(x: Tensor, conv: str, norm: str, stride: int = 1) -> Tensor:
        return layers.batch_norm(layers.conv(x, conv, stride=stride), norm)

    def block(x: Tensor, prefix: str, stride: int) -> Tensor:
        if f"{prefix}.conv3.weight" in weights:
            y = layers.relu(unit(x, f"{prefix}.conv1", f"{prefix}.bn1"))
            y = layers.relu(unit(y, f"{prefix}.conv2", f"{prefix}.bn2", stride))
            y = unit(y, f"{prefix}.conv3", f"{prefix}.bn3")
        else:
            y = layers.relu(unit(x, f"{prefix}.conv1", f"{prefix}.bn1", stride))
            y = unit(y, f"{prefix}.conv2", f"{prefix}.bn2")
        if f"{prefix}.downsample.0.weight" in weights:
            x = unit(x, f"{prefix}.downsample.0", f"{prefix}.downsample.1", stride)
        return layers.relu(x + y)

    def blocks(stage: int) -> list[str]:
        prefixes = (f"layer{stage}.{index}" for index in count())
        return list(takewhile(lambda prefix: f"{prefix}.conv1.weight" in weights, prefixes))

    def define(network: Any) -> None:
        model = layers.Model(network, weights)
        x = model.input("pixels", "float32", (-1, colours, -1, -1))
        x = layers.max_pool(layers.relu(unit(x, "conv1", "bn1", stride=2)), 3, stride=2, padding=1)
        for stage in (1, 2, 3, 4):
            for index, prefix in enumerate(blocks(stage)):
                x = block(x, prefix, stride=2 if stage > 1 and index == 0 else 1)
        model.output("logits", layers.linear(x.mean((2, 3)), "fc"))

    return define


def require_plain_config(path: Path) -> None:
    """Blur pooling, another activation or another stride leave no trace in the tensors, so only the config tells."""
    config = json.loads(path.read_bytes()) if path.exists() else {}
    architecture = config.get("architecture", "resnet18")
    if not PLAIN_ARCHITECTURE.fullmatch(architecture):
        raise InputError(f"config.json has architecture = {architecture!r}, but this recipe is for plain ResNets")
    if config.get("global_pool", "avg") != "avg":
        raise InputError(f"config.json has global_pool = {config['global_pool']!r}, but this recipe is for 'avg'")
    if changed := sorted(config.get("model_args", {}).keys() - SIZES_ONLY):
        raise InputError(f"config.json has {changed[0]} in its model_args, but this recipe is for plain ResNets")
