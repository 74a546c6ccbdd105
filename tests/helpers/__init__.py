"""Running commands, and writing small recipes and models."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from safetensors.numpy import save_file

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
RECIPES = ROOT / "recipes"
RECIPE_DEFAULT = ("fp32", "fp16", "bf16", "int8", "fp8")
PASS_DEFAULT = (*RECIPE_DEFAULT, "int4")
COMMAND = [sys.executable, "-m", "tensoracle_cli"]


class Result(NamedTuple):
    code: int
    out: str
    err: str
    json: dict | None

    def expecting(self, code):
        assert code is None or self.code == code, f"exit {self.code}\n{self.out}\n{self.err}"
        assert "Traceback" not in self.err and "fault in tensoracle" not in self.err, self.err
        return self


def json_or_none(arguments, out):
    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    return json.loads(out, parse_constant=refuse) if "--json" in arguments else None


def spawn(*arguments, code=0, env=None, **options):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, env=os.environ | (env or {}), **options
    )
    return Result(done.returncode, done.stdout, done.stderr, json_or_none(arguments, done.stdout)).expecting(code)


def start(*arguments):
    pipe = subprocess.PIPE
    return subprocess.Popen(
        [*COMMAND, *map(str, arguments)], stdout=pipe, stderr=pipe, text=True, start_new_session=True
    )


def python(script, env=None):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True, env=os.environ | (env or {})
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


_RECIPE = """\
import numpy as np
import tensorrt as trt
from tensoracle_cli import EngineBuild, InputShape, layers, load_weights
{head}
def graph({parameters}):
    weights = load_weights(path) if path else {{}}
    def define(network):
        model = layers.Model(network, weights)
{body}
    return define
"""


def recipe(body, *, head="", parameters="path", name="recipe.py", **weights):
    """Writes a recipe whose `define` is `body`, and any weights, where `a__b` stands for `a.b`."""
    body = textwrap.indent(textwrap.dedent(body).strip(), " " * 8)
    Path(name).write_text(_RECIPE.format(head=textwrap.dedent(head), parameters=parameters, body=body), "utf-8")
    if not weights:
        return (name,)
    save_weights("weights.safetensors", {key.replace("__", "."): value for key, value in weights.items()})
    return name, "weights.safetensors"


def save_weights(path, arrays):
    save_file({key: np.array(value, np.float32, order="C") for key, value in arrays.items()}, path)


def line_of(text, file="recipe.py"):
    return next(number for number, line in enumerate(Path(file).read_text().split("\n"), 1) if text in line)


def inputs(path="inputs.npz", **arrays):
    np.savez(path, **arrays)
    return "--input", path


def outputs(cli, *arguments):
    cli("run", *arguments, "-o", "outputs.npz")
    with np.load("outputs.npz") as archive:
        return dict(archive)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def relative_l2(found, expected):
    return np.linalg.norm((np.float64(found) - expected).ravel()) / np.linalg.norm(np.float64(expected).ravel())


def onnx_model(text, path="model.onnx", opset=23, **initializers):
    """Writes a model given in ONNX's text syntax."""
    import onnx

    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in initializers.items())
    onnx.save(model, path)
    return path


def download(repository, file):
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        return Path(hf_hub_download(repository, file))
    except LocalEntryNotFoundError:
        pytest.skip(f"the Hugging Face Hub cannot be reached for {repository}")


def checkpoint(repository):
    download(repository, "config.json")
    return download(repository, "model.safetensors").parent
