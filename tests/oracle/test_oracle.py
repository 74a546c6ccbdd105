import gc
import math
import weakref
from collections import Counter
from functools import reduce
from pathlib import Path

import numpy as np
import onnx
import pytest

from helpers import inputs, layer_samples, normal, onnx_node_cases, outputs, recipe
from tensoracle_cli.arrays import numpy_dtype
from tensoracle_cli.engine.target import Target
from tensoracle_cli.errors import UnsupportedError
from tensoracle_cli.ir.rounding import quantize, round_to
from tensoracle_cli.metrics import soundness
from tensoracle_cli.metrics.tally import tally
from tensoracle_cli.model.config import BuildConfig
from tensoracle_cli.model.model import LoadedModel
from tensoracle_cli.network.readback import Readback
from tensoracle_cli.oracle.evaluate import Oracle
from tensoracle_cli.oracle.noise import NoisyOracle
from tensoracle_cli.oracle.ops.pointwise import erf
from tensoracle_cli.quantization.formats import parse_precision
from tensoracle_cli.samples.samples import Samples
from tensoracle_cli.sources.source import Source


def test_each_onnx_node_test_is_right_or_named_and_makes_the_round_trip(long):
    """The round trip takes every fifth, unless the run is long."""
    cases = onnx_node_cases.all_cases()
    found = {name: onnx_node_cases.outcome(case) for name, case in cases.items()}
    kinds = Counter(outcome.split(":")[0] for outcome in found.values())
    print(kinds)
    assert not [name for name, outcome in found.items() if outcome == "wrong"]
    assert all("'node_of_" in outcome for outcome in found.values() if outcome.startswith("refused"))
    assert kinds["right"] >= 0.97 * (kinds.total() - kinds["unparsed"])
    assert kinds["right"] >= 1150 or not onnx.__version__.startswith("1.24.")  # Earlier ones have fewer cases.
    refused = {}
    for name in [name for name, outcome in found.items() if outcome == "right"][:: 1 if long else 5]:
        try:
            again = onnx_node_cases.round_trip(Readback(onnx_node_cases.parsed(cases[name].model)).graph)[1]
        except UnsupportedError as error:
            refused[name] = error.message
            continue
        results = Oracle(again).run(onnx_node_cases.inputs_of(cases[name], again))
        assert onnx_node_cases.agrees(cases[name], again, results), name
    assert all("its axes are not constant" in reason for reason in refused.values()), refused
    assert len(refused) <= 0.01 * kinds["right"], refused


@pytest.mark.parametrize("name", layer_samples.SAMPLES)
def test_the_layers_of_the_network_api_follow_their_formulas(name):
    network, given, expected = layer_samples.made(name)
    (found,) = Oracle(Readback(network).graph).run(given).values()
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_what_the_oracle_lacks_is_exit_3_with_its_name(cli):
    body = """
        noise = network.add_fill((2,), trt.FillOperation.RANDOM_NORMAL, trt.float32)
        noise.name = "noise"
        model.output("y", model.input("x", "float32", (2,)) + layers.Tensor(model, noise.get_output(0)))
    """
    for command in (("run", "-o", "y.npy"), ("check",)):
        error = cli(*command, *recipe(body), *inputs(x=np.ones(2)), code=3).err
        assert "RANDOM_NORMAL" in error and "noise" in error


def test_an_index_out_of_range_is_refused(cli):
    source = recipe(
        'model.output("y", layers.embedding(model.input("ids", "int32", (1,)), "words"))', words__weight=normal(3, 2)
    )
    assert "table takes 0 to 2" in cli("run", *source, *inputs(ids=[3]), "-o", "y.npy", code=2).err


def test_axes_of_one_name_are_not_broadcast(cli):
    source = recipe('model.output("y", model.input("a", "float32", ["n"]) + model.input("b", "float32", ["n"]))')
    assert "axis 'n'" in cli("run", *source, *inputs(a=np.ones(1), b=np.ones(3)), "-o", "y.npy", code=2).err


def test_rounding_is_to_even_and_only_the_quantized_types_saturate():
    assert quantize(np.float32([0.5, 1.5, -2.5, 300, -300]), "int8").tolist() == [0, 2, -2, 127, -128]
    assert quantize(np.float32([9, -9]), "int4").tolist() == [7, -8]
    assert quantize(np.float32([17, 19, 1e6]), "float8_e4m3fn").tolist() == [16, 20, 448]
    assert round_to(np.float32([2049, 2051, 65519, 65520]), "float16").tolist() == [2048, 2052, 65504, math.inf]


@pytest.mark.parametrize("dtype", ["float16", "float8_e4m3fn", "float4_e2m1fn"])
def test_a_large_array_rounds_bit_for_bit_as_a_conversion_does(dtype):
    tops = np.arange(1 << 20, dtype=np.uint32) << 12  # Every exponent, and every tie of either type.
    x = np.concatenate([tops, tops + 1, tops - 1]).view(np.float32).reshape(3, -1).T
    x = np.where(np.isnan(x), 0, x) if dtype == "float4_e2m1fn" else x  # It has no NaN.
    with np.errstate(all="ignore"):
        expected = (x if dtype == "float16" else x.clip(-448, 448)).astype(numpy_dtype(dtype)).astype(np.float32)
        found = round_to(x, dtype)
    np.testing.assert_array_equal(found, expected)
    assert (np.signbit(found) == np.signbit(expected))[~np.isnan(x)].all()


def test_erf_is_good_to_float32():
    x = np.float32([*np.linspace(-6, 6, 20001), np.inf, -np.inf, 1e-20])
    np.testing.assert_allclose(erf(x), [math.erf(value) for value in x], rtol=3e-7)


PER_CHANNEL = """
    scales = model.constant(weights["scales"]).raw
    q = network.add_quantize(model.constant(weights["w"]).raw, scales, trt.int8)
    dq = network.add_dequantize(q.get_output(0), scales, trt.float32)
    q.axis = dq.axis = {axis}
    model.output("y", model.input("x", "float32", (4, 4)) @ layers.Tensor(model, dq.get_output(0)))
"""


@pytest.mark.parametrize("axis", [0, 1])
def test_per_channel_scales_go_on_their_axis(cli, axis):
    scales, w = np.float32([1, 10, 100, 1000]), np.full((4, 4), 640.0)
    source = (*recipe(PER_CHANNEL.format(axis=axis), w=w, scales=scales), *inputs(x=np.eye(4)))
    expected = np.expand_dims([127, 640, 600, 1000], 1 - axis) * np.ones((4, 4))
    np.testing.assert_array_equal(outputs(cli, *source)["y"], expected)
    recipe(PER_CHANNEL.format(axis=axis), w=w, scales=scales[:3])
    error = cli("run", *source, "-o", "y.npy", code=2).err
    assert "shape 3" in error and "4x4" in error


@pytest.mark.parametrize("bad", [0, -1, np.nan])
def test_a_recipes_own_scale_must_be_positive(cli, bad):
    source = recipe(PER_CHANNEL.format(axis=0), w=np.ones((4, 4)), scales=[1, 1, bad, 1])
    assert "must be positive" in cli("build", *source, code=2).err


def test_memory_follows_the_live_tensors(tmp_path):
    recipe('x = model.input("x", "float32", (8,))\nfor _ in range(50): x = layers.tanh(x) + 1\nmodel.output("y", x)')
    source = Source(tmp_path / "recipe.py")
    variant = LoadedModel(source, source.target(), Samples()).at(BuildConfig(parse_precision("fp16")))
    oracle, made = Oracle(variant.graph), []
    for _, _, results in oracle.start({"x": normal(8)})[1]:
        made += map(weakref.ref, results)
        assert sum(each() is not None for each in made) <= 4
    network = weakref.ref(variant.definition.unchanged_network().network)
    del source, variant, oracle, _, results
    gc.collect()
    assert network() is None


@pytest.mark.parametrize(
    ("held", "predicted", "measured", "said"),
    [
        ([], [], 5e-6, None),
        ([], [], 3e-4, "the engine is wrong"),
        ([], [0.03], 0.04, None),
        ([], [0.03], 0.25, "the engine is wrong"),
        ([], [0.03], 1e-7, "does not follow its types"),
        ([], [0.03], math.nan, "non-finite"),
        (["fp16"], [3e-4, 4e-4], 2.4e-3, None),
        (["fp16"], [2e-4, 2e-4], 5e-7, None),
        (["fp16"], [3e-4, 4e-4], 0.02, "the engine is wrong"),
    ],
)
def test_an_engine_far_outside_the_predicted_range_is_called_out(held, predicted, measured, said):
    def against_fp32(error):
        return tally([{"y": np.full(100, 1 + error)}], [{"y": np.ones(100)}])

    problem = soundness.assess(against_fp32(measured), list(map(against_fp32, predicted)), held, 1024)["y"].problem
    assert said in problem if said else problem is None


def engines_and_noisy_errors(body, x, engines_output, **weights):
    """The errors of an engine's output `y`, and those of the noisy oracle's, against the exact oracle."""
    name, file = recipe(body, **weights)
    graph = LoadedModel(Source(Path(name), (Path(file),)), Target.here(), Samples()).at(BuildConfig()).graph
    exact = [Oracle(graph).run({"x": x})]
    return tally([{"y": engines_output}], exact), tally([NoisyOracle(graph).run({"x": x})], exact)


@pytest.mark.parametrize(("product_error", "is_wrong"), [(7e-6, False), (3e-4, True)], ids=["right", "TF32"])
def test_fp32_is_held_to_what_the_network_makes_of_a_right_engines_errors(product_error, is_wrong):
    """The output is a small difference of two products, which magnifies their errors a hundredfold."""
    body = """
        x = model.input("x", "float32", (8, 1024))
        model.output("y", layers.linear(x, "a") - layers.linear(x, "b"))
    """
    a, x = normal(64, 1024), normal(8, 1024)
    b = a + 0.01 * normal(64, 1024, seed=1)
    y = x @ a.T * (1 + product_error * normal(8, 64)) - x @ b.T
    engine, noisy = engines_and_noisy_errors(body, x, y, a__weight=a, b__weight=b)
    assert soundness.assess(engine, [], [], 1024)["y"].problem
    assert bool(soundness.assess(engine, [], [], 1024, noisy)["y"].problem) == is_wrong


def as_on_tensor_cores(x, weights):
    """Each sum is cut to fp32 after every four terms."""
    sums = np.zeros((len(x), len(weights)))
    for at in range(0, x.shape[1], 4):
        sums += x[:, at : at + 4].astype(float) @ weights[:, at : at + 4].T
        sums = (sums.view(np.int64) & -(1 << 29)).view(float)
    return sums.astype(np.float32)


def as_in_tf32(x, weights):
    x, weights = (((each.view(np.int32) + (1 << 12)) & -(1 << 13)).view(np.float32) for each in (x, weights))
    return x @ weights.T


@pytest.mark.parametrize(("product", "is_wrong"), [(as_on_tensor_cores, False), (as_in_tf32, True)])
def test_sums_that_are_rounded_towards_zero_in_many_layers_are_no_wrong_engine(product, is_wrong):
    body = """
        x = model.input("x", "float32", (2, 512))
        for _ in range(200):
            x = layers.linear(x, "a")
        model.output("y", x)
    """
    a, x = np.linalg.qr(normal(512, 512))[0].copy(), normal(2, 512)
    engine, noisy = engines_and_noisy_errors(body, x, reduce(product, [a] * 200, x), a__weight=a)
    assert bool(soundness.assess(engine, [], [], 512, noisy)["y"].problem) == is_wrong
