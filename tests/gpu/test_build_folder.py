"""`build FOLDER` gives a folder with no plan one for this machine's GPU."""

import json
from pathlib import Path

import pytest

from helpers import spawn
from helpers.checkpoints import needs_samples, sentences, write_lines, write_tokenizer
from helpers.folders_for_later import KINDS, write_folder_for_later
from helpers.padded_batches import BERT
from tensoracle_cli import load


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_a_folder_with_no_plan_is_built_without_its_model_and_passes_its_gate(cli, kind):
    _, samples = write_folder_for_later(cli, kind, "orin")  # TensorRT-RTX 1.6 would build for an H100 at once.
    assert not Path("best/model.plan").exists()
    refused = cli("check", "best", *samples, "--device", "gpu", code=None)
    assert refused.code > 1 and "tensoracle build best" in refused.err
    Path("weights.safetensors").rename("away")
    cli("build", "best")
    load("best").close()
    Path("away").rename("weights.safetensors")
    result = cli("check", "best", *samples, "--device", "gpu", "--json").json
    assert result["passed"] and result["device"] == "gpu"


@pytest.mark.gpu
@needs_samples
def test_a_folder_for_texts_gets_the_kernels_of_every_profile(cli):
    cli("example", "bert", ".")
    samples = ("--samples", write_lines("texts.txt", sentences(44, 30)))
    line = ("optimize", *BERT, *samples, "--processor", write_tokenizer("words"), "--goal", "latency", "-p", "fp16")
    spawn(*line, "--min-row-cosine", 0.99, "--sm", "orin", "-o", "best", env={"CUDA_VISIBLE_DEVICES": ""})
    cli("build", "best")
    kernels = sorted(f"kernels/{file.name}" for file in Path("best/kernels").iterdir())
    listed = json.loads(Path("best/tensoracle-files.json").read_text())["files"]
    assert kernels == sorted(name for name in listed if name.startswith("kernels/"))
    with load("best") as model:
        assert len(kernels) == len(model.program.serving.profiles) > 1
    assert cli("check", "best", *samples, "--device", "gpu", "--json").json["passed"]
