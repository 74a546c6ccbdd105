"""Attention that the passes once changed, and what `check` says when a pass is at fault."""

import shlex

import numpy as np
import pytest

from helpers import inputs, normal, onnx_model, outputs, recipe, relative_l2
from helpers.masked_attention import BOUNDS, MASKED, notes_of_a_check
from tensoracle_cli.ir.operators import Activation
from tensoracle_cli.ir.rewriter import Rewriter
from tensoracle_cli.quantization import pipeline


@pytest.mark.parametrize("precision", BOUNDS)
@pytest.mark.parametrize("name", MASKED)
def test_narrow_attention_is_fp32s_within_rounding_and_says_nothing_of_its_mask(cli, name, precision):
    assert notes_of_a_check(cli, name, precision, "cpu") == []


def test_gelu_of_a_huge_negative_value_is_zero_in_bf16(cli):
    model = onnx_model("g (float[3] x) => (float[3] y) { y = Gelu(x) }")
    found = outputs(cli, model, *inputs(x=[-1e13, -1e30, 2.0**40]), "-p", "bf16")["y"]
    np.testing.assert_allclose(found, [0, 0, 2.0**40], atol=1e-10)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_network_whose_layers_all_need_their_digits_works_with_a_warning(cli, precision):
    text = "g (uint8[4] x) => (uint8[4] y) { f = Cast<to=1>(x) d = Sub(most, f) y = Cast<to=2>(d) }"
    arguments = (onnx_model(text, opset=17, most=np.float32(255)), "-p", precision)
    assert outputs(cli, *arguments, *inputs(x=[0, 1, 254, 255]))["y"].tolist() == [255, 254, 1, 0]
    assert f"warning: no layer is left in {precision}" in cli("build", *arguments).err


def test_check_blames_the_pass_where_scores_outgrow_their_mask_and_the_way_round_works(cli):
    """The causal layer hides a key wholly, and -1e4 does not hide it from a query whose scores are lower still."""
    body = """
        q, k, v = (model.input(name, "float32", (1, 1, 4, 16)) for name in "qkv")
        scores = layers.where(model.constant(np.tri(4, dtype=bool)), q @ k.transpose(0, 1, 3, 2), -1e4)
        model.output("y", layers.softmax(scores) @ v)
    """
    ones = np.ones((1, 1, 4, 16))
    line = ("check", *recipe(body), *inputs(q=ones * -64, k=ones * 16, v=normal(1, 1, 4, 16)), "-p", "bf16")
    row = cli(*line, "--max-rel-l2", 0.02, "--json", code=1).json["precisions"]["bf16"]
    assert "the fault is tensoracle's" in row["reason"] and "its pass fuse_attention" in row["reason"]
    (way_round,) = row["next"]
    cli(*line, "--max-rel-l2", 0.02, *shlex.split(way_round)[:2])


@pytest.mark.parametrize("precision", ["fp16", "int8row-fp16"])
def test_check_names_a_broken_pass_and_blames_none_for_a_precisions_own_error(cli, monkeypatch, precision):
    def gelu_as_relu(graph, _):
        rewriter = Rewriter(graph)
        for node in graph.nodes:
            if node.operator is Activation.GELU_ERF:
                rewriter.change(node, attrs={**node.attrs, "type": "RELU"})
        return rewriter.finish()

    cli("example", "bert", ".")
    line = ("check", "recipe.py", "weights.safetensors", "--input", "inputs.npz", "-p", precision, "--max-rel-l2", 1e-6)
    assert "tensoracle's" not in cli(*line, code=1).out
    monkeypatch.setattr(pipeline, "PASSES", [pipeline.PASSES[0], gelu_as_relu, *pipeline.PASSES[1:]])
    assert "its pass gelu_as_relu changes layer 'encoder.layer.0.intermediate.dense:gelu'" in cli(*line, code=1).out


def test_a_table_of_constants_keeps_its_fp32_values_for_the_comparison(cli):
    source = recipe('model.output("y", model.input("x", "float32", (4,)) - np.float32([1.0001] * 4))')
    arguments = (*source, *inputs(x=np.ones(4)), "-p", "bf16")
    assert relative_l2(outputs(cli, *arguments)["y"], np.full(4, -1e-4)) == 1
    assert "tensoracle's" not in cli("check", *arguments, "--max-rel-l2", 0.1, code=1).out
