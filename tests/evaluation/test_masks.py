"""A mask leaves out padding, and never anything else."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import inputs, normal, onnx_model, outputs, recipe
from helpers.differential.comparisons import drafted
from tensoracle_cli import InputError, compare_outputs
from tensoracle_cli.oracle.axes.factors import size_key, static_size
from tensoracle_cli.oracle.axes.tracing import Axes
from tensoracle_cli.oracle.evaluate import Oracle

BERT = ("recipe.py", "weights.safetensors")


def padded(length, real=5):
    mask = np.broadcast_to(np.arange(length) < real, (2, length)).astype(np.int64)
    return {"input_ids": mask * 7, "attention_mask": mask}


@pytest.mark.parametrize("length", [63, 64])
@pytest.mark.parametrize("form", ["recipe", "static ONNX"])
def test_a_pooled_output_is_judged_whole_though_the_length_is_the_width(cli, length, form):
    cli("example", "bert", ".")
    data, source = inputs(**padded(length)), BERT
    if form == "static ONNX":
        Path("recipe.py").write_text(Path("recipe.py").read_text().replace('("batch", "length")', f"(2, {length})"))
        cli("export", *BERT, "--shape", f"*=2x{length}", "-o", "model.onnx")
        source = ("model.onnx",)
    reference = outputs(cli, *source, *data)
    reference["embedding"][:, 5:] = 1
    np.savez("reference.npz", **reference)
    line = ("check", *source, *data, "-p", "fp32", "--reference", "reference.npz", "--min-cosine", 0.99)
    found = cli(*line, "--mask", "attention_mask", "--json", code=1).json["precisions"]["fp32"]["predicted"]
    assert [(each["element_count"], each["passed"]) for each in found.values()] == [(2 * 5 * 64, True), (128, False)]


CROSS = """
    source, target = (model.input(name, "float32", {shape}) for name in ("source", "target"))
    visible = model.input("mask", "float32", {shape}[:2]) > 0
    scores = layers.linear(target, "query") @ layers.linear(source, "key").transpose(0, 2, 1)
    model.output("decoded", layers.softmax(layers.where(visible[:, None], scores, -1e4)) @ source)
    model.output("encoded", layers.tanh(source))
    model.output("logits", source.sum(2))
"""


@pytest.mark.parametrize("shape", [(2, 16, 16), (-1, -1, 16)], ids=str)
def test_a_mask_of_the_source_goes_by_its_axes_and_leaves_the_target_alone(cli, shape):
    source = recipe(CROSS.format(shape=shape), query__weight=normal(16, 16), key__weight=normal(16, 16))
    given = {"source": normal(2, 16, 16), "target": normal(2, 16, 16, seed=1), "mask": padded(16)["attention_mask"]}
    given["target"][:, -1] = given["source"][:, -1] = 99
    arguments = (*source, *inputs(**given), "--mask", "mask", "--json")
    found = cli("check", *arguments, "-p", "fp16").json["precisions"]["fp16"]["predicted"]
    assert {name: each["element_count"] for name, each in found.items()} == {
        "decoded": 512,
        "encoded": 160,
        "logits": 10,
    }
    layers = cli("calibrate", *arguments, "-o", "scales.safetensors").json["layers"]
    assert {layer["name"]: layer["peak"] == 99 for layer in layers} == {"query": True, "key": False}


def test_compare_masks_a_last_axis_only_where_it_is_sure(cli):
    np.save("mask.npy", [[1, 1, 0, 0]])
    reference = {"hidden": np.ones((1, 4, 4)), "pooled": np.ones((1, 4))}
    np.savez("reference.npz", **reference)
    np.savez("candidate.npz", hidden=reference["hidden"], pooled=[[1.0, 1, 9, 9]])
    line = ("compare", "candidate.npz", "reference.npz", "--atol", 0.1, "--mask")
    assert "pooled: it was left unmasked" in cli(*line, "mask.npy", code=1).out
    assert "unmasked" not in cli(*line, "pooled=mask.npy").out
    np.savez("reference.npz", pooled=reference["pooled"])
    cli(*line, "mask.npy")
    assert compare_outputs([[1.0, 1, 9, 9]], reference["pooled"], mask=[[1, 1, 0, 0]]).max_absolute_error == 0


@pytest.mark.parametrize("hidden", [-1e4, -np.inf, -1.0])
def test_an_additive_mask_is_refused_everywhere(cli, hidden):
    body = 'x, mask = model.input("x", "float32", (-1, 4, 16)), model.input("mask", "float32", (-1, 4))\n'
    source = recipe(body + 'model.output("y", layers.linear(x, "fc"))', fc__weight=normal(16, 16))
    mask = np.float32([[0, 0, hidden, hidden]])
    Path("samples").mkdir()
    for seed in range(3):
        np.savez(f"samples/{seed}.npz", x=normal(1, 4, 16, seed=seed), mask=mask)
    data = ("--samples", "samples", "--mask", "mask")
    for line in (
        ("check", *source, *data, "--atol", 1),
        ("calibrate", *source, *data, "-o", "scales.safetensors"),
        ("optimize", *source, *data, "--atol", 1, "-o", "out"),
        ("compare", "samples/0.npz", "samples/0.npz", "--mask", "mask=samples/0.npz"),
    ):
        assert "is additive" in cli(*line, code=2).err
    with pytest.raises(InputError, match="is additive"):
        compare_outputs(mask, mask, mask=mask)


DETECTOR = """g (float[1,{}] x) => (float[1,{}] y) {{ q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z) }}"""


@pytest.mark.parametrize("layout", ["12,50", "50,12"])
def test_scores_that_are_lost_beside_large_boxes_get_a_note_with_a_limit_that_sees_them(cli, layout):
    random = np.random.default_rng(0)
    x = np.concatenate([random.uniform(400, 600, (1, 4, 50)), random.uniform(0, 1, (1, 8, 50))], 1)
    model = onnx_model(DETECTOR.format(layout, layout), opset=17, s=np.float32(5), z=np.int8(0))
    line = ("check", model, *inputs(x=x if layout == "12,50" else x.swapaxes(1, 2)), "--max-rel-l2", 0.02)
    (note,) = cli(*line, "--json").json["precisions"]["int8"]["predicted"]["y"]["notes"]
    assert note.startswith("8 of 12") and "wholly wrong" in note and note in cli(*line).out
    cli(*line, *note.rpartition("; ")[2].split()[:-1], code=1)
    inputs(x=np.full((1, *map(int, layout.split(","))), 501))
    assert "wholly" not in cli(*line).out


def test_a_baseline_with_nothing_in_common_is_never_called_a_pass(cli, linear):
    line = ("check", *linear, "--input", "inputs.npz", "--atol", 1)
    Path("old.json").write_text(json.dumps(cli(*line, "-p", "bf16", "--json").json))
    line += ("-p", "fp16", "--baseline", "old.json")
    assert "Passed" not in cli(*line, "--junit", "report.xml", code=3).out
    assert 'errors="1"' in Path("report.xml").read_text()
    result = cli(*line, "--json", code=3).json
    assert result["passed"] is None and result["error"]["exit_code"] == 3


@settings(max_examples=150)
@given(st.integers(0, 10**6))
def test_axes_that_are_proved_to_have_one_size_have_it_at_every_shape(seed):
    draft = drafted(seed)
    graph = draft.graph()
    axes, oracle = Axes(graph), Oracle(graph)
    for batch in draft.batches():
        sizes = {}
        for node, _, results in oracle.start(batch)[1]:
            for tensor, value in zip(node.outputs, results, strict=True):
                for axis, size in zip(axes.of(tensor), value.shape, strict=True):
                    assert sizes.setdefault(size_key(axis), size) == size and static_size(axis) in (size, -1)
