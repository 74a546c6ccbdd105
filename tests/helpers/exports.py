"""What the tests of `export` share."""

import onnx

SOURCE = ("recipe.py", "weights.safetensors")


def exported(cli, *arguments):
    about = cli("export", *arguments, "-o", "model.onnx", "--json").json
    onnx.checker.check_model("model.onnx", full_check=True)
    return about
