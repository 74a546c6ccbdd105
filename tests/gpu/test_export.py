"""Engines of exported files."""

import pytest

from helpers.exports import SOURCE, exported


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("example", "precision"),
    [
        ("bert", "int8-fp16"),
        ("bert", "fp32"),
        ("llama", "fp16"),
        ("llama", "int4-fp16"),
        ("llama", "fp8-fp16"),
        ("resnet", "fp16"),
    ],
)
def test_the_engine_of_an_exported_file_is_sound(cli, example, precision):
    cli("example", example, ".")
    cli("calibrate", *SOURCE, "-i", "inputs.npz", "-o", "scales.safetensors")
    exported(cli, *SOURCE, "scales.safetensors", "-p", precision)
    asked = ("-p", "fp32") * (precision == "fp32")
    (row,) = (
        cli("check", "model.onnx", *asked, "-i", "inputs.npz", "--device", "gpu", "--json").json["precisions"].values()
    )
    assert row["measured"] and not row["wrong_engine"]
