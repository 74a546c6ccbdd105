"""The shipped recipes on real checkpoints, against each model's own implementation."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from threadpoolctl import threadpool_limits

from helpers import DATA, PASS_DEFAULT, RECIPES, checkpoint, download, inputs, normal, outputs, relative_l2

MODELS = {
    "minilm": ("bert.py", "sentence-transformers/all-MiniLM-L6-v2"),
    "resnet18": ("resnet.py", "timm/resnet18.a1_in1k"),
    "smollm2": ("llama.py", "HuggingFaceTB/SmolLM2-135M-Instruct"),
}
# The last output's relative L2 error in release 0.1. The passes for speed must not make it worse.
# That release did not predict the rounding of a convolution's sums, so ResNet-18's fp16 is a later figure.
RELEASED_ERRORS = {
    "minilm": {"fp16": 0.00103, "bf16": 0.00805},
    "resnet18": {"fp16": 0.000551, "bf16": 0.00326},
    "smollm2": {
        "fp16": 0.00125,
        "bf16": 0.0110,
    },  # A fifth over the worst of three CPUs' kernels, which move it by 30%.
}


def source_of(name):
    return RECIPES / MODELS[name][0], checkpoint(MODELS[name][1])


@pytest.mark.models
@pytest.mark.parametrize("name", MODELS)
def test_fp32_matches_the_models_own_implementation(cli, name):
    data = ("--input", DATA / f"{name}-inputs.npz", "--reference", DATA / f"{name}-expected.npz")
    result = cli("check", *source_of(name), "-p", "fp32", *data, "--max-rel-l2", 1e-4, "--json")
    assert result.json["passed"] and "never read" not in result.err


@pytest.mark.models
@pytest.mark.parametrize("name", MODELS)
def test_every_precision_gives_finite_outputs_from_narrow_arithmetic(cli, long, name):
    if name == "smollm2" and not long:
        pytest.skip("it is the largest; use --long")
    data = DATA / f"{name}-inputs.npz"
    cli("calibrate", *source_of(name), "--input", data, "-o", "scales.safetensors")
    with threadpool_limits(1):  # More threads sum in another order, which moves one sample's error past the margin.
        found = cli("check", *source_of(name), "scales.safetensors", "--input", data, "--min-cosine", 0.85, "--json")
    rows = found.json["precisions"]
    for precision in PASS_DEFAULT[1:]:
        assert rows[precision]["status"] == "passed" and rows[precision]["narrow_share"] >= 0.9
    if name == "smollm2":  # One token's error is up to fourfold with another order of summation, so take sixteen.
        Path("prompts").mkdir()
        for at, ids in enumerate(np.load(DATA / "smollm2-prose-test.npz")["input_ids"][:2].reshape(-1, 4, 16)):
            np.savez(f"prompts/{at}.npz", input_ids=ids)
        asked = ("--samples", "prompts", "-p", "fp16", "-p", "bf16", "--json")
        rows = cli("check", *source_of(name), *asked).json["precisions"]
    for precision, released in RELEASED_ERRORS[name].items():
        assert list(rows[precision]["predicted"].values())[-1]["relative_l2_error"] < 1.05 * released


@pytest.mark.models
def test_minilm_as_onnx_matches_onnxruntime(cli):
    import onnxruntime

    model, batch = (
        download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
        dict(np.load(DATA / "minilm-inputs.npz")),
    )
    batch["token_type_ids"] = batch["attention_mask"] * (np.arange(16) > 3)
    (expected,) = onnxruntime.InferenceSession(model).run(None, batch)
    for source in ((model,), (*source_of("minilm"), "--set", "token_types=true")):
        assert relative_l2(outputs(cli, *source, *inputs(**batch))["last_hidden_state"], expected) < 1e-4
    row = cli("check", model, *inputs(**batch), "-p", "fp16", "--max-rel-l2", 0.01, "--json").json["precisions"]["fp16"]
    assert row["narrow_share"] == 1


@pytest.mark.models
def test_minilm_runs_on_lookup_tables(cli):
    arguments = (
        "check",
        *source_of("minilm"),
        "--input",
        DATA / "minilm-inputs.npz",
        "-p",
        "lut4",
        "-p",
        "lut2",
        "--json",
    )
    four, two = (
        row["predicted"]["embedding"]["relative_l2_error"] for row in cli(*arguments).json["precisions"].values()
    )
    assert 0.1 < four < 0.5 < two


def edit_config(**changes):
    path = Path("config.json")
    config = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(config | changes))


EXAMPLE = ("recipe.py", "weights.safetensors")


def test_bert_takes_a_checkpoint_with_a_head_and_old_names(cli):
    cli("example", "bert", ".")
    expected = outputs(cli, *EXAMPLE, "--input", "inputs.npz")["embedding"]
    old = {
        f"bert.{key}".replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): value
        for key, value in load_file(EXAMPLE[1]).items()
    }
    save_file(old | {"classifier.weight": normal(2, 64)}, EXAMPLE[1])
    np.testing.assert_array_equal(outputs(cli, *EXAMPLE, "--input", "inputs.npz")["embedding"], expected)


def test_bert_ignores_padding_and_refuses_what_it_has_no_positions_for(cli):
    cli("example", "bert", ".")
    batch = dict(np.load("inputs.npz"))
    padded = outputs(cli, *EXAMPLE, "--input", "inputs.npz")["embedding"][2]
    alone = outputs(cli, *EXAMPLE, *inputs(**{name: array[2:3, :5] for name, array in batch.items()}))["embedding"]
    np.testing.assert_allclose(alone[0], padded, atol=1e-6)
    assert (
        "1..128" in cli("run", *EXAMPLE, *inputs(**dict.fromkeys(batch, np.ones((1, 129)))), "-o", "y.npz", code=2).err
    )


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("bert", {"model_type": "roberta"}),
        ("bert", {"position_embedding_type": "relative_key"}),
        ("llama", {"rope_scaling": {"rope_type": "yarn"}}),
        ("llama", {"is_causal": False}),
        ("llama", {"partial_rotary_factor": 0.5}),
        ("resnet", {"architecture": "resnetblur18"}),
        ("resnet", {"architecture": "resnet18", "model_args": {"output_stride": 8}}),
    ],
)
def test_a_look_alike_checkpoint_is_refused(cli, name, change):
    cli("example", name, ".")
    edit_config(**change)
    assert "config.json has" in cli("build", *EXAMPLE, code=2).err


@pytest.mark.parametrize("shape", [(1, 3, 32, 32), (3, 3, 33, 512)])
def test_resnet_has_dynamic_batch_height_and_width(cli, shape):
    cli("example", "resnet", ".")
    assert outputs(cli, *EXAMPLE, *inputs(pixels=normal(*shape)))["logits"].shape == (shape[0], 10)


def test_a_head_that_bert_leaves_out_is_named(cli):
    cli("example", "bert", ".")
    extra = {"classifier.weight": normal(9, 64), "pooler.dense.weight": normal(64, 64), "position_ids": np.arange(9)}
    save_file(load_file(EXAMPLE[1]) | extra, EXAMPLE[1])
    result = cli("check", *EXAMPLE, "--input", "inputs.npz", "-p", "fp16", "--min-top1", 0.9, "--json")
    assert result.err.count("never read") == 1 and "model: classifier.weight." in result.json["notes"][0]


def llama_logits(cli):
    return outputs(cli, *EXAMPLE, "--input", "inputs.npz")["next_token_logits"]


def test_llama_takes_rope_scaling_before_rope_parameters_as_transformers_does(cli):
    cli("example", "llama", ".")
    unscaled = llama_logits(cli)
    edit_config(rope_scaling={"rope_type": "linear", "factor": 8})
    scaled = llama_logits(cli)
    edit_config(rope_parameters={"rope_type": "default", "rope_theta": 10000.0})
    assert relative_l2(scaled, unscaled) > 0.01 and np.array_equal(llama_logits(cli), scaled)


def test_llama_takes_a_stored_head_though_the_config_ties_it_as_transformers_does(cli):
    cli("example", "llama", ".")
    tied, weights = llama_logits(cli), load_file(EXAMPLE[1])
    save_file(weights | {"lm_head.weight": -weights["model.embed_tokens.weight"]}, EXAMPLE[1])
    np.testing.assert_allclose(llama_logits(cli), -tied, atol=1e-6)
