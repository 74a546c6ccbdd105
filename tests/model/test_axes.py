"""--axis, and what `optimize` says of the sizes that its plan serves."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest

from helpers import normal, onnx_model, recipe


@pytest.fixture
def model():
    text = "sum (float[batch, length, 32] x, float[batch, 1, 32] y) => (float[batch, length, 8] z)"
    return onnx_model(text + "{ both = Add(x, y) z = MatMul(both, w) }", w=normal(32, 8))


def profile(cli, *arguments):
    cli("build", *arguments, "--sm", 89, "-o", "model.plan")
    return json.loads(Path("model.plan.json").read_text())["profile"]


def write_samples(folder, *sizes):
    Path(folder).mkdir()
    for index, (batch, length) in enumerate(sizes):
        np.savez(f"{folder}/{index}.npz", x=normal(batch, length, 32, seed=index), y=normal(batch, 1, 32))
    return "--samples", folder


def test_an_axis_has_its_range_in_every_input_and_is_in_the_key(cli, model):
    found = profile(cli, model, "--axis", "batch=1:2:4", "--axis", "length=7")
    assert found == {"x": "1x7x32:2x7x32:4x7x32", "y": "1x1x32:2x1x32:4x1x32"}
    assert profile(cli, model, "--axis", "x.0=1:2:5", "--axis", "length=7")["y"] == "1x1x32:2x1x32:5x1x32"


def test_an_axis_with_no_name_goes_by_its_place_and_wins_over_the_declaration(cli):
    head = 'declaration = EngineBuild({"x": InputShape.ranged((1, 1), (2, 2), (3, 3))})'
    source = recipe('x = model.input("x", "float32", (-1, -1))\nmodel.output("y", x + x)', head=head)
    assert profile(cli, *source, "--axis", "x.1=4:5:6") == {"x": "1x4:2x5:3x6"}


def test_a_flag_wins_over_the_config_whichever_way_each_gives_the_sizes(cli, model):
    Path("axes.toml").write_text('[axis]\nbatch = 2\nlength = "1:2:3"\n')
    Path("shapes.toml").write_text('[shape]\nx = "2x3x32"\ny = "2x1x32"\n')
    assert profile(cli, model, "--config", "axes.toml", "--axis", "length=9")["x"] == "2x9x32"
    assert profile(cli, model, "--config", "axes.toml", "--shape", "x=2x8x32")["x"] == "2x8x32"
    assert profile(cli, model, "--config", "shapes.toml", "--axis", "length=7")["x"] == "2x7x32"


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--axis", "bacth=1"], "The dynamic axes are: batch, length."),
        (["--axis", "x.2=32"], "'x.2', which is not a dynamic axis"),
        (["--axis", "batch=4:2:8"], "need min <= opt <= max"),
        (["--axis", "batch=1:8"], "is not a range of sizes"),
        (["--axis", "batch=2", "--axis", "y.0=3"], "two different ranges"),
        (["--axis", "batch=2"], "--axis length=MIN:OPT:MAX"),
    ],
)
def test_a_wrong_axis_is_refused(cli, model, flags, said):
    assert said in cli("build", model, *flags, code=2).err


def test_optimize_says_what_its_plan_serves_and_which_ranges_are_only_the_samples(cli, model):
    samples = write_samples("samples", (2, 5), (2, 9), (2, 7))
    command = ("optimize", model, *samples, "--max-rel-l2", 0.01, "-p", "bf16", "--axis", "batch=1:2:16", "-o", "best")
    result = cli(*command, "--json")
    assert "from the samples alone, and the plan takes no other sizes: length=5:9:9." in result.err
    serves = result.json["serves"]
    assert serves["axes"] == {"batch": {"min": 1, "opt": 2, "max": 16}, "length": {"min": 5, "opt": 9, "max": 9}}
    assert serves["axes_from_samples"] == ["length"] and 89 in serves["targets"]
    assert (
        cli("build", model, *result.json["chosen"]["arguments"], "--json").json["key"] == result.json["chosen"]["key"]
    )
    write_samples("others", (16, 6), (1, 9))
    cli(*shlex.split(result.json["gate"].replace("--samples samples", "--samples others"))[1:])
    wider = cli(*command, "--axis", "length=1:8:64")
    assert "samples alone" not in wider.err
    assert "batch 1 to 16, length 1 to 64" in wider.out and "sm89" in wider.out and serves["library"] in wider.out
