"""`optimize` on a GPU."""

import shlex
from pathlib import Path

import pytest

from helpers.checkpoints import needs_hub, needs_samples, sentences, write_checkpoint, write_lines, write_tokenizer
from helpers.padded_batches import BERT
from helpers.searches import SAMPLES, model, optimized
from tensoracle_cli import load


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
        assert f"the side build of {candidate['precision']} has ended" in first.err
        assert candidate["gpu_ms"] and (candidate["status"] != "failed" or candidate["samples_judged"])
    assert "cache miss" not in first.err
    # Which of these tiny plans is fastest is chance, and for fp32 the oracle predicts no error.
    held = {each["precision"] for each in first.json["candidates"] if each["predicted"]}
    assert {"fp16", first.json["chosen"]["precision"]} - {"fp32"} <= held, "their engines were held to the oracle"
    assert "cache miss" not in cli(*shlex.split(first.json["gate"])[1:]).err
    second = cli(*line, "--max-rel-l2", 0.5, "--debug", "--json")
    assert "the side build of fp16" not in second.err
    assert all(candidate["gpu_ms"] for candidate in second.json["candidates"])


@pytest.mark.gpu
def test_with_no_time_at_all_fp32_is_still_measured_and_nothing_is_called_failed(cli):
    result = optimized(cli, "--max-rel-l2", 0.5, "--device", "gpu", "--time-limit", "0s")
    fp32, *others = result["candidates"]
    assert fp32["status"] == "chosen" and fp32["measured"] and fp32["gpu_ms"] and fp32["samples_judged"] == 1
    assert result["stopped_early"] and {each["status"] for each in others} == {"skipped"}
    assert not list(Path().glob(".*"))


@pytest.mark.gpu
@needs_samples
def test_the_search_for_speed_reports_each_step_and_keeps_only_what_it_has_confirmed(cli):
    cli("example", "bert", ".")
    samples = ("--samples", write_lines("texts.txt", sentences(44, 30)), "--processor", write_tokenizer("words"))
    line = ("optimize", *BERT, *samples, "-p", "int8row-fp16", "--min-row-cosine", 0.99, "-o", "best", "--json")
    result = cli(*line, "--goal", "gpu", "--effort", "thorough").json  # The other goals fix the profiles.
    changes = " ".join(step["change"] for step in result["steps"])
    assert all(flag in changes for flag in ("--pad length", "--skip-padding attention_mask", "--lowering"))
    assert all(step["gain"] and step["kept"] == (step["reason"] is None) for step in result["steps"])
    assert all(step["gain"] > 1.02 for step in result["steps"] if step["kept"])
    assert "cache miss" not in cli(*shlex.split(result["gate"])[1:]).err
    with load("best") as loaded:
        assert loaded.run(loaded.prepare(["a cat", "a " * 60]))["embedding"].shape[0] == 2
    assert not any("pad" in step["change"] for step in cli(*line, "--portable").json["steps"])


@pytest.mark.gpu
@needs_hub
def test_bench_times_pytorch_beside_our_plans(cli):
    Path("model.py").write_text(
        "import torch\ndef module(path):\n    return torch.nn.Linear(64, 64), {'input': torch.ones(4, 64)}\n"
    )
    result = cli("bench", "model.py", "-p", "fp16", "--against", "torch", "--json").json
    assert result["torch"].keys() == {"eager", "compiled"}, result["notes"]
    ours = result["precisions"]["fp16"]
    assert ours["speedup_over_torch"] == result["torch"]["compiled"]["mean_ms"] / ours["gpu"]["mean_ms"]


@pytest.mark.gpu
@needs_hub
def test_a_checkpoint_and_labelled_texts_give_a_folder_that_agrees_with_the_oracle(cli):
    write_checkpoint(write_tokenizer("model"), "BertForSequenceClassification")
    rows = [f"{text},{at % 3}" for at, text in enumerate(sentences(64, 30))]
    samples = ("--samples", write_lines("reviews.csv", ["text,label", *rows]), "--label", "label")
    limits = ("--max", "accuracy_drop=0.2", "--max-rel-l2", 0.05)
    result = cli("optimize", "model", *samples, *limits, "-p", "fp16", "--device", "gpu", "-o", "best", "--json").json
    (gated,) = cli(*shlex.split(result["gate"])[1:], "--json").json["precisions"].values()
    assert gated["measured"] and gated["metrics"]["accuracy_drop"]["passed"]
    with load("best") as engine, load("best", device="cpu") as oracle:
        batch = engine.prepare(sentences(3, 20, seed=1))
        assert engine.run(batch)["logits"] == pytest.approx(oracle.run(batch)["logits"], abs=0.02)
