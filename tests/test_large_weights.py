"""Weights that stay in their file reach the plan, and are never read from a file that has changed."""

import os
from pathlib import Path

import numpy as np
import pytest

from helpers import normal, onnx_model, recipe
from tensoracle_cli.deferred import FEWEST
from tensoracle_cli.errors import BuildError
from tensoracle_cli.tensors.mapped import MappedFile

BODY = 'model.output("y", layers.linear(model.input("x", "float32", (4, 256)), "fc"))'


@pytest.mark.parametrize("form", ["recipe", "onnx"])
def test_every_weight_is_in_the_plan(cli, form):
    weight = normal(256, 256).astype(np.float32)
    assert weight.size >= FEWEST
    if form == "recipe":
        source = recipe(BODY, fc__weight=weight)
    else:
        source = (onnx_model("g (float[4,256] x) => (float[4,256] y) { y = MatMul(x, w) }", w=weight),)
    cli("build", *source, "-p", "fp32", "-o", "model.plan")
    plan = Path("model.plan").read_bytes()
    words = [np.frombuffer(plan, "u4", (len(plan) - start) // 4, start) for start in range(4)]
    assert any(np.isin(weight.view("u4"), each).all() for each in words)


def test_a_file_that_is_replaced_keeps_its_values_and_one_that_is_rewritten_is_refused():
    path = Path("weights")
    path.write_bytes(np.float32([1, 2]).tobytes())
    mapped = MappedFile(path)
    Path("other").write_bytes(np.float32([3, 4]).tobytes())
    os.replace("other", path)
    assert mapped.array("float32", 0, 2).tolist() == [1, 2]
    mapped = MappedFile(path)
    path.write_bytes(b"")
    with pytest.raises(BuildError, match="changed while it was in use"):
        mapped.array("float32", 0, 2)
