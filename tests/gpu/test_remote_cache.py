"""Compiled kernels in the remote cache."""

from pathlib import Path

import numpy as np
import pytest

from helpers import inputs, normal, outputs, spawn
from helpers.remote_cache import model


@pytest.mark.gpu
def test_a_fresh_machine_runs_the_plan_with_the_kernels_of_another(store, machine):
    arguments = (*model(), *inputs(x=normal(2, 512)), "--device", "gpu", "--library", "tensorrt-rtx")
    first = outputs(spawn, *arguments)["y"]
    (kernels,) = store.rglob("*.kernels")
    written = kernels.stat().st_mtime_ns
    machine()
    assert spawn("run", *arguments, "-o", "y.npy", "--json").json["cache"] == "hit"
    assert np.array_equal(np.load("y.npy"), first) and kernels.stat().st_mtime_ns == written
    assert next(Path("machine-1").rglob("*.kernels")).read_bytes() == kernels.read_bytes()
