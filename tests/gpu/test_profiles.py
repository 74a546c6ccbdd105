"""A plan of several profiles, with padding, on the GPU."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from helpers import RECIPES

pytestmark = pytest.mark.gpu


def test_each_batch_is_padded_up_to_a_profile_and_cut_back(cli):
    cli("example", "bert", ".")
    Path("samples").mkdir()
    for length in (3, 12, 8, 9, 5):
        batch = {name: each[: length % 4 + 1, :length] for name, each in np.load("inputs.npz").items()}
        np.savez(f"samples/{length}.npz", **batch)
    model = (RECIPES / "bert.py", "weights.safetensors")
    shapes = ("--axis", "batch=2,4", "--axis", "length=8,16", "--pad", "length", "--pad", "batch")
    cli("check", *model, *shapes, "--samples", "samples", "-p", "fp16", "--max-rel-l2", 0.01, "--device", "gpu")
    cli("run", *model, "--samples", "samples", "--device", "cpu", "-o", "expected")
    cli("build", *model, *shapes, "-o", "model.plan")
    shutil.rmtree("cache")
    cli("run", "model.plan", "--samples", "samples", "-o", "found")
    assert cli("compare", "found", "expected", "--max-rel-l2", 1e-4, "--json").json["passed"] is True
