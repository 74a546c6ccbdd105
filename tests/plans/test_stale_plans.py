"""Whatever way a recipe takes a value from outside, a change of that value never gets the old plan."""

import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import onnx_model, recipe, save_weights

MARK = np.float32(np.sqrt([2, 3, 5, 7]))  # Values whose bytes can be found in a plan.
BODY = 'model.output("y", model.input("x", "float32", (4,)) * (np.float32({}) * np.float32(np.sqrt([2, 3, 5, 7]))))'

# Each expression gives a path to the file `value`, which is beside the weights, by way of the link `current`.
PATHS = [
    ("", 'path.parent / "value"'),
    ("", 'path.with_name("value")'),
    ("", 'path.resolve().parent / "value"'),
    ("", 'path.parent.readlink() / "value"'),
    ("", '"current/value"'),
    ("", 'next(path.parent.glob("val*"))'),
    ("", 'next(path.parent.rglob("value"))'),
    ("", 'next(each for each in path.parent.iterdir() if each.name == "value")'),
    ("from pathlib import Path", 'Path.cwd() / "current/value"'),
    ("from pathlib import Path", 'Path("current/value").absolute()'),
    ("from pathlib import Path", 'Path("~/current/value").expanduser()'),
    ("from pathlib import Path", 'Path.home() / "current/value"'),
    ("from pathlib import Path", 'Path(__file__).parent / "current" / ".." / path.parent.name / "value"'),
    ("import os", 'os.path.join(os.path.dirname(path), "value")'),
    ("import os.path", 'os.path.realpath("current/value")'),
    ("import os.path as where", 'where.abspath("current/value")'),
    ("from os import path as where", 'where.expandvars("$HOME/current/value")'),
    ("from os.path import *", 'relpath(realpath("current/value"))'),
    ("from os import readlink", 'readlink("current") + "/value"'),
    ("import os", 'os.getcwd() + "/current/value"'),
    ("import os", 'next(each.path for each in os.scandir("current") if each.name == "value")'),
    ("import os", 'next(os.walk(os.readlink("current")))[0] + "/value"'),
    ("import pathlib", 'pathlib.os.path.realpath("current/value")'),
    ("import glob", 'glob.glob("curr*/value")[0]'),
    ("", 'getattr(path, "res" + "olve")().with_name("value")'),
    ("import helper", "helper.find(path)"),
]
READS = [
    ("", "open({}).read()"),
    ("", "np.loadtxt({})"),
    ("", 'np.fromfile({}, sep=" ")[0]'),
    ("", "np.memmap({}, np.uint8, 'r')[0] - 48"),
    ("import json", 'json.load(open({}, "rb"))'),
    ("import pathlib", "pathlib.Path({}).read_text()"),
    ("import os", "os.read(os.open({}, os.O_RDONLY), 1)"),
    ("import linecache", "(linecache.clearcache(), linecache.getline(str({}), 1))[1]"),
    ("import shutil", 'open(shutil.copy({}, "copy")).read()'),
    ("import subprocess", 'subprocess.check_output(["cat", {}])'),
    ("import os", 'os.popen("cat " + str({})).read()'),
    (
        "import ctypes; c = ctypes.CDLL(None)",
        "(c.read(c.open(str({}).encode(), 0), b := ctypes.create_string_buffer(2), 1), b.value)[1]",
    ),
]


def factor_in(cli, *source, cache=None):
    built = cli("build", *source, "--json").json
    assert cache in (None, built["cache"])
    plan = Path(built["plan"]).read_bytes()
    return [factor for factor in (2, 3) if (factor * MARK).tobytes() in plan]


def point(link, target):
    Path(link).unlink(missing_ok=True)
    Path(link).symlink_to(target)


@pytest.fixture
def versions(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("helper.py").write_text('def find(path):\n    return path.resolve().with_name("value")')

    def reset():
        for version, value in (("v1", "2"), ("v2", "3")):
            Path(version).mkdir(exist_ok=True)
            Path(version, "value").write_text(value)
            save_weights(f"{version}/model.safetensors", {"w": [0]})
        point("current", "v1")

    return reset


def assert_follows(cli, versions, find, read, moves_link):
    versions()
    source = (*recipe(BODY.format(read[1].format(find[1])), head=f"{find[0]}\n{read[0]}"), "current/model.safetensors")
    assert factor_in(cli, *source) == [2]
    point("current", "v2") if moves_link else Path("v1/value").write_text("3")
    assert factor_in(cli, *source) == [3]


def test_each_way_to_find_a_file_and_each_way_to_read_it(cli, versions):
    for find in PATHS:
        assert_follows(cli, versions, find, READS[0], moves_link=True)
    for read in READS:
        assert_follows(cli, versions, PATHS[0], read, moves_link=False)


def test_any_mix_of_them(cli, versions, long):
    @settings(max_examples=500 if long else 40)
    @given(st.sampled_from(PATHS), st.sampled_from(READS), st.booleans())
    def check(find, read, moves_link):
        assert_follows(cli, versions, find, read, moves_link)

    check()


def appears(name):
    return lambda: (Path(name).parent.mkdir(parents=True, exist_ok=True), Path(name).write_text("3"))


CHANGES = {
    "a variable": ("import os", 'os.getenv("FACTOR", 2)', lambda: os.environ.update(FACTOR="3")),
    "a variable by another name": (
        "from os import environ as e",
        'e.get("FACTOR", 2)',
        lambda: os.environ.update(FACTOR="3"),
    ),
    "a glob that matched nothing": (
        "import glob",
        '2 + len(glob.glob("adapters/*/gain.json"))',
        appears("adapters/a/gain.json"),
    ),
    "exists": ("import os", '2 + os.path.exists("flag")', appears("flag")),
    "isdir": ("from os.path import isdir", '2 + isdir("flag")', appears("flag/file")),
    "lexists": ("import os", '2 + os.path.lexists("flag")', lambda: point("flag", "nowhere")),
    "access": ("import os", '2 + os.access("flag", os.R_OK)', appears("flag")),
    "a size": ("", 'path.with_name("sized").stat().st_size', lambda: Path("sized").write_text("abc")),
    "a time": ("import os", 'os.path.getmtime("sized")', lambda: os.utime("sized", (3, 3))),
    "is_symlink": ("", '2 + path.with_name("flag").is_symlink()', lambda: point("flag", "nowhere")),
    "a file that failed to open": (
        'try:\n    F = open("flag").read()\nexcept OSError:\n    F = 2',
        "F",
        appears("flag"),
    ),
    "an optional module": (
        "try:\n    from mine import F\nexcept ImportError:\n    F = 2",
        "F",
        lambda: Path("mine.py").write_text("F = 3"),
    ),
    "a file that it wrote once": (
        'import pathlib\nif not pathlib.Path("derived.npy").exists():\n    np.save("derived.npy", 2)',
        'np.load("derived.npy")',
        lambda: np.save("derived.npy", 3),
    ),
}


@pytest.mark.parametrize("route", CHANGES)
def test_a_value_that_is_not_a_files_contents(cli, monkeypatch, route):
    head, expression, change = CHANGES[route]
    monkeypatch.setenv("FACTOR", "2")
    Path("sized").write_text("ab")
    os.utime("sized", (2, 2))
    source = recipe(BODY.format(expression), head=head, unused=[0])
    assert factor_in(cli, *source) == factor_in(cli, *source, cache="hit") == [2]
    change()
    assert factor_in(cli, *source) == [3]


@pytest.mark.parametrize("expression", ["path.stem[-1]", "path.parent.name[-1]", "__file__[-4]"])
def test_the_names_of_the_arguments(cli, expression):
    for factor in (2, 3):
        os.mkdir(f"v{factor}")
        save_weights(weights := f"v{factor}/w{factor}.safetensors", {"w": [0]})
        assert factor_in(cli, *recipe(BODY.format(expression), name=f"r{factor}.py"), weights) == [factor]


def test_a_file_in_shared_memory(cli):
    with tempfile.NamedTemporaryFile("w", dir="/dev/shm") as file:
        source = recipe(BODY.format(f"open({file.name!r}).read()"))
        for factor in (2, 3):
            Path(file.name).write_text(str(factor))
            assert factor_in(cli, *source) == [factor]


def test_the_working_folder(cli, monkeypatch, tmp_path):
    for expression in ('open("c.json").read()', '(Path.cwd() / "c.json").read_text()'):
        recipe(BODY.format(expression), head="from pathlib import Path", name=tmp_path / "recipe.py")
        for factor in (2, 3):
            (tmp_path / str(factor)).mkdir(exist_ok=True)
            monkeypatch.chdir(tmp_path / str(factor))
            Path("c.json").write_text(str(factor))
            assert factor_in(cli, tmp_path / "recipe.py") == [factor]


def test_a_module_on_pythonpath(cli, monkeypatch):
    os.mkdir("project")
    source = recipe(BODY.format("F"), head="from elsewhere import F", name="project/recipe.py")
    for factor in (2, 3):
        os.mkdir(f"v{factor}")
        Path(f"v{factor}/elsewhere.py").write_text(f"F = {factor}")
        monkeypatch.syspath_prepend(Path(f"v{factor}").absolute())
        assert factor_in(cli, *source) == [factor]


def test_an_onnx_file_that_the_recipe_gives_to_the_parser(cli):
    source = recipe('assert trt.OnnxParser(network, trt.Logger()).parse_from_file("model.onnx")')
    for factor in (2, 3):
        onnx_model("g (float[4] x) => (float[4] y) { y = Mul(x, w) }", w=factor * MARK)
        result = cli("build", *source, "--json")
        assert (factor * MARK).tobytes() in Path(result.json["plan"]).read_bytes()
    assert result.json["changes"] == ["model.onnx changed"]
    shutil.copy("model.onnx", "kept")
    cli("build", *source, "-o", "model.onnx", code=2)
