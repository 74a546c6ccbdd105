"""Which layers become fp16 or bf16, and which stay in fp32."""

import numpy as np
import pytest

from helpers import inputs, normal, onnx_model, outputs, recipe
from helpers.placement import calibrated, error_of, placed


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
