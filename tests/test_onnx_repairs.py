"""What TensorRT's parser gets wrong is repaired or named, and onnxruntime can be the judge."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from helpers import inputs, normal, onnx_model, outputs
from tensoracle_cli.frontends.onnx_in import repairs
from tensoracle_cli.frontends.onnx_in.runtime import Runtime

X = normal(2, 4, 7, 8)
# What ONNX's node tests do not reach: other defaults, opsets and sizes, and nodes inside functions and subgraphs.
BODIES = {
    "y = Trilu(x)": 14,
    "y = LogSoftmax(big)": 11,
    "y = LogSoftmax<axis=1>(big)": 13,
    "y = ReduceLogSumExp<axes=[1,3], keepdims=0>(big)": 13,
    "y = ReduceLogSumExp(big)": 18,
    "y = LpPool<p=1, kernel_shape=[2,2]>(x)": 18,
    "y = MaxPool<kernel_shape=[2,2], strides=[2,3], pads=[1,1,1,1], ceil_mode=1>(x)": 22,
    "y = AveragePool<kernel_shape=[2,3], strides=[2,3], pads=[1,1,1,1], ceil_mode=1, count_include_pad=1>(x)": 22,
    "y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1, count_include_pad=1>(x)": 22,
    "y = AveragePool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1, count_include_pad=1>(x)": 22,
    "y = AveragePool<kernel_shape=[3,3], strides=[3,2], ceil_mode=1>(x)": 22,
    'y = Pad<mode="reflect">(x, pads)': 18,
    "y = Clip(x, high, low)": 13,
    "y = ConvTranspose<strides=[2,2], output_shape=[14,16]>(x, kernel)": 18,
    "y = Attention(x, x, x, seen)": 23,
    "y = Attention<is_causal=1>(x, x, x, seen)": 23,
    "y = If(yes) <then_branch = a () => (float[] t) { t = Trilu(x) }, "
    "else_branch = b () => (float[] e) { e = Neg(x) }>": 18,
}
CONSTANTS = {
    "hundred": np.float32(100),
    "pads": np.int64([0, 0, -3, 4, 0, 0, 2, -1]),
    "low": np.float32(-1),
    "high": np.float32(1),
    "kernel": normal(4, 2, 3, 3),
    "seen": np.tri(7, k=-1, dtype=bool),
    "yes": np.array(True),
}


def model_of(body, opset):
    body = f"big = Mul(x, hundred) {body}" if "big" in body else body
    used = {name: value for name, value in CONSTANTS.items() if name in body}
    return onnx_model(f"g (float[2,4,7,8] x) => (float[] y) {{ {body} }}", opset=opset, **used)


@pytest.mark.parametrize("body", BODIES)
def test_the_oracle_gives_what_onnx_defines_and_the_file_is_untouched(cli, body):
    content = Path(path := model_of(body, BODIES[body])).read_bytes()
    if "Attention" in body:  # onnxruntime has no zeros for a query that sees no key.
        from onnx.reference import ReferenceEvaluator

        (expected,) = ReferenceEvaluator(path).run(None, {"x": X})
    else:
        expected = Runtime(Path(path)).run({"x": X})["y"]
    np.testing.assert_allclose(outputs(cli, path, *inputs(x=X))["y"], expected, rtol=1e-4, atol=1e-4)
    cli("build", path, "--sm", 89)
    assert Path(path).read_bytes() == content


@pytest.mark.gpu
@pytest.mark.parametrize("body", BODIES)
def test_a_repaired_node_is_right_on_the_gpu(cli, body):
    cli("check", model_of(body, BODIES[body]), *inputs(x=X), "-p", "fp32", "--max-rel-l2", 1e-4, "--device", "gpu")


def test_a_node_in_a_function_is_repaired(cli):
    text = """<ir_version: 10, opset_import: ["" : 18, "my" : 1]> g (float[2,4,7,8] x) => (float[] y) { y = my.f(x) }
        <domain: "my", opset_import: ["" : 18]> f (a) => (b) { b = Trilu(a) }"""
    onnx.save(onnx.parser.parse_model(text), "model.onnx")
    np.testing.assert_array_equal(outputs(cli, "model.onnx", *inputs(x=X))["y"], np.triu(X))


def test_what_cannot_be_repaired_is_a_warning_and_never_a_pass(cli):
    text = 'g (float[2,4,7,8] x) => (float[] y) { [shrink] a = Resize<mode="linear">(x, , scales) y = Tanh(a) }'
    model, data = onnx_model(text, opset=18, scales=np.float32([1, 1, 0.6, 0.6])), inputs(x=X)
    for line in (
        ("build", model),
        ("build", model),
        ("run", model, *data, "-o", "y.npy"),
        ("export", model, "-o", "out.onnx"),
    ):
        assert "warning: TensorRT does not compute node 'shrink' (Resize)" in cli(*line).err
    rows = cli("check", model, *data, "--atol", 10, "--json", code=1).json["precisions"]
    assert all(rows[name]["status"] == "failed" and "'shrink'" in rows[name]["reason"] for name in ("fp32", "fp16"))
    onnx_model(text, opset=18, scales=np.float32([1, 1, 2, 0.5]))
    cli("check", model, *data, "--atol", 10)


def test_onnxruntime_judges_fp32_and_the_first_node_that_differs_is_named(cli, monkeypatch):
    model = model_of("a = Relu(x) [triangle] b = Trilu(a) [last] y = Tanh(b)", 14)
    line = ("check", model, *inputs(x=X), "--reference", "onnxruntime", "-p", "fp16", "--json")
    rows = cli(*line, "--max-rel-l2", 0.01).json["precisions"]
    assert [row["status"] for row in rows.values()] == ["passed"] * 2
    assert rows["fp32"]["predicted"]["y"]["relative_l2_error"] < 1e-6
    monkeypatch.delitem(repairs._REPAIRS, "Trilu")
    assert "first at node 'triangle' (Trilu)" in cli(*line, code=1).json["precisions"]["fp32"]["reason"]


def test_onnxruntime_takes_no_recipe(cli, linear):
    assert "tensoracle export" in cli("check", *linear, "--reference", "onnxruntime", code=2).err
