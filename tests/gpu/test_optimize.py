"""`optimize` on a GPU."""

import shlex

import pytest

from helpers.searches import optimized


@pytest.mark.gpu
def test_on_a_gpu_each_candidate_that_passes_is_confirmed_and_timed(cli):
    result = optimized(cli, "--max-rel-l2", 0.025, "-p", "int8row-fp16", "--device", "gpu")
    assert all(each["gpu_ms"] and each["measured"] for each in result["candidates"]) and result["speed_measured"]
    assert result["chosen"]["gpu_ms"] <= 1.02 * min(each["gpu_ms"] for each in result["candidates"])
    assert (
        "x=60x32:65x32:65x32" in result["chosen"]["arguments"]
        and "cache miss" not in cli(*shlex.split(result["gate"])[1:]).err
    )
