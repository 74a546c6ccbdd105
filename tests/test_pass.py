"""The precision pass, on recipes that write plain fp32."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from helpers import inputs, normal, onnx_model, outputs, recipe, relative_l2, save_weights
from tensoracle_cli.engine.target import Target
from tensoracle_cli.quantization.formats import lut

DENSE = 'model.output("y", layers.linear(model.input("x", "float32", (4, {})), "fc"))'


def placed(cli, *arguments):
    return {layer["name"]: layer for layer in cli("inspect", *arguments, "--json").json["layers"]}


def test_a_layer_norm_written_out_keeps_its_statistics_wide(cli):
    body = """
        x = model.input("x", "float32", (1, 4))
        centred = x - x.mean(-1, keepdims=True)
        model.output("y", layers.relu(centred / layers.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5) + 2))
    """
    arguments = (*recipe(body), "-p", "fp16")
    np.testing.assert_allclose(
        outputs(cli, *arguments, *inputs(x=[[300, -300, 300, -300]]))["y"], [[3, 1, 3, 1]], atol=1e-3
    )
    layers = placed(cli, *arguments)
    assert [name for name, layer in layers.items() if layer["precision"] == "fp16"] == [
        "input:subtract",
        "input:add2",
        "input:relu",
    ]
    assert layers["input:multiply"]["note"] == "a square can overflow"


def test_a_constant_that_does_not_fit_is_named_and_stays_wide(cli):
    body = """
        mask = network.add_constant((2,), np.float32([0, -1e12]))
        mask.name = "mask"
        masked = model.input("x", "float32", (2,)) * 3 + layers.Tensor(model, mask.get_output(0))
        model.output("masked", masked * 2)
        model.output("y", layers.softmax(masked) * 2)
    """
    arguments = ("run", *recipe(body), *inputs(x=np.ones(2)), "-o", "y.npz", "-p")
    error = cli(*arguments, "fp16").err
    assert "'mask'" in error and "-1e+12" in error and "65504" in error
    assert {name: array.tolist() for name, array in np.load("y.npz").items()} == {
        "masked": [6, np.float32(-2e12)],
        "y": [2, 0],
    }
    assert "mask'" not in cli(*arguments, "bf16").err


def test_casts_stand_only_at_the_borders_of_a_region(cli):
    cli("example", "resnet", ".")
    key = cli("build", "recipe.py", "weights.safetensors", "-p", "fp16", "--json").json["key"]
    # In, around the mean, and out; and three for the last matmul to sum in fp32.
    assert ", 7 cast" in cli("inspect", key).out


def test_shape_arithmetic_in_floats_is_left_alone(cli):
    text = """g (float[N] x) => (float[M] y) {
        s = Shape(x)  f = Cast<to=1>(s)  [half] h = Mul(f, k)  n = Cast<to=7>(h)  r = Relu(x)  y = Slice(r, zero, n)
    }"""
    arguments = (onnx_model(text, k=np.float32([0.5]), zero=np.int64([0])), "-p", "bf16")
    assert outputs(cli, *arguments, *inputs(x=np.ones(1030)))["y"].shape == (515,)
    assert placed(cli, *arguments)["half"]["note"] == "it is shape arithmetic"


def test_attention_and_loops_survive_the_pass(cli):
    body = """
        q = model.input("x", "float32", (1, 2, 4, 16)) * 0.5
        modes = trt.AttentionNormalizationOp.SOFTMAX, trt.CausalMaskKind.NONE
        attention = network.add_attention_v2(q.raw, q.raw, q.raw, *modes)
        attention.name, attention.decomposable = "attend", True
        attention.mask = model.constant(np.tri(4).reshape(1, 1, 4, 4)).raw
        loop = network.add_loop()
        loop.add_trip_limit(model.constant(np.int32(3)).raw, trt.TripLimit.COUNT)
        state = loop.add_recurrence(attention.get_output(0))
        state.set_input(1, (layers.Tensor(model, state.get_output(0)) + q).raw)
        last = loop.add_loop_output(state.get_output(0), trt.LoopOutput.LAST_VALUE)
        model.output("y", layers.tanh(layers.Tensor(model, last.get_output(0))))
    """
    arguments = (*recipe(body), "-p", "fp16")
    cli("check", *arguments, "--max-rel-l2", 2e-3)
    layers = placed(cli, *arguments)
    assert [layers[name]["precision"] for name in ("attend", "input:add", "input:tanh")] == ["fp16", "fp32", "fp16"]
    assert cli("explain", *arguments, "--json").json["layers"][0]["local_error"] < 2e-3


@pytest.mark.parametrize("precision", ["int8", "fp8", "int4", "lut1", "lut4"])
def test_a_row_of_zeros_gives_zeros(cli, precision):
    weight = normal(8, 64) * (np.arange(8) != 2)[:, None]
    source = recipe(DENSE.format(64), fc__weight=weight, int8__fc__input_scale=[0.03], fp8__fc__input_scale=[0.01])
    found = outputs(cli, *source, "-p", precision, *inputs(x=normal(4, 64)))["y"]
    assert np.isfinite(found).all() and not found[:, 2].any() and found[:, 3].all()


@pytest.mark.parametrize("kind", ["input_scale", "weight_scale"])
@pytest.mark.parametrize("bad", [0, -1, np.nan, np.inf])
def test_a_bad_stored_scale_is_refused_by_its_key(cli, kind, bad):
    scales = {"int8__fc__input_scale": [1], f"int8__fc__{kind}": [bad]}
    assert (
        f"'int8.fc.{kind}'"
        in cli("build", *recipe(DENSE.format(4), fc__weight=np.eye(4), **scales), "-p", "int8", code=2).err
    )


def test_stored_weight_scales_go_on_the_output_axis(cli):
    def source(scales):
        weights = {"fc__weight": np.full((4, 4), 640), "int8__fc__input_scale": [1], "int8__fc__weight_scale": scales}
        return *recipe(DENSE.format(4), **weights), "-p", "int8"

    assert outputs(cli, *source([1, 10, 100, 1000]), *inputs(x=np.eye(4)))["y"][0].tolist() == [127, 640, 600, 1000]
    assert "shape 3, but the weights have shape 4x4" in cli("build", *source([1, 10, 100]), code=2).err


@pytest.mark.parametrize("precision", ["int8", "int4", "lut4"])
@pytest.mark.parametrize("expression", ["x @ w.T", "model.constant(w) @ x.transpose(0, 2, 1)"])
def test_weights_may_stand_on_either_side(cli, precision, expression):
    rows = np.float32(10.0 ** np.arange(-2, 4))[:, None]  # Scales on the wrong axis would erase the small rows.
    body = f'x, w = model.input("x", "float32", (2, 5, 64)), weights["w"]\nmodel.output("y", {expression})'
    source = recipe(body, w=normal(6, 64) * rows, **{"int8__input:matmul__input_scale": [0.03]})
    found = outputs(cli, *source, "-p", precision, *inputs(x=(x := normal(2, 5, 64))))["y"]
    found = found if expression[0] == "x" else found.transpose(0, 2, 1)
    assert 1e-3 < relative_l2(found / rows.T, x @ normal(6, 64).T) < 0.15


def test_a_model_optimizer_checkpoint_is_read(cli):
    codes, x = (normal(8, 16) * 100).astype(ml_dtypes.float8_e4m3fn), normal(4, 16)
    scales = {"fc.weight_scale": np.array(0.01, np.float32), "fc.input_scale": np.array(np.abs(x).max() / 448)}
    save_file({"fc.weight": codes, **scales}, "exported.safetensors")
    arguments = (*recipe(DENSE.format(16)), "exported.safetensors", *inputs(x=x))
    errors = [
        relative_l2(outputs(cli, *arguments, "-p", name)["y"], x @ np.float32(codes).T * 0.01)
        for name in ("fp32", "int8", "fp8")
    ]
    assert errors[0] < 1e-6 and errors[1] < 0.02 < errors[2] < 0.05
    save_file({"fc.weight": codes, "fc.pre_quant_scale": x[0], **scales}, "exported.safetensors")
    assert "smoothed" in cli("run", *arguments, "-o", "y.npy", code=2).err


def test_build_never_invents_an_activation_scale(cli):
    source = recipe(DENSE.format(4), fc__weight=np.eye(4))
    assert "tensoracle calibrate" in cli("build", *source, "-p", "int8", code=2).err
    assert "not a multiple of 16" in cli("build", *source, "-p", "int4", code=2).err
    assert "fp32, fp16" in cli("build", *source, "-p", "fp61", code=2).err


def test_keep_and_policies_hold_layers(cli):
    cli("example", "bert", ".")
    source = ("recipe.py", "weights.safetensors", "-p", "int4")
    Path("policy.toml").write_text('[layers]\n"encoder.layer.0.*" = "bf16"\n"*.0.output.dense" = "lut2"')
    layers = placed(cli, *source, "--policy", "policy.toml", "--keep", "*.query", "--keep", "*.1.*.key=fp16")
    names = (
        "0.attention.self.query",
        "0.attention.self.key:bias",
        "0.output.dense",
        "1.attention.self.key",
        "1.output.dense",
    )
    assert [layers[f"encoder.layer.{name}"]["precision"] for name in names] == ["fp32", "bf16", "lut2", "fp16", "int4"]
    cli("check", *source, "--policy", "policy.toml", "--input", "inputs.npz", "--min-cosine", 0.9)
    assert "encoder.layer.0.output.dense" in cli("build", *source, "--keep", "encoder.layer.0.output.dens", code=2).err


def test_keep_does_not_apply_to_a_recipe_that_places_its_own_types(cli, linear):
    assert "its own types" in cli("build", *linear, "-p", "fp16", "--keep", "sum", code=2).err


def test_what_the_library_cannot_build_is_said_before_the_build(cli):
    cli("example", "resnet", ".")
    source = ("recipe.py", "weights.safetensors")
    cli("calibrate", *source, "--input", "inputs.npz", "-o", "scales.safetensors")
    build = ("build", *source, "scales.safetensors", "-p", "int8", "--sm", 89)
    if Target.here().library.is_rtx_1_6:
        assert "--keep" in cli(*build, code=3).err
    else:
        cli(*build)
    cli(*build, "--keep", "*conv*", "--keep", "*downsample*")


@pytest.mark.parametrize("precision", ["fp16", "bf16", "fp8"])
def test_a_network_with_no_names_keeps_its_outputs_and_builds(cli, precision):
    body = """
        x, kernel = network.add_input("x", trt.float32, (1, 4, 8, 8)), weights["kernel"]
        up = network.add_deconvolution_nd(x, 4, (3, 3), kernel)
        network.mark_output(network.add_convolution_nd(up.get_output(0), 4, (3, 3), kernel).get_output(0))
    """
    source, data = recipe(body, kernel=normal(4, 4, 3, 3)), inputs(x=normal(1, 4, 8, 8))
    cli("calibrate", *source, *data, "-o", "scales.safetensors")
    cli("check", *source, "scales.safetensors", *data, "-p", precision, "--max-rel-l2", 0.1)
    cli("build", *source, "scales.safetensors", "-p", precision)


def test_a_lookup_plan_that_is_too_large_is_refused_with_its_size(cli):
    body = 'x = model.input("x", "float32", (1, 1))\nmodel.output("y", x @ np.ones((1, 5 << 20), np.float32))'
    assert lut.MAX_PLAN_BYTES == 2 << 30
    assert "2.5 GiB" in cli("build", *recipe(body), "-p", "lut4", code=3).err


def test_scales_with_no_precision_in_their_names_come_with_a_warning(cli):
    source = recipe(DENSE.format(4), fc__weight=np.eye(4))
    save_weights("scales.safetensors", {"fc.input_scale": [1]})
    assert "taken as fp8" in cli("build", *source, "scales.safetensors", "-p", "fp8").err
