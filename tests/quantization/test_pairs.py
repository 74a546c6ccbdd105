"""`--lowering pairs=fused`: the further Q/DQ pairs of an int8 convolutional network."""

import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest

from helpers import inputs, normal, onnx_model, outputs, relative_l2
from helpers.exports import exported

FUSED = ("--lowering", "pairs=fused")
BLOCK = """
g (float[2,16,8,8] x) => (float[2,16,4,4] y) {
    [stem] a = Conv<pads=[1,1,1,1]>(x, w0)
    [relu] b = Relu(a)
    [pool] skip = MaxPool<kernel_shape=[2,2], strides=[2,2]>(b)
    [first] c = Conv<pads=[1,1,1,1]>(skip, w1)
    [inner] d = Relu(c)
    [second] e = Conv<pads=[1,1,1,1]>(d, w2)
    [sum] f = Add(e, skip)
    [last] y = Relu(f)
}
"""


@pytest.fixture
def block():
    weights = {f"w{index}": normal(16, 16, 3, 3, seed=index) / 12 for index in range(3)}
    return onnx_model(BLOCK, "block.onnx", **weights), inputs(x=normal(2, 16, 8, 8))


def paired_inputs(op_type):
    """For the file's one node of that type, whether each input comes from a DequantizeLinear."""
    nodes = onnx.load("model.onnx").graph.node
    makers = {output: node.op_type for node in nodes for output in node.output}
    (node,) = (node for node in nodes if node.op_type == op_type)
    return [makers.get(name) == "DequantizeLinear" for name in node.input]


@pytest.mark.parametrize("method", ["max", "fit"])
def test_the_skip_and_the_pool_get_a_pair_only_where_it_is_asked_for(cli, block, method):
    source, data = block
    cli("calibrate", source, *data, "-p", "int8", "--method", method, "-o", "scales.safetensors")
    narrow = (source, "scales.safetensors", "-p", "int8-fp16")
    exported(cli, *narrow)
    assert (paired_inputs("Add"), paired_inputs("MaxPool")) == ([False, False], [False])
    exported(cli, *narrow, *FUSED)
    assert (paired_inputs("Add"), paired_inputs("MaxPool")) == ([False, True], [True])

    exact, plain, fused, file = (
        outputs(cli, *each, *data)["y"] for each in ((source,), narrow, (*narrow, *FUSED), ("model.onnx",))
    )
    assert relative_l2(plain, exact) < relative_l2(fused, exact) < 0.04
    assert relative_l2(file, fused) < 0.01


def test_a_layer_that_is_kept_wide_brings_no_pair(cli, block):
    source, data = block
    cli("calibrate", source, *data, "-p", "int8", "-o", "scales.safetensors")
    exported(cli, source, "scales.safetensors", "-p", "int8-fp16", *FUSED, "--keep", "second=fp16")
    assert (paired_inputs("Add"), paired_inputs("MaxPool")) == ([False, False], [True])


@pytest.mark.parametrize(("flags", "chosen"), [((), "fused"), (("--lowering", "pairs=inputs"), "inputs")])
def test_optimize_prefers_them_where_it_cannot_measure(cli, block, flags, chosen):
    Path("samples").mkdir()
    for index in range(6):
        np.savez(f"samples/{index}.npz", x=normal(2, 16, 8, 8, seed=index))
    limits = ("--samples", "samples", "--max-rel-l2", 0.1)
    result = cli("optimize", block[0], *limits, "-p", "int8-fp16", *flags, "-o", "best", "--json").json
    assert result["chosen"]["precision"] == "int8-fp16"
    assert tomllib.loads(Path("best/config.toml").read_text())["lowering"] == {"pairs": chosen}
    assert cli("check", block[0], "--config", "best/config.toml", *limits, "--json").json["passed"] is True
