"""Seeded weights and inputs for the examples. The three models are tiny, random checkpoints in their real layouts."""

import json
from dataclasses import dataclass, field, replace

import numpy as np
import tomli_w

from tensoracle_cli.arrays import Array
from tensoracle_cli.dtypes import DTYPE, largest_code


@dataclass(frozen=True)
class Fixture:
    weights: dict[str, Array]
    inputs: dict[str, Array]
    texts: dict[str, str]
    batches: list[dict[str, Array]] = field(default_factory=list)  # Further inputs, for --samples.


def _limits(tables: dict[str, dict[str, float]]) -> str:
    return "# These limits suit this example's data. They are no defaults.\n\n" + tomli_w.dumps({"precision": tables})


def linear() -> Fixture:
    features = np.random.default_rng(11).uniform(-1, 1, (16, 32)).astype(np.float32)
    random = np.random.default_rng(29)
    weights = {
        "matrix": random.uniform(-0.25, 0.25, (32, 16)).astype(np.float32),
        "bias": random.uniform(-0.1, 0.1, (1, 16)).astype(np.float32),
    }
    for precision in ("int8", "fp8"):
        for role, values in (("input", features), ("weight", weights["matrix"])):
            weights[f"{precision}.{role}_scale"] = np.abs(values).max().reshape(1) / np.float32(
                largest_code(DTYPE[precision])
            )
    limits = {
        "fp32": (1e-5, 1e-5),
        "fp16": (0.004, 0.002),
        "bf16": (0.01, 0.01),
        "int8": (0.02, 0.02),
        "fp8": (0.12, 0.08),
    }
    tables = {precision: {"atol": atol, "max_rel_l2": relative} for precision, (atol, relative) in limits.items()}
    return Fixture(weights, {"features": features}, {"limits.toml": _limits(tables)})


class _Checkpoint:
    def __init__(self) -> None:
        self.random = np.random.default_rng(0)
        self.weights: dict[str, Array] = {}

    def matrix(self, name: str, *shape: int, bias: bool = False) -> None:
        self.weights[f"{name}.weight"] = self.random.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype(np.float32)
        if bias:
            self.vector(f"{name}.bias", shape[0], 0)

    def vector(self, key: str, size: int, centre: float) -> None:
        self.weights[key] = self.random.uniform(centre - 0.2, centre + 0.2, size).astype(np.float32)

    def norm(self, name: str, size: int, *parts: str) -> None:
        for part in ("weight", *parts):
            self.vector(f"{name}.{part}", size, 1 if part in ("weight", "running_var") else 0)

    def fixture(self, inputs: dict[str, Array], config: dict[str, object] | None = None) -> Fixture:
        texts = {"limits.toml": _limits({"fp16": {"max_rel_l2": 0.01}, "bf16": {"max_rel_l2": 0.05}})}
        return Fixture(
            self.weights, inputs, texts | ({"config.json": json.dumps(config, indent=2) + "\n"} if config else {})
        )


def bert() -> Fixture:
    made = _Checkpoint()
    width = 64
    inner = 128
    for table, rows in (("word", 100), ("position", 128), ("token_type", 2)):
        made.matrix(f"embeddings.{table}_embeddings", rows, width)
    made.norm("embeddings.LayerNorm", width, "bias")
    for prefix in ("encoder.layer.0", "encoder.layer.1"):
        for name in ("self.query", "self.key", "self.value", "output.dense"):
            made.matrix(f"{prefix}.attention.{name}", width, width, bias=True)
        made.matrix(f"{prefix}.intermediate.dense", inner, width, bias=True)
        made.matrix(f"{prefix}.output.dense", width, inner, bias=True)
        for name in ("attention.output", "output"):
            made.norm(f"{prefix}.{name}.LayerNorm", width, "bias")
    inputs = _sentences(made.random, np.array([12, 9, 5, 2]))
    batches = [_sentences(made.random, made.random.integers(2, 25, 4)) for _ in range(15)]
    sizes = {"hidden_size": width, "num_attention_heads": 2, "num_hidden_layers": 2, "max_position_embeddings": 128}
    config = {"model_type": "bert", "hidden_act": "gelu", "intermediate_size": inner, "vocab_size": 100, **sizes}
    return replace(made.fixture(inputs, config), batches=batches)


def _sentences(random: np.random.Generator, lengths: Array) -> dict[str, Array]:
    """A batch of random tokens, padded to its longest row."""
    mask = np.arange(lengths.max()) < lengths[:, None]
    return {"input_ids": random.integers(1, 100, mask.shape) * mask, "attention_mask": mask.astype(np.int64)}


def resnet() -> Fixture:
    made = _Checkpoint()
    before = 16
    units = [("conv1", "bn1", before, 3, 7)]
    for stage, width in enumerate((16, 32, 32, 64), start=1):
        prefix = f"layer{stage}.0"
        units += [
            (f"{prefix}.conv1", f"{prefix}.bn1", width, before, 3),
            (f"{prefix}.conv2", f"{prefix}.bn2", width, width, 3),
        ]
        units += [(f"{prefix}.downsample.0", f"{prefix}.downsample.1", width, before, 1)] if stage > 1 else []
        before = width
    for conv, norm, outputs, channels, size in units:
        made.matrix(conv, outputs, channels, size, size)
        made.norm(norm, outputs, "bias", "running_mean", "running_var")
    made.matrix("fc", 10, before, bias=True)
    return made.fixture({"pixels": made.random.normal(size=(2, 3, 64, 48)).astype(np.float32)})


def llama() -> Fixture:
    made = _Checkpoint()
    width = 64
    inner = 128
    made.matrix("model.embed_tokens", 100, width)
    for prefix in ("model.layers.0", "model.layers.1"):
        for name, rows in (("q", width), ("k", width // 2), ("v", width // 2), ("o", width)):
            made.matrix(f"{prefix}.self_attn.{name}_proj", rows, width)
        for name, shape in (("gate", (inner, width)), ("up", (inner, width)), ("down", (width, inner))):
            made.matrix(f"{prefix}.mlp.{name}_proj", *shape)
        for name in ("input", "post_attention"):
            made.norm(f"{prefix}.{name}_layernorm", width)
    made.norm("model.norm", width)
    sizes = {"hidden_size": width, "num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
    rest = {"intermediate_size": inner, "vocab_size": 100, "max_position_embeddings": 128, "rms_norm_eps": 1e-5}
    config = {"model_type": "llama", "tie_word_embeddings": True, **sizes, **rest}
    return made.fixture({"input_ids": made.random.integers(0, 100, (1, 12))}, config)
