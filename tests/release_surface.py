"""What a program can see of tensoracle, as data. Run as a script, it records that for a release:

python tests/release_surface.py FOLDER
"""

import contextlib
import dataclasses
import inspect
import io
import json
import os
import shutil
import sys
import tempfile
import typing
from pathlib import Path

import numpy as np
import typer

import tensoracle_cli
from tensoracle_cli.cli.main import execute, make_app

EXAMPLES = ("linear", "bert", "resnet", "llama")
PRECISIONS = ("fp32", "fp16", "bf16", "int8", "fp8", "int4", "lut1", "lut2", "lut3", "lut4")
MODEL = "recipe.py weights.safetensors"
DATA = f"{MODEL} --input inputs.npz"

# In order, in one folder that starts empty.
SCRIPT = f"""
    example bert .
    inspect
    inspect weights.safetensors
    inspect {MODEL} -p fp16
    calibrate {DATA} -o scales.safetensors
    build {MODEL} -p fp16 -o model.plan
    build {MODEL} -p fp16
    inspect model.plan
    run {DATA} -o exact.npz
    run {DATA} scales.safetensors -p int8 -o narrow.npz
    compare narrow.npz exact.npz
    compare narrow.npz exact.npz --atol 1
    compare narrow.npz exact.npz --atol 1e-6
    check {DATA}
    check {DATA} scales.safetensors --limits limits.toml
    check {DATA} -p int4 --max-rel-l2 1e-3
    check {DATA} -p fp32 --reference exact.npz --atol 1e-5
    check {DATA} -p fp32 --atol 1
    check {DATA} -p int8
    check {DATA} -p fp16 -p int8
    check {DATA} -p fp16 --keep nothing
    check {DATA} -p fp61
    check {DATA} --device gpu
    explain {DATA} -p bf16
    explain {DATA}
    tune {DATA} -p int4 --min-cosine 0.995 --trials 10 -o policy.toml
    tune {DATA} -p int4 --max-rel-l2 1e-9 --trials 4 -o none.toml
    check {DATA} -p int4 --policy policy.toml --min-cosine 0.995
    calibrate {DATA} -p fp16 -o scales.safetensors
    build {MODEL} -p fp8 --sm 86
    build missing.py
    build {MODEL} --no-such-flag
    bench {DATA}
    cache ls
    cache verify
    cache dir
    cache prune --all --dry-run
"""


def run(line):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        code = execute([*line.split(), "--json"])
    return code, json.loads(out.getvalue())


def key_paths(value, path=""):
    if isinstance(value, dict):
        return {found for key, item in value.items() for found in key_paths(item, f"{path}/{key}")} | {path}
    if isinstance(value, list):
        return {found for item in value for found in key_paths(item, f"{path}[]")} | {path}
    return {path}


def commands():
    """Each line's exit code and JSON keys."""
    found = {}
    for line in map(str.strip, SCRIPT.strip().split("\n")):
        code, value = run(line)
        # Which limits were missed decides the keys of would_pass.
        keys = sorted(path for path in key_paths(value) if path and "/would_pass/" not in path)
        found[line] = {"code": code, "keys": " ".join(keys)}
    return found


def choices(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return sorted(typing.get_args(annotation))
    return [choice for inner in typing.get_args(annotation) for choice in choices(inner)]


def flags(command=None, name="tensoracle"):
    command = command or typer.main.get_command(make_app())
    found = {
        f"{name} {flag}": {
            "required": parameter.required,
            "repeatable": parameter.multiple or parameter.nargs == -1,
            "is_flag": getattr(parameter, "is_flag", False),
            "choices": choices(command.callback.__annotations__.get(parameter.name)),
            "default": parameter.default,
        }
        for position, parameter in enumerate(command.params)
        for flag in (parameter.opts if parameter.opts[0].startswith("-") else [f"argument {position}"])
    }
    for verb, inner in getattr(command, "commands", {}).items():
        found |= flags(inner, f"{name} {verb}")
    return found


def parameters(function):
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def names():
    """Each public name, with its parameters where it is a function."""
    found = {}
    for module in (tensoracle_cli, tensoracle_cli.layers, tensoracle_cli.lut):
        for name in module.__all__:
            value, label = getattr(module, name), f"{module.__name__}.{name}"
            found[label] = parameters(value)
            if inspect.isclass(value):
                found |= members(value, label)
    engine = inspect.signature(tensoracle_cli.open_engine).return_annotation
    execution = inspect.signature(engine.create_execution).return_annotation
    return found | members(engine, "Engine") | members(execution, "Execution")


def members(kind, label):
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    own = [name for base in kind.__mro__ if base.__module__.startswith("tensoracle") for name in vars(base)]
    return {
        f"{label}.{name}": parameters(value) if inspect.isroutine(value := getattr(kind, name, None)) else []
        for name in (*fields, *own)
        if not name.startswith("_")
    }


def outputs(example, precision, scales):
    """The oracle's outputs for an example that is in the working folder."""
    code, _ = run(f"run {DATA} {'' if example == 'linear' else scales} -p {precision} --device cpu -o outputs.npz")
    assert code == 0
    with np.load("outputs.npz") as archive:
        return {name: array for name, array in archive.items() if name != "last_hidden_state"}


def precisions_of(example):
    return PRECISIONS[:5] if example == "linear" else PRECISIONS


def record(folder):
    arrays = {}
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ["TENSORACLE_CACHE_DIR"] = f"{scratch}/cache"
        surface = {"flags": flags(), "names": names(), "commands": commands()}
        for example in EXAMPLES:
            run(f"example {example} . --force")
            if example != "linear":
                run(f"calibrate {DATA} -o scales.safetensors")
                shutil.copy("scales.safetensors", folder / f"{example}-scales.safetensors")
            for precision in precisions_of(example):
                found = outputs(example, precision, "scales.safetensors")
                arrays |= {f"{example}/{precision}/{name}": array for name, array in found.items()}
    np.savez_compressed(folder / "outputs.npz", **arrays)
    for part, entries in surface.items():
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        (folder / f"{part}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]).absolute())
