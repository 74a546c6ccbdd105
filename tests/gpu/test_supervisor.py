"""A crash in a build, on a GPU."""

import pytest

from helpers import recipe
from helpers.crashes import main_with

DOUBLE = 'model.output("y", model.input("x", "float32", (2,)) * 2)'


@pytest.mark.gpu
@pytest.mark.parametrize("verb", ["check", "bench"])
@pytest.mark.parametrize(("crashing", "code"), [("fp32", 0), ("fp16", 4)])  # Nobody has asked for fp32.
def test_on_a_gpu_a_crash_in_one_build_costs_that_precision_alone(verb, crashing, code):
    change = (
        "import os; from tensoracle_cli.plans.blueprints import Blueprint as B; build = B.build; "
        f"B.build = lambda b, *a: os.abort() if str(b._variant.precision) == {crashing!r} else build(b, *a)"
    )
    said = main_with(change, verb, *recipe(DOUBLE), "-p", "fp16", "-p", "bf16", "--json")
    assert said.endswith(f"\n{code}\n") and f"starting again without {crashing}" in said
    assert ('"verdict_from": "measured"' if verb == "check" else '"median_ms"') in said.partition('"bf16": {')[2]
