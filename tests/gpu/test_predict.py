"""`predict` on engines: its answers, its stored kernels, and the search for a faster job."""

import gc
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from helpers import python
from helpers.checkpoints import needs_samples, sentences
from helpers.text_folders import optimize_texts, text_folder
from tensoracle_cli import load

pytestmark = [pytest.mark.gpu, needs_samples]


def test_a_folder_answers_as_its_oracle_does_and_never_compiles(cli):
    result = text_folder(cli)
    assert result["goal"] == "throughput" and result["job"]["items_per_second"] > 0
    assert all(it["min"] == it["max"] for profile in result["serves"]["profiles"] for it in profile.values())
    assert len(list(Path("best/kernels").iterdir())) == len(result["serves"]["profiles"])
    texts = sentences(5000, longest=28, seed=1)
    with load("best") as model, load("best", device="cpu") as oracle:
        vectors = model.predict(texts)
        np.testing.assert_allclose(vectors[:50], oracle.predict(texts[:50]), atol=5e-3)
        with ThreadPoolExecutor(4) as pool:
            assert all(np.array_equal(each, vectors) for each in pool.map(model.predict, [texts] * 4))
    script = "import tensoracle_cli; print(tensoracle_cli.load('best').predict(['a cat ' * n for n in range(9)]).shape)"
    assert python(script, {"TENSORACLE_CACHE_DIR": "empty"}).startswith("(9, ")
    assert not list(Path("empty").rglob("*.kernels"))

    cli("check", "best", "--samples", "texts.txt", "--device", "gpu")
    stages = cli("bench", "best", "--samples", "texts.txt", "--json").json["stages"]
    assert sum(each["share"] for each in stages.values()) == pytest.approx(1)
    assert "texts a second" in cli("bench", "best", "--samples", "texts.txt").out

    first, *_ = sorted(Path("best/kernels").iterdir())
    first.write_bytes(first.read_bytes()[:100])
    cli("predict", "best", "--samples", "texts.txt", "-o", "damaged.npy", "--device", "gpu")
    shutil.rmtree("best/kernels")
    assert cli("predict", "best", "--samples", "texts.txt", "-o", "lost.jsonl", "--json").json["device"] == "gpu"
    lost = list(map(json.loads, Path("lost.jsonl").read_text().splitlines()))
    np.testing.assert_allclose(np.load("damaged.npy"), lost, atol=1e-3)


def test_the_one_plan_that_the_command_builds_is_compiled_side_by_side(cli):
    said = optimize_texts(cli, "--debug").err
    assert "the side build of fp16 has ended" in said and "the side build of fp16 failed" not in said


def test_the_goal_of_latency_times_single_texts(cli):
    result = text_folder(cli, "--goal", "latency", "-p", "int8row-fp16")
    assert [profile["input_ids"]["max"][0] for profile in result["serves"]["profiles"]][:-1] in ([1], [1, 1], [1, 1, 1])
    assert result["job"]["latency"]["median_ms"] > result["chosen"]["gpu_ms"] > 0


def test_calls_of_many_shapes_do_not_wake_the_garbage_collector(cli):
    """Its full pass stalls a call for tens of milliseconds. It runs when objects pile up, even for a while."""
    text_folder(cli)
    random = np.random.default_rng(0)
    calls = [["a " * length] * rows for rows, length in random.integers(1, [64, 30], (5000, 2)).tolist()]
    with load("best") as model:
        gc.collect()  # This also empties Python's stores of spare tuples, which the first calls fill again.
        for texts in calls[:3000]:
            model.predict(texts)
        before = gc.get_stats()[0]["collections"]
        for texts in calls[3000:]:
            model.predict(texts)
        assert gc.get_stats()[0]["collections"] - before <= 2
