"""Other tools' files of arrays, as those tools write them."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from helpers import normal, onnx_model, outputs, recipe
from tensoracle_cli.tensors import peers

X, Z = normal(2, 3), normal(2, 3, seed=1)
TWO = "g (float[N,3] x, float[N,3] z) => (float[N,3] y, float[N,3] w) { y = Sub(x, z)  w = Mul(x, z) }"


def test_polygraphys_inputs_and_outputs_stand_as_input_reference_and_candidate(cli):
    comparator, serde = (pytest.importorskip(f"polygraphy.{name}") for name in ("comparator", "json"))
    serde.save_json([{"x": X, "z": np.asfortranarray(Z)}], "inputs.json")
    results = comparator.RunResults()
    results.add([{"y": X - Z, "w": X * Z}], runner_name="numpy")
    results.save("outputs.json")
    arguments = (onnx_model(TWO), "--input", "inputs.json")
    cli("check", *arguments, "--reference", "outputs.json", "-p", "fp32", "--atol", 0)
    outputs(cli, *arguments)
    cli("compare", "outputs.json", "outputs.npz", "--atol", 0)
    results.add([{"y": X, "w": Z}], runner_name="other")
    results.save("outputs.json")
    assert "2 runners (numpy, other)" in cli("compare", "outputs.npz", "outputs.json", code=2).err
    serde.save_json([{"x": X, "z": Z}] * 3, "inputs.json")
    assert "3 iterations" in cli("check", *arguments, code=2).err


def test_a_pickle_inside_json_is_never_opened(cli):
    Path("torch.json").write_text(json.dumps([{"x": {"tensor": "gAJ9cQAu", "polygraphy_class": "Tensor"}}]))
    assert "unpickled" in cli("compare", "torch.json", "torch.json", code=2).err


@pytest.mark.parametrize("named", [True, False])
def test_onnxs_test_data_sets_are_samples_and_references(cli, named):
    for index, (x, z) in enumerate([(X, Z), (Z[:1], X[:1])]):
        (folder := Path(f"data/test_data_set_{index}")).mkdir(parents=True)
        files = {"input_0": ("x", x), "input_1": ("z", z), "output_0": ("y", x - z), "output_1": ("w", x * z)}
        for stem, (name, array) in files.items():
            onnx.save_tensor(onnx.numpy_helper.from_array(array, name if named else None), folder / f"{stem}.pb")
    model, exact = onnx_model(TWO), ("-p", "fp32", "--atol", 0)
    cli("check", model, "--samples", "data", "--reference", "data", *exact)
    cli("check", model, "--input", folder, "--reference", folder, *exact)
    cli("check", model, "-i", folder / "input_0.pb", "-i", f"z={folder}/input_1.pb", "--reference", folder, *exact)
    cli("run", model, "--samples", "data", "-o", "ours")
    assert cli("compare", "ours", "data", "--atol", 0, "--json").json["samples"] == 2
    cli("compare", folder / "output_0.pb", folder / "output_1.pb", "--atol", 0, code=1)


TRTEXEC = """[
  { "name" : "inf nan"
  , "dimensions" : "1x2"
  , "values" : [ 0.333333, %s ]
  },
  { "name" : "ids"
  , "dimensions" : "2"
  , "values" : [ 30000, 7 ]
  }
]
"""


def test_trtexecs_outputs_are_read_with_its_words_for_infinity(cli):
    np.savez("ours.npz", **{"inf nan": [[1 / 3, -np.inf]], "ids": [30000, 7]})
    for word, code in (("-inf", 0), ("inf", 1), ("-nan", 1)):
        Path("trtexec.json").write_text(TRTEXEC % word, newline="\r\n")
        cli("compare", "trtexec.json", "ours.npz", "--rtol", 1e-5, "--allow-inf", code=code)
    Path("trtexec.json").write_text((TRTEXEC % "-inf").replace("30000", "30001"))
    cli("compare", "trtexec.json", "ours.npz", "--rtol", 1e-3, "--allow-inf", code=1)


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.json", b'{"a": 1}', "not a tensor file"),
        ("a.json", (TRTEXEC % "1, 2").encode(), "damaged"),
        ("a.json", b"[" * 5000, "damaged"),
        ("a.pb", b"\x08\xff", "damaged"),
        ("a.pb", b"", "not an ONNX tensor"),
        ("a.pt", b"\x80\x02}q", "torch.load(sys.argv[1], weights_only=True)"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_file_that_cannot_be_read_says_why(cli, name, content, said):
    Path(name).write_bytes(content)
    assert said in cli("run", *recipe("pass"), "--input", name, "-o", "y.npy", code=2).err


def test_a_file_past_its_limit_is_refused_before_it_is_read(cli):
    for name, limit in (("big.json", peers.MAX_JSON_BYTES), ("big.pb", peers.MAX_PB_BYTES)):
        with open(name, "wb") as file:
            file.write(b"[")
            file.truncate(limit + 1)
        assert "the limit" in cli("compare", name, name, code=2).err
