"""`optimize` on a GPU."""

import shlex
from pathlib import Path

import pytest

from helpers.searches import SAMPLES, model, optimized


@pytest.mark.gpu
def test_on_a_gpu_each_candidate_that_passes_is_confirmed_and_timed(cli):
    result = optimized(cli, "--max-rel-l2", 0.025, "-p", "int8row-fp16", "--device", "gpu")
    assert all(each["gpu_ms"] and each["measured"] for each in result["candidates"]) and result["speed_measured"]
    assert result["chosen"]["gpu_ms"] <= 1.02 * min(each["gpu_ms"] for each in result["candidates"])
    assert (
        "x=60x32:65x32:65x32" in result["chosen"]["arguments"]
        and "cache miss" not in cli(*shlex.split(result["gate"])[1:]).err
    )


@pytest.mark.gpu
def test_plans_are_built_side_by_side_and_a_second_run_builds_none(cli):
    line = ("optimize", *model(), *SAMPLES, "-p", "int8-fp16", "-p", "int4-fp16", "--device", "gpu", "-o", "out")
    first = cli(*line, "--max-rel-l2", 0.025, "--debug", "--json")
    for candidate in first.json["candidates"]:
        assert f"the side build of {candidate['precision']} ended with code 0" in first.err
        assert candidate["gpu_ms"] and (candidate["status"] != "failed" or candidate["samples_judged"])
    assert first.json["chosen"]["predicted"], "its engine was held to the oracle"
    assert "cache miss" not in cli(*shlex.split(first.json["gate"])[1:]).err
    assert "the side build of fp16" not in cli(*line, "--max-rel-l2", 0.5, "--debug").err


@pytest.mark.gpu
def test_with_no_time_at_all_fp32_is_still_measured_and_nothing_is_called_failed(cli):
    result = optimized(cli, "--max-rel-l2", 0.5, "--device", "gpu", "--time-limit", "0s")
    fp32, *others = result["candidates"]
    assert fp32["status"] == "chosen" and fp32["measured"] and fp32["gpu_ms"] and fp32["samples_judged"] == 1
    assert result["stopped_early"] and {each["status"] for each in others} == {"skipped"}
    assert not list(Path().glob(".*"))
