"""A remote cache in a folder, and machines that share it."""

import itertools

import pytest

from helpers import normal, recipe
from tensoracle_cli.cache.remote.connection import URL

BODY = """
    while gate and not os.path.exists(gate):
        time.sleep(0.05)
    model.output("y", layers.linear(model.input("x", "float32", (2, 512)), "fc") * k)
"""


def model():
    parameters = 'path, k: int = 1, gate: str = ""'
    return recipe(BODY, head="import os, time", parameters=parameters, fc__weight=normal(512, 512))


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Moves on to a process on a machine with an empty local cache."""
    numbers = itertools.count()

    def fresh():
        monkeypatch.setenv("TENSORACLE_CACHE_DIR", str(tmp_path / f"machine-{next(numbers)}"))

    fresh()
    return fresh


@pytest.fixture
def store(monkeypatch, tmp_path, machine):
    monkeypatch.setenv(URL, f"file://{tmp_path}/the store")
    return tmp_path / "the store"
