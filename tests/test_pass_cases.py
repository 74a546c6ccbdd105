"""Networks that a pass can get wrong, each with its right result."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import random_graphs
from helpers import inputs, normal, onnx_model, outputs, recipe, relative_l2, save_weights
from tensoracle_cli.network.definition import Network

DENSE = 'model.output("y", layers.linear(model.input("x", "float32", (4, {})), "fc"))'


def placed(cli, *arguments):
    return {layer["name"]: layer for layer in cli("inspect", *arguments, "--json").json["layers"]}


def row_of(cli, *arguments, code=0):
    (row,) = cli("check", *arguments, "--json", code=code).json["precisions"].values()
    return row


def error_of(cli, *arguments):
    return row_of(cli, *arguments)["predicted"]["y"]["relative_l2_error"]


def calibrated(cli, source, data):
    cli("calibrate", *source, *data, "-o", "scales.safetensors")
    return *source, "scales.safetensors"


def test_a_convolution_that_was_added_before_its_input_is_quantized_with_it(cli):
    body = 'model.output("y", late(model.input("x", "float32", (2, 32))))'
    source = recipe(body, head=random_graphs.HEAD, point=normal(32, 32, 1, 1))
    key = cli("build", *calibrated(cli, source, inputs(x=normal(2, 32))), "-p", "fp8", "--json").json["key"]
    assert all(count in cli("inspect", key).out for count in ("2 convolution", "4 dequantize"))


RANDOM = 'model.output("y", model.input("x", "float32", (4, 64)) @ np.random.randn(64, 64))'


def test_a_recipe_with_unseeded_weights_is_judged_against_itself(cli):
    assert 1e-4 < error_of(cli, *recipe(RANDOM), "-p", "fp16") < 1e-3


def test_a_recipe_that_gives_each_precision_other_weights_is_not_judged(cli):
    body = 'x = model.input("x", "float32", (4,)).astype(precision) * np.random.randn(4)\n'
    source = recipe(body + 'model.output("y", x.astype("fp32"))', parameters="path, precision")
    assert "not repeatable" in cli("check", *source, "-p", "fp16", code=2).err


@pytest.mark.parametrize(
    "command", [("check",), ("explain", "-p", "int4"), ("tune", "-p", "int4", "--max-rel-l2", 0.07, "-o", "p.toml")]
)
def test_a_command_makes_one_network_however_many_precisions_or_guesses(cli, monkeypatch, command):
    cli("example", "bert", ".")
    made, make = [], Network.__init__
    monkeypatch.setattr(Network, "__init__", lambda *given: made.append(make(*given)))
    report = cli(*command, "recipe.py", "weights.safetensors", "--input", "inputs.npz", "--json").json
    assert len(made) == 1 and report.get("trials", 9) > 5


def test_dequantized_uint8_is_refused_by_the_layers_name(cli):
    body = """
        layer = network.add_dequantize(model.input("x", "uint8", (4,)).raw, model.constant(0.5).raw, trt.float32)
        layer.name = "pixels"
        model.output("y", layers.Tensor(model, layer.get_output(0)))
    """
    for parameters in ("path", "path, precision"):
        for command in ("build", "check", "inspect"):
            assert "'pixels' dequantizes uint8" in cli(command, *recipe(body, parameters=parameters), code=3).err


@pytest.mark.parametrize("precision", ["int4", "int4-fp16", "int8-fp16", "fp8"])
@pytest.mark.parametrize(("width", "depth"), [(1, 64), (1, 16), (1, 128), (2, 64)])
def test_a_product_with_a_single_scale_builds(cli, precision, width, depth):
    body = f"""
        x = model.input("x", "float32", (4, {depth}))
        model.output("y", layers.linear(x, "fc")), model.output("z", layers.linear(x, "other"))
    """
    data = inputs(x=normal(4, depth))
    source = calibrated(cli, recipe(body, fc__weight=normal(width, depth), other__weight=normal(16, depth)), data)
    assert error_of(cli, *source, *data, "-p", precision) < 0.3
    cli("build", *source, "-p", precision, "--sm", 89)


def test_one_precisions_failure_hides_no_other(cli):
    source = recipe(DENSE.format(16), fc__weight=np.eye(16), int8__fc__input_scale=[0])
    result = cli("check", *source, "--atol", 1, "--junit", "report.xml", "--json", code=2)
    statuses = [row["status"] for row in result.json["precisions"].values()]
    assert statuses == ["reported", "passed", "passed", "error", "skipped", "passed"]
    assert result.json["passed"] is False and "int8.fc.input_scale" in result.json["error"]["message"]
    assert 'errors="1"' in Path("report.xml").read_text()
    shown = cli("check", *source, "--atol", 1, code=2)
    assert "int8: not judged" in shown.out and "Passed" not in shown.out and "error: the scale" in shown.err


TWO_PRODUCTS = """
    x = model.input("x", "float32", (4, 32))
    model.output("y", einsum(layers.linear(x, "fc"), "rk,nk->rn", 32, 32))
"""


def test_an_einsum_is_quantized_or_stays_wide_for_want_of_a_scale(cli):
    source, data = recipe(TWO_PRODUCTS, head=random_graphs.HEAD, fc__weight=normal(32, 32)), inputs(x=normal(4, 32))
    arguments = (*calibrated(cli, source, data), *data, "-p", "fp8")
    both = row_of(cli, *arguments)
    assert (both["narrow_share"], both["notes"]) == (1, [])
    save_weights("scales.safetensors", {k: v for k, v in load_file("scales.safetensors").items() if "einsum" not in k})
    one = row_of(cli, *arguments)
    assert one["narrow_share"] == one["quantized_share"] == 0.5 and "einsum" in one["notes"][0]
    assert one["predicted"]["y"]["relative_l2_error"] < 0.85 * both["predicted"]["y"]["relative_l2_error"]


@pytest.mark.parametrize(
    ("equation", "x", "w", "quantized"),
    [
        ("...k,kn->...n", (2, 3, 32), (32, 16), True),
        ("ak,nk", (3, 32), (16, 32), True),
        ("bkt,nk->bnt", (2, 32, 3), (16, 32), True),
        ("bshd,hdm->bsm", (2, 3, 4, 8), (4, 8, 16), True),
        ("bsm,mhd->bhsd", (2, 3, 32), (32, 4, 8), True),
        ("bhk,hkn->bhn", (2, 3, 32), (3, 32, 16), False),
        ("abk,kn->an", (2, 3, 32), (32, 16), False),
    ],
)
def test_an_einsum_of_any_layout_keeps_its_meaning(cli, equation, x, w, quantized):
    body = f"""
        operands = [model.input("x", "float32", {x}).raw, model.constant(weights["w"]).raw]
        layer = network.add_einsum(operands, "{equation}")
        model.output("y", layers.Tensor(model, layer.get_output(0)))
    """
    source, data = recipe(body, w=normal(*w)), inputs(x=normal(*x))
    if not quantized:
        assert "no layer of this network can be int4" in cli("build", *source, "-p", "int4", code=2).err
        return
    for precision in ("int8-fp16", "int4", "lut4"):
        arguments = (*calibrated(cli, source, data), "-p", precision)
        assert (
            1e-3 < relative_l2(outputs(cli, *arguments, *data)["y"], np.einsum(equation, normal(*x), normal(*w))) < 0.15
        )
        cli("build", *arguments, "--sm", 89)


def test_a_product_in_a_loop_counts_as_often_as_it_runs(cli):
    body = 'x = layers.linear(model.input("x", "float32", (4, 32)), "fc")\nmodel.output("y", looped(x, x, 9))'
    source = recipe(body, head=random_graphs.HEAD, fc__weight=normal(32, 32) / 6)
    assert row_of(cli, *source, "-p", "int4")["narrow_share"] == pytest.approx(0.1)


ANGLES = """
    def unary(name, x):
        return layers.Tensor(model, network.add_unary(x.raw, getattr(trt.UnaryOperation, name)).get_output(0))
    position = model.input("x", "{dtype}", (32, 1)).astype("float32")
    frequencies = 1e4 ** (-np.arange(16)[None] / 16)
    model.output("y", layers.linear({result}, "fc"))
"""


@pytest.mark.parametrize(("precision", "limit"), [("fp16", 3e-3), ("bf16", 3e-2), ("int8-fp16", 3e-2)])
@pytest.mark.parametrize("dtype", ["int32", "float32"])
@pytest.mark.parametrize(
    "result",
    [
        'unary("COS", position @ frequencies)',
        'unary("SIN", (layers.relu(position + 1) * 0.7 * frequencies).transpose(1, 0).transpose(1, 0) + 1)',
        '(angle := position * frequencies) - unary("FLOOR", angle)',
        '(position * frequencies).astype("int32").astype("float32") - 1000',
    ],
)
def test_what_feeds_an_angle_or_a_step_keeps_its_digits(cli, precision, limit, dtype, result):
    source = recipe(ANGLES.format(dtype=dtype, result=result), fc__weight=normal(16, 16))
    data = inputs(x=np.arange(4000, 4032)[:, None])
    arguments = (*calibrated(cli, source, data), "-p", precision)
    assert error_of(cli, *arguments, *data) < limit
    assert placed(cli, *arguments)["fc"]["precision"] == precision


def test_a_rounding_at_the_end_does_not_keep_a_whole_network_wide(cli):
    text = """g (float[4,16] x) => (float[4,16] y) {
        [first] a = MatMul(x, w)  b = Relu(a)  [last] c = MatMul(b, w)  [step] y = Round(c)
    }"""
    layers = placed(cli, onnx_model(text, w=normal(16, 16)), "-p", "fp16")
    assert (layers["first"]["precision"], layers["last"]["precision"]) == ("fp16", "fp32")
    assert "feeds 'step'" in layers["last"]["note"]


def test_a_dead_layer_does_not_spoil_a_narrow_build(cli):
    body = 'x = model.input("x", "float32", (4,))\ny = layers.relu(x)\nunused = y + x\nmodel.output("y", y)'
    cli("build", *recipe(body), "-p", "fp16")


@pytest.mark.parametrize("floats", ["fp16", "bf16"])
@pytest.mark.parametrize("format", ["int8", "fp8", "int4", "int8row", "fp8row"])
@pytest.mark.parametrize("example", ["bert", "llama"])
def test_a_narrow_form_errs_as_its_format_does_and_builds(cli, example, format, floats):
    cli("example", example, ".")
    data, precision = ("--input", "inputs.npz"), f"{format}-{floats}"
    source = calibrated(cli, ("recipe.py", "weights.safetensors"), data)
    rows = cli("check", *source, *data, "-p", format, "-p", precision, "--json").json["precisions"]
    bare, narrow = (max(each["relative_l2_error"] for each in row["predicted"].values()) for row in rows.values())
    assert 0.6 * bare < narrow < 1.6 * bare
    if floats == "fp16":
        assert cli("build", *source, "-p", precision, "--sm", 89, "--json").json["precision"] == precision


def test_channels_of_very_different_sizes_survive_one_narrow_scale(cli):
    sizes = np.float32([0, *10.0 ** np.linspace(-4, 2, 15)])
    data = inputs(x=normal(4, 64))
    source = calibrated(cli, recipe(DENSE.format(64), fc__weight=normal(16, 64) * sizes[:, None]), data)
    found = outputs(cli, *source, *data, "-p", "int8-fp16")["y"]
    assert not found[:, 0].any()
    assert relative_l2(found[:, 1:] / sizes[1:], (normal(4, 64) @ normal(16, 64).T)[:, 1:]) < 0.02


def test_a_product_whose_scale_does_not_fit_stays_in_the_float(cli):
    source = recipe(TWO_PRODUCTS, head=random_graphs.HEAD, fc__weight=normal(32, 32) * 100)
    arguments = (*calibrated(cli, source, inputs(x=normal(4, 32) * 1e-4)), "-p", "int8-fp16")
    layer = placed(cli, *arguments)["fc"]
    assert layer["precision"] == "fp16" and "does not fit fp16" in layer["note"]


def test_a_narrow_form_stands_wherever_a_precision_does(cli):
    cli("example", "bert", ".")
    source, data = ("recipe.py", "weights.safetensors"), ("--input", "inputs.npz")
    cli("calibrate", *source, *data, "-p", "int8-fp16", "-p", "int8-bf16", "-o", "scales.safetensors")
    source = (*source, "scales.safetensors")
    Path("limits.toml").write_text("[precision.int8-fp16]\nmax_rel_l2 = 0.012")
    assert cli("check", *source, *data, "--limits", "limits.toml", "--json", code=1).json["precisions"]["int8-fp16"]
    tuned = cli(
        "tune", *source, *data, "-p", "int8-fp16", "--limits", "limits.toml", "-o", "policy.toml", "--json"
    ).json
    assert tuned["kept"] and tuned["kept_in"] == "fp16"
    cli("check", *source, *data, "-p", "int8-fp16", "--limits", "limits.toml", "--policy", "policy.toml")
    layers = placed(cli, *source, "-p", "fp16", "--keep", "*.query=int4-bf16", "--keep", "*.key=int8-fp16")
    assert [layers[f"encoder.layer.0.attention.self.{name}"]["precision"] for name in ("query", "key", "value")] == [
        "int4-bf16",
        "int8-fp16",
        "fp16",
    ]
    worst = cli("explain", *source, *data, "-p", "int8-fp16", "--json").json["layers"][0]
    assert worst["kind"] == "matrix multiply" and 5e-3 < worst["local_error"] < 3e-2


def test_a_bare_format_names_its_fast_form_on_a_miss_and_on_a_hit(cli, linear):
    assert "fast form" not in cli("build", *linear, "-p", "int8").err  # This recipe has no such form.
    source = recipe(DENSE.format(16), fc__weight=np.eye(16))
    for _ in ("miss", "hit"):
        assert "the fast form is int4-fp16" in cli("build", *source, "-p", "int4").err
    assert "fast form" not in cli("build", *source, "-p", "int4-fp16").err


def test_a_recipes_own_names_come_first(cli):
    body = 'print(precision); model.output("y", model.input("x", "float32", (2,)) * 2)'
    source = recipe(body, head='PRECISIONS = ["fp32", "int8-fp16"]', parameters="path, precision")
    assert "int8-fp16" in cli("build", *source, "-p", "int8-fp16").err
    assert "has no precision 'fp8-fp16'" in cli("build", *source, "-p", "fp8-fp16", code=2).err
