"""Checkpoints and ONNX files from Model Optimizer, compressed-tensors, GPTQ and AWQ, as those libraries write them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from helpers import inputs, normal
from helpers.checkpoints import needs_hub
from helpers.quantized import LLAMA, PRECISIONS, expected
from tensoracle_cli import load_weights


@pytest.fixture
def ids(made):
    return inputs(input_ids=np.load(made / "inputs.npz")["input_ids"])


def checked(cli, made, *arguments, code=0):
    sizes = ("--shape", "*=16x48")
    return cli("check", *arguments, *sizes, "--original", made / "original", "--json", code=code)


def error_of(result, precision):
    return result.json["precisions"][precision]["predicted"]["logits"]["relative_l2_error"]


@pytest.mark.parametrize("name", PRECISIONS)
def test_decoded_weights_are_the_librarys_own(made, name):
    weights = load_weights(made / name)
    tolerance = 3e-3 if name.startswith(("gptq", "compressed-nvfp4")) else 1e-6  # Those libraries decode in 16 bits.
    for layer, probes in expected(made, name)["weights"].items():
        values = np.float64(weights.floats(f"{layer}.weight"))
        found = (values @ np.cos(np.arange(values.shape[1])))[::9]
        assert np.linalg.norm(found - probes) <= tolerance * np.linalg.norm(probes), layer


@pytest.mark.parametrize("name", PRECISIONS)
def test_as_a_recipes_weights_it_builds_at_its_own_precision_and_errs_as_its_library_does(cli, made, ids, name):
    recipe, *settings = LLAMA
    built = cli("build", recipe, made / name, *settings, "--shape", "*=1x16", "--sm", 120, "--json")
    assert built.json["precision"] == PRECISIONS[name]
    (own,) = PRECISIONS[name].split("-")[:-1] or ["fp32"]  # The libraries simulate in fp32.
    if (theirs := expected(made, name)["error"]) and name != "compressed-fp8-block":
        pytest.importorskip("torch", reason="the original needs the extra [hub]")
        found = checked(cli, made, recipe, made / name, *settings, *ids, "-p", own)
        assert error_of(found, own) == pytest.approx(theirs, rel=0.15)


@needs_hub
@pytest.mark.parametrize("name", ["modelopt-fp8", "modelopt-awq", "compressed-w8a8", "gptq"])
def test_as_the_model_it_errs_as_its_library_does(cli, made, name):
    found = checked(cli, made, made / name, "--input", made / "inputs.npz")
    assert error_of(found, PRECISIONS[name]) == pytest.approx(expected(made, name)["error"], rel=0.15)
    assert found.json["precisions"][PRECISIONS[name]]["quantized_share"] > 0.9


@needs_hub
@pytest.mark.parametrize("format", ["fp8", "int8"])
def test_a_file_of_ranges_serves_as_scales(cli, made, ids, format):
    name = f"modelopt-{format}-amax"
    found = checked(
        cli, made, LLAMA[0], made / "original", made / name / "amax.safetensors", *LLAMA[1:], *ids, "-p", format
    )
    assert error_of(found, format) == pytest.approx(expected(made, name)["error"], rel=0.15)


@needs_hub
def test_a_limit_on_rounded_weights_needs_another_reference(cli, made, ids):
    command = ("check", LLAMA[0], made / "modelopt-fp8", *LLAMA[1:], *ids, "--shape", "*=16x48", "-p", "fp8")
    limit = ("--max-rel-l2", 0.9 * expected(made, "modelopt-fp8")["error"])
    assert "--original" in cli(*command, *limit, code=2).err
    cli(*command, *limit, "--original", made / "original", code=1)
    assert "not counted" in cli(*command, *limit, "--original", "self").out
    assert "quantized too" in cli(*command, *limit, "--original", made / "gptq", code=2).err


def test_an_excluded_layer_stays_wide_and_what_is_not_applied_is_named(cli, made):
    found = cli("inspect", LLAMA[0], made / "modelopt-fp8-kv", "-p", "fp8", "--json")
    precisions = {layer["name"]: layer["precision"] for layer in found.json["layers"]}
    assert (precisions["lm_head"], precisions["model.layers.0.mlp.up_proj"]) == ("fp32", "fp8")
    assert "KV cache" in found.err and "k_scale" in found.err
    assert "zero points" in cli("build", LLAMA[0], made / "awq", "--shape", "*=1x16").err


def without(text):
    def damage(folder):
        for file in Path(folder).glob("*.safetensors"):
            content = file.read_bytes()
            assert text.encode() in content
            file.write_bytes(content.replace(text.encode(), b"x" * len(text), 1))

    return damage


def described_as(old, new):
    def damage(folder):
        for file in Path(folder).glob("*.json"):
            file.write_text(json.dumps(json.loads(file.read_text())).replace(old, new))

    return damage


def undescribed(folder):
    for file in Path(folder).glob("*quant*.json"):
        file.unlink()
    config = json.loads(Path(folder, "config.json").read_text())
    del config["quantization_config"]
    Path(folder, "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("gptq", without("scales")),
        ("gptq", undescribed),
        ("gptq", described_as('"quant_method": "gptq"', '"quant_method": "other"')),
        ("awq", without("qzeros")),
        ("compressed-w4a16", without("weight_scale")),
        ("compressed-w4a16", undescribed),
        ("modelopt-fp8", without("weight_scale")),
        ("modelopt-nvfp4", without("weight_scale_2")),
        ("modelopt-awq", undescribed),
    ],
)
def test_a_damaged_or_half_described_checkpoint_is_one_error(cli, made, name, damage):
    shutil.copytree(made / name, "copy")
    damage("copy")
    result = cli("build", LLAMA[0], "copy", "--shape", "*=1x16", "--sm", 120, code=None)
    assert result.code in (2, 3) and result.err.count("error:") == 1, result


@pytest.mark.parametrize("format", ["int8", "fp8"])
def test_a_files_own_scales_go_through_our_passes(cli, made, format):
    model, original = (made / f"onnx-{format}" / name for name in ("model.onnx", "original.onnx"))
    assert cli("calibrate", model, "--method", "stored", "-o", "scales.safetensors", "--json").json["batches"] == 0
    assert sum(name.endswith("input_scale") for name in load_file("scales.safetensors")) == 2
    data = (*inputs(x=normal(4, 16, 64)), "--original", original, "--json")
    written = cli("check", model, "-p", format, *data).json["precisions"][format]
    ours = cli("check", model, "scales.safetensors", "-p", f"{format}-fp16", *data).json["precisions"][f"{format}-fp16"]
    errors = [row["predicted"]["y"]["relative_l2_error"] for row in (ours, written)]
    assert errors[0] == pytest.approx(errors[1], rel=0.1) and ours["quantized_share"] == pytest.approx(2 / 3)
    assert "no matmul" in cli("calibrate", original, "--method", "stored", "-o", "no.safetensors", code=2).err


def test_optimize_tries_the_file_as_written_and_with_its_own_scales(cli, made):
    Path("batches").mkdir()
    for seed in range(6):
        np.savez(f"batches/{seed}.npz", x=normal(4, 16, 64, seed=seed))
    folder = made / "onnx-int8"
    search = ("--samples", "batches", "--max-rel-l2", 0.1, "-p", "int8-fp16", "--sm", 89, "-o", "best", "--json")
    found = cli("optimize", folder / "model.onnx", "--original", folder / "original.onnx", *search).json
    tried = {each["precision"]: each for each in found["candidates"]}
    assert tried["int8"]["as_written"] and tried["int8"]["status"] in ("passed", "chosen")
    assert tried["int8-fp16"]["status"] in ("passed", "chosen") and not tried["int8-fp16"]["fitted"]
    assert "the original" in cli("check", "best", "--samples", "batches").out
