"""`calibrate --method fit`, and its file."""

import json
import textwrap
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import DATA, RECIPES, checkpoint, inputs, normal, onnx_model, outputs, recipe, relative_l2
from tensoracle_cli.ir.rounding import quantize
from tensoracle_cli.oracle.backend import Backend
from tensoracle_cli.quantization.calibration import gptq
from tensoracle_cli.quantization.calibration.statistics import HELD_OUT, Statistics
from tensoracle_cli.tensors.headers import open_tensors

FORMATS = ("int8", "int8row", "fp8", "fp8row", "int4", "nvfp4", "mxfp8")
FIT = ("--method", "fit", "-o", "fit.safetensors")
PAIR = """
    x = model.input("x", "float32", (-1, -1, 64))
    model.output("y", layers.concat([layers.linear(x, "a"), layers.linear(x, "b")], -1))
"""
WEIGHTS = {"a__weight": normal(32, 64) / 8, "b__weight": normal(16, 64) / 8}


def activations(*shape, seed=0):
    """Correlated channels, a few of them loud, as a transformer's are."""
    x = normal(*shape[:-1], 8, seed=seed) @ normal(8, shape[-1]) + 0.3 * normal(*shape, seed=seed)
    return x * np.where(np.arange(shape[-1]) % 29 == 3, np.float32(30), np.float32(1))


def error(cli, *arguments):
    (row,) = cli("check", *arguments, "--json").json["precisions"].values()
    return row["predicted"]["y"]["relative_l2_error"]


@pytest.fixture
def pair():
    inputs("unseen.npz", x=activations(2, 64, 64, seed=1))
    return (*recipe(PAIR, **WEIGHTS), *inputs(x=activations(8, 64, 64)))


def on_unseen(source, *more):
    return (*source[:-2], *more, "--input", "unseen.npz")


@pytest.mark.parametrize("format", FORMATS)
def test_fitting_beats_plain_rounding_on_other_data_under_every_float(cli, pair, format):
    checkpoint_before = Path(pair[1]).read_bytes()
    cli("calibrate", *pair, "-p", "int8", "-p", "fp8", "-p", "nvfp4", "-o", "plain.safetensors")
    layers = cli("calibrate", *pair, "-p", f"{format}-fp16", *FIT, "--json").json["layers"]
    plain = error(cli, *on_unseen(pair, "plain.safetensors"), "-p", format)
    for form in ("", "-fp16", "-bf16"):
        assert error(cli, *on_unseen(pair, "fit.safetensors"), "-p", format + form) < 0.9 * plain
    assert error(cli, *on_unseen(pair, "fit.safetensors"), "-p", format) == pytest.approx(
        np.mean([layer["fits"][format]["error"] for layer in layers]), rel=0.3
    )
    cli("build", *pair[:2], "fit.safetensors", "-p", f"{format}-fp16", "--shape", "x=2x8x64")
    assert Path(pair[1]).read_bytes() == checkpoint_before


def test_the_file_has_codes_at_their_own_width_and_is_the_same_each_time(cli, pair):
    formats = ("-p", "int8", "-p", "fp8", "-p", "int4", "-p", "nvfp4")
    cli("calibrate", *pair, *formats, *FIT)
    first, file = Path("fit.safetensors").read_bytes(), open_tensors(Path("fit.safetensors"))
    stored = {name: (each.dtype, each.shape) for name, each in file.tensors.items()}
    assert [stored[f"{name}.a.weight_codes"] for name in formats[1::2]] == [
        ("int8", (32, 64)),
        ("float8_e4m3fn", (32, 64)),
        *[("uint8", (32, 32))] * 2,
    ]
    assert stored["int8.a.input_factors"] == ("float16", (64,))
    assert json.loads(file.metadata["tensoracle.scales"])["format"] == 2
    cli("calibrate", *pair, *formats, *FIT)
    assert Path("fit.safetensors").read_bytes() == first
    cli("calibrate", *pair, "-o", "fit.safetensors")
    assert json.loads(open_tensors(Path("fit.safetensors")).metadata["tensoracle.scales"])["format"] == 1


def test_the_engines_arithmetic_is_the_files(cli, pair):
    cli("calibrate", *pair, "-p", "int8", *FIT)
    stored = {name: each.load() for name, each in open_tensors(Path("fit.safetensors")).tensors.items()}
    factors, scale, codes, steps = (
        stored[f"int8.b.{kind}"] for kind in ("input_factors", "input_scale", "weight_codes", "code_scales")
    )
    x = np.rint((np.load("unseen.npz")["x"] * factors / scale).clip(-128, 127)) * scale
    found = outputs(cli, *on_unseen(pair, "fit.safetensors"), "-p", "int8")["y"][..., 32:]
    assert relative_l2(found, x @ (codes * steps).T) < 1e-5


@pytest.mark.parametrize("changed", ["a__weight", "b__bias"])
def test_with_other_weights_it_is_an_error(cli, changed):
    weights = WEIGHTS | {"b__bias": normal(16)}
    source = (*recipe(PAIR, **weights), *inputs(x=activations(2, 64, 64)))
    cli("calibrate", *source, "-p", "int4", *FIT)
    recipe(PAIR, **weights | {changed: weights[changed] * 1.01})
    assert "fitted to other weights" in cli("check", *source, "fit.safetensors", "-p", "int4", code=2).err
    cli("check", *source, "fit.safetensors", "-p", "fp16")
    recipe(PAIR.replace('"b")', '"b") * 2'), **weights | {"a__weight": -weights["a__weight"]})
    assert "fitted to other weights" in cli("check", *source, "fit.safetensors", "-p", "int4", code=2).err


def test_a_fit_serves_both_forms_of_the_llama_recipe_and_leaves_a_tied_embedding_alone(cli):
    cli("example", "llama", ".")
    source, data, whole = ("recipe.py", "weights.safetensors"), ("-i", "inputs.npz"), ("--set", "all_positions=true")
    logits = outputs(cli, *source, *data, *whole)["logits"]
    np.testing.assert_allclose(logits[:, -1], outputs(cli, *source, *data)["next_token_logits"], atol=1e-5)
    cli("calibrate", *source, *data, *whole, "-p", "int8row", *FIT)
    assert "another network" in cli("run", *source, "fit.safetensors", *data, "-p", "int8row", "-o", "y.npy").err
    assert relative_l2(np.load("y.npy"), logits[:, -1]) < 0.05
    held = outputs(cli, *source, "fit.safetensors", *data, *whole, "-p", "int8row", "--keep", "*proj", "--keep", "lm_*")
    np.testing.assert_array_equal(held["logits"], logits)


def test_a_recipe_does_not_see_the_file(cli):
    source = (
        *recipe(f"assert len(weights) == 2\n{textwrap.dedent(PAIR)}", **WEIGHTS),
        *inputs(x=activations(2, 64, 64)),
    )
    cli("calibrate", *source, *FIT)
    assert error(cli, *source, "fit.safetensors", "-p", "int8") < 0.05


def test_one_matrix_in_two_layers_is_fitted_for_each(cli):
    text = "g (float[n, 64] x) => (float[n, 64] y) { a = MatMul(x, w) r = Relu(a) y = Gemm<transB = 1>(r, w) }"
    source = (onnx_model(text, w=normal(64, 64) / 8), *inputs(x=activations(512, 64)))
    cli("calibrate", *source, "-o", "plain.safetensors")
    cli("calibrate", *source, *FIT)
    assert error(cli, *source, "fit.safetensors", "-p", "int8") < 0.6 * error(
        cli, *source, "plain.safetensors", "-p", "int8"
    )


def test_a_layer_that_is_held_reads_the_input_as_it_is_and_later_scales_replace_a_fit(cli, pair):
    cli("calibrate", *pair, "-o", "plain.safetensors")
    cli("calibrate", *pair, *FIT)
    exact, source = outputs(cli, *pair)["y"], (*pair, "-p", "int8-fp16")
    held = outputs(cli, *source, "fit.safetensors", "--keep", "b")["y"]
    np.testing.assert_array_equal(held[..., 32:].astype(np.float16), exact[..., 32:].astype(np.float16))
    for files in (("fit.safetensors", "plain.safetensors"), ("plain.safetensors", "fit.safetensors")):
        assert error(cli, *source, *files) == error(cli, *source, files[-1])
    layers = cli("calibrate", *pair, "--keep", "b", *FIT, "--json").json["layers"]
    assert [list(layer["fits"]) for layer in layers] == [["int8", "fp8"], []]
    assert error(cli, *source, "fit.safetensors") < 0.05


@pytest.mark.parametrize("method", ["fit", "max"])
@pytest.mark.parametrize("shape", ["0, 0, 64", "-1, 64"])
def test_padding_is_left_out(cli, method, shape):
    body = f"""
        x, _ = model.input("x", "float32", (4, 64, 64)), model.input("mask", "int32", (4, 64))
        model.output("y", layers.linear(x.reshape({shape}), "a"))
    """
    source, mask, files = recipe(body, **WEIGHTS), np.tile(np.arange(64) < 40, (4, 1)), []
    for padding in (0, 1e4):
        data = inputs(x=np.where(mask[..., None], activations(4, 64, 64), padding), mask=mask)
        cli("calibrate", *source, *data, "--method", method, "--mask", "mask", "-o", "s.safetensors")
        files.append(Path("s.safetensors").read_bytes())
    assert files[0] == files[1]
    assert "not an input" in cli("calibrate", *source, *data, "--mask", "m", *FIT, code=2).err
    assert "leave nothing out" in cli("calibrate", *source, *data, "--mask", "x", *FIT, code=2).err


@pytest.mark.parametrize(
    "x", [activations(1, 1, 64), activations(1, 40, 64), np.zeros((1, 40, 64)), np.ones((1, 0, 64))]
)
@pytest.mark.filterwarnings("error")
def test_too_little_data_is_a_warning(cli, pair, x):
    formats = [word for format in FORMATS for word in ("-p", format)]
    assert "fewer rows than" in cli("calibrate", *pair[:2], *inputs(x=x), *formats, *FIT).err
    assert error(cli, *on_unseen(pair, "fit.safetensors"), "-p", "int8row") < 0.05


def test_a_stored_scale_is_not_smoothed_from_fewer_rows_than_channels(cli, pair):
    found = cli(
        "calibrate", *pair[:2], *inputs(x=activations(1, 60, 64)), "-p", "int8", "-p", "int8row", *FIT, "--json"
    )
    assert [fit["exponent"] is None for fit in found.json["layers"][0]["fits"].values()] == [True, False]


def test_a_layer_that_fitting_makes_worse_keeps_its_plain_rounding(cli, pair):
    layers = cli("calibrate", *pair[:2], *inputs(x=normal(1, 70, 64)), "-p", "fp8", *FIT, "--json").json["layers"]
    fits = [layer["fits"]["fp8"] for layer in layers]
    assert all(fit["error"] <= fit["plain_error"] for fit in fits) and not all(fit["compensated"] for fit in fits)


def test_convolutions_are_fitted_and_grouped_ones_get_a_scale(cli):
    body = (
        'model.output("y", layers.conv(layers.conv(model.input("x", "float32", (4, 16, 12, 12)), "a", stride=2), "b"))'
    )
    source = recipe(body, a__weight=normal(32, 16, 3, 3) / 12, b__weight=normal(32, 16, 3, 3) / 12)
    source = (*source, *inputs(x=normal(4, 1, 12, 12) + normal(4, 16, 12, 12) / 9))
    first, second = cli("calibrate", *source, "-p", "fp8row", *FIT, "--json").json["layers"]
    assert first["fits"]["fp8row"]["error"] < 0.8 * first["fits"]["fp8row"]["plain_error"] and not second["fits"]
    row = cli("check", *source, "fit.safetensors", "-p", "fp8row-fp16", "--max-rel-l2", 0.06, "--json").json
    assert row["precisions"]["fp8row-fp16"]["quantized_share"] == 1


def test_layers_that_take_turns_in_memory_get_the_same_file(cli, monkeypatch):
    cli("example", "bert", ".")
    source = ("recipe.py", "weights.safetensors", "-i", "inputs.npz", *FIT)
    cli("calibrate", *source)
    whole = Path("fit.safetensors").read_bytes()
    cli("cache", "prune", "--all")
    monkeypatch.setattr(Backend, "statistics_bytes", 200_000)
    cli("calibrate", *source)
    assert Path("fit.safetensors").read_bytes() == whole


def test_what_cannot_be_fitted_is_refused(cli, linear):
    assert "places its own types" in cli("calibrate", *linear, "-i", "inputs.npz", *FIT, code=2).err
    assert "no codes to fit" in cli("calibrate", *linear, "-i", "inputs.npz", "-p", "fp16", *FIT, code=2).err
    assert "--method fit" in cli("calibrate", *linear, "-i", "inputs.npz", "-p", "int4", *FIT[2:], code=2).err


@pytest.mark.parametrize("kind", ["weight_codes", "code_scales", "input_factors", "input_scale"])
def test_a_damaged_entry_is_named(cli, pair, kind):
    from safetensors.numpy import save_file

    cli("calibrate", *pair, "-p", "int8", *FIT)
    file = open_tensors(Path("fit.safetensors"))
    arrays = {name: each.load().astype(each.storage) for name, each in file.tensors.items()}
    save_file(arrays | {f"int8.a.{kind}": -np.ones(3, np.float32)}, "fit.safetensors", file.metadata)
    assert f"int8.a.{kind}" in cli("check", *pair, "fit.safetensors", "-p", "int8", code=2).err


@given(st.integers(0, 999), st.sampled_from([3, 64, 150, 300]), st.sampled_from(["int4", "int8", "float8_e4m3fn"]))
def test_the_codes_are_those_of_gptq_as_its_paper_gives_it(seed, depth, dtype):
    weights, x = normal(3, depth, seed=seed).astype(np.float64), activations(40, depth, seed=seed).astype(np.float64)
    hessian, steps = gptq.damped(x.T @ x), np.full((3, 1), 0.3)
    order = np.argsort(-np.diag(hessian), kind="stable")
    left, inverse, expected = weights[:, order], np.linalg.inv(hessian[np.ix_(order, order)]), np.empty((3, depth))
    for k in range(depth):
        expected[:, order[k]] = codes = quantize(left[:, k] / 0.3, dtype)
        left -= np.outer((left[:, k] - codes * np.float64(0.3)) / inverse[k, k], inverse[k])
        inverse = inverse - np.outer(inverse[:, k], inverse[k]) / inverse[k, k]
    assert np.mean(gptq.compensated_codes(weights, steps, *gptq.factored(hessian), dtype) == expected) > 0.99


@given(st.lists(st.integers(0, 1500), min_size=1, max_size=5))
def test_each_row_is_held_out_or_summed_however_the_batches_fall(sizes):
    x, seen = normal(sum(sizes), 4), Statistics(4)
    for batch in np.split(x, np.cumsum(sizes[:-1])):
        seen.add(batch)
    assert len(seen.held_out) <= HELD_OUT and seen.count == len(x)
    np.testing.assert_allclose(seen.hessian + seen.held_out.T @ seen.held_out, x.T @ x, atol=1e-2)


@pytest.mark.models
def test_fitted_minilm_is_ahead_of_model_optimizer(cli):
    """A small case of benchmarks/accuracy.py. Model Optimizer's SmoothQuant errs by 0.276 on these sentences."""
    source, prose = (
        (RECIPES / "bert.py", checkpoint("sentence-transformers/all-MiniLM-L6-v2")),
        "minilm-prose-calibration",
    )
    cli(
        "calibrate",
        *source,
        *inputs(**{k: v[:12] for k, v in np.load(DATA / f"{prose}.npz").items()}),
        "-p",
        "int8",
        *FIT,
    )
    found = cli("check", *source, "fit.safetensors", "-i", DATA / "minilm-inputs.npz", "-p", "int8-fp16", "--json").json
    assert found["precisions"]["int8-fp16"]["predicted"]["embedding"]["relative_l2_error"] < 0.125
