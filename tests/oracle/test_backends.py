"""Choosing where the oracle computes, and computing in little memory."""

from pathlib import Path

import numpy as np
import pytest

from helpers import normal, recipe
from helpers.searches import SAMPLES, model
from tensoracle_cli.oracle.backend import Backend

LINES = {
    "check": (),
    "explain": (),
    "calibrate": ("-o", "scales.safetensors"),
    "tune": ("--max-rel-l2", 0.025, "-o", "policy.toml"),
    "optimize": ("--max-rel-l2", 0.025, "-o", "out"),
}


@pytest.mark.parametrize("verb", LINES)
def test_the_oracle_on_a_gpu_is_never_a_cpu_in_its_place(cli, verb):
    line = (verb, *model(), *SAMPLES, "-p", "int8row-fp16", *LINES[verb])
    assert "--oracle gpu needs a GPU" in cli(*line, "--oracle", "gpu", code=3).err
    result = cli(*line, "--json")
    assert result.json["oracle_device"] == "cpu" and "cupy" not in result.err


def test_device_cpu_does_not_go_with_the_oracle_on_a_gpu(cli):
    assert "touches no GPU" in cli("check", *model(), *SAMPLES, "--device", "cpu", "--oracle", "gpu", code=2).err


def test_with_no_memory_to_spare_the_fit_and_the_errors_are_the_same(cli, monkeypatch):
    """The samples then go through a layer at a time, and wait in a file between layers."""
    body = """
        first = x = model.input("x", "float32", (-1, 1024))
        for at in range(3):
            x = x + layers.tanh(layers.linear(x, f"fc{at}"))
        model.output("y", x * first)
    """
    source = recipe(body, **{f"fc{at}__weight": normal(1024, 1024, seed=at) / 40 for at in range(3)})
    Path("samples").mkdir()
    for at in range(5):
        np.savez(f"samples/{at}.npz", x=normal(20 + at, 1024))

    def results(cache):
        monkeypatch.setenv("TENSORACLE_CACHE_DIR", str(Path(cache).absolute()))
        cli("calibrate", *source, *SAMPLES, "--method", "fit", "-p", "int8row", "-o", "fit.safetensors")
        checked = cli("check", *source, "fit.safetensors", *SAMPLES, "-p", "int8row-fp16", "-p", "bf16", "--json")
        return Path("fit.safetensors").read_bytes(), checked.json["precisions"]

    expected = results("roomy")
    for budget in ("constant_bytes", "activation_bytes", "statistics_bytes"):
        monkeypatch.setattr(Backend, budget, 1)
    monkeypatch.setattr(Backend, "first_group", 3)
    assert results("tight") == expected
