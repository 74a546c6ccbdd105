"""TensorRT-RTX fails to build an attention layer inside a loop or conditional, and one after either never ends."""

from pathlib import Path

import pytest

from helpers import outputs, recipe, relative_l2
from helpers.attention_control_flow import AFTER_A_LOOP, LAYER, LIMITS


@pytest.mark.parametrize("precision", LIMITS)
def test_it_builds(cli, case, precision):
    """The plan lists its jumps, so it would have been refused if one led nowhere."""
    plan = cli("build", *case[0], "-p", precision, "--json").json["plan"]
    assert b" target={bb" in Path(plan).read_bytes()


def test_the_form_that_is_built_has_the_same_values(cli, case):
    """An export at opset 23 has that form too."""
    source, data = case
    cli("export", *source, "--opset", "23", "-o", "built.onnx")
    exact, found = (outputs(cli, each, *data, "--device", "cpu")["y"] for each in (source[0], "built.onnx"))
    assert relative_l2(found, exact) < 1e-6


def test_a_plan_that_would_never_end_is_refused(cli):
    lengths = "layer.key_value_lengths = model.constant(np.int32([16, 9])).raw"
    source = recipe(AFTER_A_LOOP.format(queries=16, groups=4) + LAYER.format("NONE", lengths))
    assert "would never end" in cli("build", *source, "-p", "fp16", code=4).err
    assert not cli("cache", "ls", "--json").json["entries"]
