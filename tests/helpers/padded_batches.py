"""Batches with every kind of padding, for the BERT example."""

from pathlib import Path

import numpy as np

from helpers import RECIPES

BERT = (RECIPES / "bert.py", "weights.safetensors")
SKIP = ("--skip-padding", "attention_mask")
MASKS = {
    "right": [[1, 1, 1, 0, 0, 0, 0], [1, 1, 1, 1, 1, 1, 1], [1, 0, 0, 0, 0, 0, 0]],
    "left": [[0, 0, 0, 1, 1], [0, 1, 1, 1, 1]],
    "holes": [[1, 0, 1, 0, 0, 1, 1, 0, 1], [0, 1, 0, 1, 1, 1, 0, 0, 0]],
    "empty_row": [[1, 1, 0, 0], [0, 0, 0, 0], [1, 1, 1, 1]],
    "full": [[1] * 12] * 4,
    "one": [[1]],
}


def batch_of(mask, words=60):
    mask = np.array(mask, np.int32)
    ids = np.random.default_rng(mask.size).integers(5, words, mask.shape, np.int32)
    return {"input_ids": ids * mask, "attention_mask": mask}


def write_samples(folder="samples"):
    Path(folder).mkdir()
    for name, mask in MASKS.items():
        np.savez(f"{folder}/{name}.npz", **batch_of(mask))
    return "--samples", folder
