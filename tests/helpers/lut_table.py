"""Prints the tables of docs/lut.md:  PYTHONPATH=tests python -m helpers.lut_table"""

import numpy as np

from helpers import DATA, RECIPES, checkpoint
from tensoracle_cli import lut
from tensoracle_cli.ir.products import products_of
from tensoracle_cli.model.config import BuildConfig
from tensoracle_cli.model.model import LoadedModel
from tensoracle_cli.oracle.evaluate import Oracle
from tensoracle_cli.quantization.weights import weights_of
from tensoracle_cli.samples.samples import Samples
from tensoracle_cli.sources.source import Source

REAL_LAYER = "encoder.layer.3.intermediate.dense"
COLUMNS = (
    "Weights alone",
    "Table, abs-then-sum",
    "Table, sum-then-abs",
    "Q8_0",
    "Total, abs-then-sum",
    "Total, sum-then-abs",
)


def nmse(found, expected):
    return float(((found - expected) ** 2).sum() / (expected**2).sum())


def q8_0(x):
    """llama.cpp's activations: int8 in blocks of 32, with max|x| / 127 kept in fp16."""
    blocks = x.reshape(len(x), -1, 32)
    scales = np.abs(blocks).max(-1, keepdims=True) / 127
    return (np.rint(blocks / np.where(scales > 0, scales, 1)) * scales.astype(np.float16)).reshape(x.shape)


def row(x, weights, bits):
    codes = lut.quantize_weights(weights, bits)
    rounded = lut.dequantize(codes).astype(np.float64)
    exact, dequantized = x @ weights.astype(np.float64).T, x @ rounded.T
    tables = [lut.matmul(lut.make_tables(x, rule=rule), codes) for rule in ("abs-then-sum", "sum-then-abs")]
    added = [nmse(found, dequantized) for found in (*tables, q8_0(x) @ rounded.T)]
    return [nmse(dequantized, exact), *added, *(nmse(found, exact) for found in tables)]


def gaussian():
    random = np.random.default_rng(0)
    weights = random.standard_normal((4096, 4096)).astype(np.float32)
    return random.standard_normal((8, 4096)).astype(np.float32), weights


def real():
    source = Source(RECIPES / "bert.py", (checkpoint("sentence-transformers/all-MiniLM-L6-v2"),))
    graph = LoadedModel(source, source.target(), Samples()).at(BuildConfig()).graph
    batch = dict(np.load(DATA / "minilm-inputs.npz"))
    node, (x, _), _ = next(step for step in Oracle(graph).start(batch)[1] if step[0].name == REAL_LAYER)
    return x[batch["attention_mask"] > 0], weights_of(products_of(graph)[node])


if __name__ == "__main__":
    for title, (x, weights) in (("Gaussian", gaussian()), (f"MiniLM, {REAL_LAYER}", real())):
        clipped = (np.abs(lut.make_tables(x, rule="sum-then-abs", rounded=False).entries) > 127.5).mean()
        print(f"\n{title}: x is {x.shape}, W is {weights.shape}; sum-then-abs clips {clipped:.1%} of entries\n")
        print(f"| Bits | {' | '.join(COLUMNS)} |\n|---|{'---|' * len(COLUMNS)}")
        for bits in (1, 2, 3, 4):
            print(f"| {bits} | {' | '.join(f'{value:.3g}' for value in row(x, weights, bits))} |")
