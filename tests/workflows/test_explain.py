"""Overflow, blame and reach."""

from pathlib import Path

import numpy as np
import pytest

from helpers import inputs, line_of, normal, outputs, recipe, relative_l2

TYPED = "path, precision"
TYPES = 'TYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}\nPRECISIONS = list(TYPES)'
LAYER_NORM = """
    x = model.input("x", "float32", (1, 4)).astype(TYPES[precision])
    centred = (x - x.mean(-1, keepdims=True)).astype("float32" if wide else TYPES[precision])
    square = centred * centred
    model.output("y", (centred / layers.sqrt(square.mean(-1, keepdims=True) + 1e-5)).astype("float32"))
"""


@pytest.mark.parametrize("rounding", ["fused", "strict"])
def test_an_overflowing_square_never_passes_and_is_named(cli, rounding):
    source = recipe(LAYER_NORM, head=TYPES, parameters=f"{TYPED}, wide=False")
    arguments = (*source, *inputs(x=[[300, -300, 300, -300]]), "-p", "fp16", "--rounding", rounding)
    where = f"recipe.py:{line_of('square =')}"
    for limits in ((), ("--atol", 1e9)):
        assert f"{where} overflows" in cli("check", *arguments, *limits, code=1).out
    assert "overflows" in cli("run", *arguments, "-o", "y.npy").err
    first = cli("explain", *arguments, "--json").json["layers"][0]
    assert (first["name"], first["line"], first["first_nonfinite"]) == ("input:multiply", line_of("square ="), True)
    assert first["overflow"]["peak"] == 90000 and where in cli("explain", *arguments).out
    np.testing.assert_allclose(outputs(cli, *arguments, "--set", "wide=true")["y"], [[1, -1, 1, -1]], atol=1e-3)


@pytest.mark.parametrize(
    "made", ["named(np.float32([0, -1e12])).astype(TYPES[precision])", "named(np.array([0, -1e12], TYPES[precision]))"]
)
@pytest.mark.filterwarnings("ignore:overflow")
def test_a_constant_that_does_not_fit_is_named_with_the_range(cli, made):
    body = f"""
        def named(values):
            layer = network.add_constant((2,), values)
            layer.name = "mask"
            return layers.Tensor(model, layer.get_output(0))
        x = model.input("x", "float32", (2,)).astype(TYPES[precision])
        model.output("y", layers.softmax(x + {made}).astype("float32"))
    """
    source = recipe(body, head=f"import ml_dtypes\n{TYPES}", parameters=TYPED)
    for _ in ("built", "cached"):
        assert "'mask'" in (error := cli("build", *source, "-p", "fp16").err) and "65504" in error
    assert "'mask'" in cli("check", *source, "-p", "fp16", "--atol", 0.01).out
    assert "warning" not in cli("build", *source, "-p", "bf16").err


CHAIN = """
    x = model.input("x", "float32", (16, 32)).raw
    plain = trt.MatrixOperation.NONE
    def constant(values):
        return network.add_constant(values.shape, values).get_output(0)
    for index in range(20):
        if precision == "int8":
            scale = constant(np.array(1 / 127 * (factor if index == bad else 1), np.float32))
            codes = network.add_quantize(x, scale, trt.int8).get_output(0)
            x = network.add_dequantize(codes, scale, trt.float32).get_output(0)
        product = network.add_matrix_multiply(x, plain, constant(weights[f"w{index}"]), plain)
        if named:
            product.name = f"layer{index}"
        x = network.add_activation(product.get_output(0), trt.ActivationType.TANH).get_output(0)
    x.name = "y"
    network.mark_output(x)
"""


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize(("bad", "factor"), [(0, 0.1), (13, 0.1), (19, 30)])
def test_a_planted_bad_scale_comes_first_among_twenty_layers(cli, named, bad, factor):
    weights = {f"w{index}": normal(32, 32, seed=index) / 4 for index in range(20)}
    source = recipe(CHAIN, parameters=f"{TYPED}, bad={bad}, factor={factor}, named={named}", **weights)
    layers = cli("explain", *source, "-p", "int8", *inputs(x=np.tanh(normal(16, 32))), "--json").json["layers"]
    assert len(layers) == 40 and layers[0]["local_error"] > 10 * layers[1]["local_error"]
    assert layers[0]["name"] == (f"layer{bad}" if named else f"(Unnamed Layer* {6 * bad + 4}) [Matrix Multiply]")
    assert (layers[0]["clipped_share"] > 0.5) == (factor < 1)
    assert (Path(layers[0]["file"]).name, layers[0]["line"]) == ("recipe.py", line_of("product = "))
    if 0 < bad < 19:
        accumulated = [layer["accumulated_error"] for layer in layers[1:]]
        assert min(accumulated) < 0.1 and max(accumulated) > 0.3


def test_on_the_linear_recipe_the_last_layer_has_the_error_that_check_gives(cli, linear):
    layers = cli("explain", *linear, "-p", "fp8", "--input", "inputs.npz", "--json").json["layers"]
    assert [layer["name"] for layer in layers] == ["product", "sum"]
    assert (layers[1]["local_error"], round(layers[1]["accumulated_error"], 4)) == (0, 0.0382)
    assert "baseline" in cli("explain", *linear, code=2).err


def test_a_layer_that_stays_wide_is_not_blamed_for_its_narrow_input(cli):
    source = recipe('model.output("y", (model.input("x", "float32", (8, 64)) * 3).mean(1))')
    narrow, wide = cli("explain", *source, "-p", "bf16", "--json").json["layers"]
    assert (narrow["name"], wide["name"], wide["local_error"]) == ("input:multiply", "input:mean", 0)
    assert narrow["local_error"] > 1e-3 < wide["accumulated_error"]


ANGLE = """
    narrow = TYPES[precision]
    angle = model.input("x", "float32", (32, 1)).astype(narrow) * np.float32(1e4 ** (-np.arange(16) / 16))
    wave = layers.Tensor(model, network.add_unary(angle.astype({through}).raw, trt.UnaryOperation.COS).get_output(0))
    model.output("y", (wave.astype(narrow) @ weights["w"]).astype("float32"))
"""


@pytest.mark.parametrize("through", ["narrow", "'float32'"])
def test_a_rounded_angle_comes_before_the_matmul_that_errs_more_itself(cli, through):
    source = recipe(ANGLE.format(through=through), head=TYPES, parameters=TYPED, w=normal(16, 8))
    data = inputs(x=np.arange(4000, 4032)[:, None])
    first = cli("explain", *source, "-p", "fp16", *data, "--json").json["layers"][0]
    assert first["line"] == line_of("angle = ") and first["local_error"] < 1e-3 and first["output_error"] > 0.05
    assert first["largest_magnitude"] == 4031 and first["fp16_headroom"] == pytest.approx(65504 / 4031)


LADDER = """
    x = model.input("x", "float32", (8, 32))
    for index in range({count}):
        x += layers.linear(layers.tanh(x), f"fc{{index}}") * (1 if index == 17 else 0.01)
    model.output("y", x)
"""


def ladder(count):
    weights = {f"fc{index}__weight": normal(32, 32, seed=index) / 6 for index in range(count)}
    return (*recipe(LADDER.format(count=count), **weights), *inputs(x=normal(8, 32)))


def test_what_reaches_the_outputs_is_their_error_with_that_layer_alone_narrow(cli):
    source = ladder(20)
    exact, layers = outputs(cli, *source)["y"], cli("explain", *source, "-p", "int4", "--json").json["layers"]
    assert layers[0]["name"] == "fc17" and not any(layer["output_error_estimated"] for layer in layers)
    for layer in (layers[0], layers[9]):
        alone = outputs(cli, *source, "-p", "int4", "--keep", "*", "--keep", f"{layer['name']}=int4")["y"]
        assert layer["output_error"] == pytest.approx(relative_l2(alone, exact), rel=1e-3)


def test_with_fewer_trials_than_layers_the_worst_is_still_measured_and_the_rest_are_marked(cli):
    source = (*ladder(120), "-p", "int4")
    first, *others = cli("explain", *source, "--trials", 24, "--json").json["layers"]
    assert (first["name"], first["output_error_estimated"]) == ("fc17", False)
    assert sum(layer["output_error_estimated"] for layer in others) > 90
    assert "More --trials" in cli("explain", *source, "--trials", 24).out
    assert cli("explain", *source, "--trials", 0, "--json").json["layers"][0]["output_error"] is None


MASKED = """
    narrow = TYPES[precision]
    x = model.input("x", "float32", (4, 8)).astype(narrow)
    mask = (model.input("hide", "float32", (4, 8)) * -1e9).astype(narrow)
    for _ in range(3):
        x = layers.softmax(x + mask) * 3 + x
    large = x * gain
    model.output("y", (large * 1e-3).astype("float32"))
"""


@pytest.mark.parametrize("gain", [1, 6e4])
def test_a_masks_overflow_is_called_harmless_once_and_a_real_one_comes_first(cli, gain):
    source = recipe(MASKED, head=TYPES, parameters=f"{TYPED}, gain={gain}")
    arguments = (*source, "-p", "fp16", *inputs(x=normal(4, 8), hide=np.tile(np.arange(8) > 5, (4, 1))))
    shown, layers = (
        cli("explain", *arguments, "--html", "r.html").out,
        cli("explain", *arguments, "--json").json["layers"],
    )
    assert shown.count("harmless") == 1 and shown.count(" overflows") == (gain > 1)
    assert sum(layer["harmless"] for layer in layers) == 3
    assert [layer["line"] for layer in layers if layer["first_nonfinite"]] == [line_of("large = ")] * (gain > 1)
    assert layers[0]["first_nonfinite"] == (gain > 1) == ("(overflows)" in Path("r.html").read_text())


def test_samples_are_pooled_and_errors_are_followed_on_the_worst(cli):
    source = recipe('model.output("y", model.input("x", "float32", (-1, 8)) * 100 * 0.5)')
    Path("samples").mkdir()
    for name, size in (("a", 1), ("b", 1e3), ("c", 2)):
        np.save(f"samples/{name}.npy", np.full((2, 8), size, np.float32))
    found = cli("explain", *source, "-p", "fp16", "--samples", "samples", "--json").json
    assert (found["samples"], found["worst_sample"]) == (3, "b.npy")
    assert (found["layers"][0]["largest_magnitude"], found["layers"][0]["first_nonfinite"]) == (1e5, True)
    assert "over 65504" in cli("explain", *source, "-p", "bf16", "--samples", "samples").out
