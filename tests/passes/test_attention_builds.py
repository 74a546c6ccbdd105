"""Arrangements of attention that TensorRT-RTX cannot build as they are written."""

import pytest

from helpers import outputs, relative_l2, spawn
from helpers.attention_builds import LIMITS


@pytest.mark.parametrize("precision", LIMITS)
def test_it_builds(source, precision):
    assert spawn("build", source, "-p", precision, "--json").json["cache"] == "miss"


def test_the_form_that_is_built_has_the_same_values(cli, source, data):
    """An export at opset 23 has that form too."""
    cli("export", source, "--opset", "23", "-o", "built.onnx")
    exact, found = (outputs(cli, each, *data, "--device", "cpu")["y"] for each in (source, "built.onnx"))
    assert relative_l2(found, exact) < 1e-6
