"""What TensorRT's parser gets wrong is repaired or named, and onnxruntime can be the judge."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from helpers import inputs, normal, onnx_model, outputs, relative_l2
from tensoracle_cli.sources.onnx import repairs
from tensoracle_cli.sources.onnx.runtime import Runtime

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
    "y = GroupNormalization<num_groups=1>(x, gains, shifts)": 21,
    "y = GroupNormalization<num_groups=2>(x, gains, shifts)": 21,
    "y = GroupNormalization<num_groups=4, epsilon=0.1>(x, gains, shifts)": 21,
    "s = SplitToSequence<axis=3>(x, three) y = SequenceAt(s, minus)": 18,
    "s = SplitToSequence<axis=1, keepdims=0>(x) y = ConcatFromSequence<axis=-1, new_axis=1>(s)": 18,
    "s = SplitToSequence<axis=-2>(x, parts) t = SequenceErase(s, minus) u = SequenceInsert(t, x, minus) "
    "y = ConcatFromSequence<axis=2>(u)": 18,
    "n = Neg(x) s = SequenceConstruct(x, n, x) c = SequenceLength(s) f = Cast<to=1>(c) a = SequenceAt(s, minus) "
    "y = Mul(a, f)": 13,
    'y = ScatterElements<axis=2, reduction="add">(x, places, x)': 18,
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
    "gains": normal(4),
    "shifts": normal(4, seed=1),
    "three": np.int64(3),
    "minus": np.int64(-1),
    "parts": np.int64([1, 4, 2]),
    "places": np.random.default_rng(0).integers(-7, 7, X.shape),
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


def test_boxes_with_negative_scores_are_kept_where_there_is_no_threshold(cli):
    text = "g (float[1,10,4] boxes, float[1,1,10] scores) => (int64[n,3] y) { y = NonMaxSuppression(boxes, scores, k) }"
    given = {"boxes": np.float32([[[at, 0, at + 0.5, 1] for at in range(10)]]), "scores": normal(1, 1, 10)}
    found = outputs(cli, onnx_model(text, opset=13, k=np.int64([20])), *inputs(**given))["y"]
    assert len(found) == 10 and given["scores"].min() < 0
    np.testing.assert_array_equal(found, Runtime(Path("model.onnx")).run(given)["y"])


def test_equal_parts_of_a_dynamic_axis_are_read_by_constant_positions(cli):
    text = "g (float[n,4] x) => (float[m,4] y) {{ [cut] s = SplitToSequence(x, two) y = {} }}"
    constants = {"two": np.int64(2), "one": np.int64(1)}
    model = onnx_model(text.format("SequenceAt(s, one)"), **constants)
    np.testing.assert_array_equal(outputs(cli, model, *inputs(x=normal(3, 4)))["y"], normal(3, 4)[2:])
    onnx_model(text.format("ConcatFromSequence<axis=1>(s)"), **constants)
    assert "'cut' (SplitToSequence)" in cli("inspect", model, code=3).err


@pytest.mark.parametrize("node", ['ScatterElements<reduction="mul">(x, at, x)', 'ScatterND<reduction="add">(x, at, x)'])
def test_a_scatter_with_no_repair_is_refused_by_its_name(cli, node):
    model = onnx_model(f"g (float[3,1] x, int64[3,1] at) => (float[3,1] y) {{ [count] y = {node} }}", opset=18)
    assert "node 'count'" in cli("inspect", model, "--library", "tensorrt-rtx", code=3).err


def packed_model(*, bits=4, symmetric=True, depth=128, bias=False):
    """A matmul as onnxruntime's own quantizer writes it."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    text = f"g (float[batch,3,{depth}] x) => (float[batch,3,32] y) {{ [fc] y = MatMul(x, w) }}"
    model = onnx.load(onnx_model(text, opset=17, w=normal(depth, 32)))
    quantizer = MatMulNBitsQuantizer(model, bits=bits, block_size=64, is_symmetric=symmetric)
    quantizer.process()
    model = quantizer.model.model
    if bias:
        (node,) = model.graph.node
        node.input.extend([*[""] * (5 - len(node.input)), "bias"])
        model.graph.initializer.append(onnx.numpy_helper.from_array(normal(32), "bias"))
    onnx.save(model, "model.onnx")
    return "model.onnx", *inputs(x=normal(2, 3, depth))


@pytest.mark.parametrize(
    ("form", "precision"),
    [({}, "int4"), ({"symmetric": False, "bias": True}, "int4"), ({"depth": 100}, "fp32"), ({"bits": 8}, "fp32")],
    ids=str,
)
def test_matmulnbits_is_read_as_blocked_int4_and_a_matmul(cli, form, precision):
    arguments = packed_model(**form)
    assert cli("inspect", arguments[0], "--json").json["precision"] == precision
    expected = Runtime(Path("model.onnx")).run(dict(np.load("inputs.npz")))["y"]
    assert relative_l2(outputs(cli, *arguments)["y"], expected) < 1e-5
    assert 1e-5 < relative_l2(outputs(cli, *arguments, "-p", "fp16")["y"], expected) < 1e-3
    cli("build", arguments[0], "--shape", f"x=2x3x{form.get('depth', 128)}", "--sm", 89)


@pytest.mark.gpu
@pytest.mark.parametrize("symmetric", [True, False])
def test_matmulnbits_is_right_on_the_gpu(cli, symmetric):
    pytest.importorskip("onnxruntime")
    cli("check", *packed_model(symmetric=symmetric), "--max-rel-l2", 2e-3, "--device", "gpu")


MERGED = """g (float[n,32] x, bool[1] use_cache_branch) => (float[n,32] logits) {
    logits = If(use_cache_branch) <
        then_branch = decode () => (float[n,32] logits) { p = MatMul(x, w) logits = Relu(p) },
        else_branch = prefill () => (float[n,32] other) { p = MatMul(x, w) other = Neg(p) }>
}"""


@pytest.mark.parametrize("branch", [0, 1])
def test_values_takes_one_branch_of_a_merged_decoder(cli, branch):
    model, x = onnx_model(MERGED, opset=17, w=normal(32, 32)), normal(40, 32)
    arguments = (model, *inputs(x=x, use_cache_branch=[bool(branch)]))
    for line in (("run", "-p", "fp16", "-o", "y.npy"), ("calibrate", "-o", "scales.safetensors")):
        assert "--values use_cache_branch=1" in cli(*line, *arguments, code=2).err
    fixed = ("--values", f"use_cache_branch={branch}")
    cli("calibrate", *arguments, *fixed, "-o", "scales.safetensors")
    product = x @ normal(32, 32)
    found = outputs(cli, *arguments, "scales.safetensors", *fixed, "-p", "int8-fp16")["logits"]
    assert 1e-3 < relative_l2(found, np.maximum(product, 0) if branch else -product) < 0.03
    cli("build", model, *fixed, "-p", "fp16", "--shape", "x=4x32", "-o", "model.plan")
    assert [each["name"] for each in cli("inspect", "model.plan", "--json").json["inputs"]] == ["x"]
    assert "--values gives it" in cli("check", *arguments, "--values", f"use_cache_branch={1 - branch}", code=2).err
    assert "one value" in cli("check", *arguments, "--values", "use_cache_branch=0:1:1", code=2).err


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_table_that_is_tied_is_exported_once(cli, precision):
    text = """g (int64[2,5] ids) => (float[2,5,600] y) {
        e = Gather(table, ids) h = Tanh(e) t = Transpose(table) y = MatMul(h, t) }"""
    model, data = onnx_model(text, opset=17, table=normal(600, 64)), inputs(ids=np.arange(10).reshape(2, 5))
    wide, narrow = (
        cli("export", model, "-p", p, "-o", f"{p}.onnx", "--json").json["bytes"] for p in ("fp32", precision)
    )
    assert narrow < 0.52 * wide
    exported = outputs(cli, f"{precision}.onnx", *data)["y"]
    assert relative_l2(exported, outputs(cli, model, *data, "-p", precision)["y"]) < 1e-6
    cli("build", f"{precision}.onnx", "--sm", 89)
