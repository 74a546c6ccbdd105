"""What users have stored must open in every later release."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from helpers import DATA, PASS_DEFAULT
from tensoracle_cli.cache import digest
from tensoracle_cli.engine.target import Target
from tensoracle_cli.model.cached_plans import SHAPING_VERSION
from tensoracle_cli.model.model import Model
from tensoracle_cli.model.samples import Data
from tensoracle_cli.model.source import Source
from tensoracle_cli.passes.formats import PRECISIONS

SOURCE = ("recipe.py", "weights.safetensors", "scales.safetensors", "--precision", "int8", "--policy", "policy.toml")

# A new format changes no cached plan, and so needs no place here.
PINNED = [PRECISIONS[name] for name in (*PASS_DEFAULT, "lut4", "int8-fp16", "fp8row-bf16", "int4-fp16", "int8row")]


@pytest.fixture
def stored(tmp_path):
    shutil.copytree(DATA / "format-1", tmp_path, dirs_exist_ok=True)


def test_a_cache_entry_and_an_exported_plan_of_format_1_open(cli, stored):
    (entry,) = cli("cache", "verify", "--json").json["entries"]
    for target in (entry["key"], "exported.plan"):
        found = cli("inspect", target, "--json").json
        assert (found["key"], found["precision"], found["outputs"][0]["shape"]) == (entry["key"], "int8", [2, 16])
    same = entry["library"] == str(Target.here().library) and SHAPING_VERSION == 1
    built = cli("build", *SOURCE, "--json").json
    assert built["cache"] == ("hit" if same else "miss")
    assert all(change.startswith(("library ", "shaping ")) for change in built["changes"])


def test_scales_limits_and_a_policy_of_format_1_open(cli, stored):
    row = cli("check", *SOURCE, "--input", "x.npy", "--limits", "limits.toml", "--json").json["precisions"]["int8"]
    assert (row["status"], row["narrow_share"], row["notes"]) == ("passed", 0.5, [])
    assert row["predicted"]["y"]["limits"] == {"atol": 1, "max_rel_l2": 0.01, "min_cosine": 0.99}


@pytest.mark.parametrize("format", ["int8", "int8row", "fp8", "int4", "nvfp4", "mxfp8"])
def test_a_scales_file_of_format_2_gives_the_outputs_that_it_gave(cli, format):
    shutil.copytree(DATA / "scales-2", ".", dirs_exist_ok=True)
    arguments = ("recipe.py", "weights.safetensors", "fit.safetensors", "-p", format, "--input", "x.npy")
    assert not cli("run", *arguments, "-o", "y.npy", "--device", "cpu").err.count("made for")
    np.testing.assert_allclose(np.load("y.npy"), np.load("expected.npz")[format], rtol=1e-4, atol=1e-4)


def test_the_shaping_version_is_raised_when_the_networks_change(cli):
    """A change here makes cached plans stale: raise SHAPING_VERSION, then record the new digest."""
    networks = []
    for name in ("bert", "resnet", "llama"):
        cli("example", name, name)
        source = (f"{name}/recipe.py", f"{name}/weights.safetensors")
        cli("calibrate", *source, "--input", f"{name}/inputs.npz", "-o", f"{name}.safetensors")
        opened = Source(Path(source[0]), (Path(source[1]), Path(f"{name}.safetensors")))
        model = Model(opened, opened.target(), Data())
        networks += [layers_of(model.at(precision).graph) for precision in PINNED]
    assert (SHAPING_VERSION, digest.of_json(networks)) == (3, "e82396721949df949585a8e6e4f13906")


def layers_of(graph):
    return [(node.name, node.kind, [graph.tensors[tensor].dtype for tensor in node.outputs]) for node in graph.nodes]
