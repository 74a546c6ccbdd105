"""A stale plan is the worst thing that the cache can give."""

import dataclasses
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from helpers import RECIPES, inputs, outputs, python, recipe, save_weights, spawn
from tensoracle_cli.cache import digest
from tensoracle_cli.cache.manifest import read_manifest
from tensoracle_cli.engine.cuda import Gpu
from tensoracle_cli.engine.target import Target
from tensoracle_cli.network import fingerprint
from tensoracle_cli.quantization.formats import PRECISIONS
from tensoracle_cli.sources.user_code.purity import doubts

MARK = np.float32(np.sqrt([2, 3, 5, 7]))  # Values whose bytes can be found in a plan.
TIMES = 'model.output("y", model.input("x", "float32", (4,)) * (np.float32({}) * np.float32(np.sqrt([2, 3, 5, 7]))))'


def build(cli, *arguments):
    return cli("build", *arguments, "--json").json


def edit_in_place(path, old, new):
    """Keeps the size, the inode and the mtime."""
    before = os.stat(path)
    content = Path(path).read_bytes()
    assert old in content and len(old) == len(new)
    with open(path, "r+b") as file:
        file.write(content.replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def assert_follows(cli, source, edit, named):
    """The factor goes from 2 to 3."""

    def assert_factor(built, factor):
        assert (factor * MARK).tobytes() in Path(built["plan"]).read_bytes()
        np.testing.assert_array_equal(outputs(cli, *source, *inputs(x=np.ones(4)))["y"], factor * MARK)

    build(cli, *source)
    before = build(cli, *source)
    assert before["cache"] == "hit"
    assert_factor(before, 2)
    edit()
    after = cli("build", *source, "--json")
    assert after.json["cache"] == "miss" and f"{named} changed" in after.err
    assert_factor(after.json, 3)


def test_a_weight_changed_in_place_is_a_miss_though_its_digest_was_remembered(cli, monkeypatch):
    monkeypatch.setattr(digest, "SETTLED_AFTER_NS", 0)
    source = recipe(TIMES.format('weights["w"]'), w=[2], padding=np.zeros(1 << 19))
    two, three = np.float32(2).tobytes(), np.float32(3).tobytes()
    assert_follows(cli, source, lambda: edit_in_place(source[1], two, three), "weights.safetensors")
    assert list(Path("cache/cli-v1/digests").iterdir())


READERS = {
    "helper.py": '__import__("helper").FACTOR',
    "package/inner.py": '__import__("package.inner").inner.FACTOR',
    "space/part.py": '__import__("space.part").part.FACTOR',
    "by_path.py": '__import__("runpy").run_path(str(path.parent / "by_path.py"))["FACTOR"]',
    "by_loader.py": 'load("by_loader", str(path.parent / "by_loader.py")).FACTOR',
    "config.json": '(path.parent / "config.json").read_text()[-1]',
    "relative.txt": 'open("relative.txt").read()[-1]',
}
LOAD = """
from importlib import util
def load(name, file):
    spec = util.spec_from_file_location(name, file)
    spec.loader.exec_module(module := util.module_from_spec(spec))
    return module
"""


@pytest.mark.parametrize("file", READERS)
def test_an_edit_to_anything_that_the_recipe_reads_is_a_miss(cli, file):
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text("FACTOR = 2")
    if file.startswith("package"):
        Path("package/__init__.py").touch()
    python("import compileall; compileall.compile_dir('.', quiet=1)")  # These .pyc files are about to go stale.
    source = recipe(TIMES.format(READERS[file]), head=LOAD, unused=[0])
    assert_follows(cli, source, lambda: edit_in_place(file, b"2", b"3"), file)


def test_a_second_file_that_safetensors_opens_is_in_the_key(cli):
    save_weights("more.safetensors", {"w": [2]})
    source = recipe(
        TIMES.format('load_file(path.parent / "more.safetensors")["w"]'),
        head="from safetensors.numpy import load_file",
        unused=[0],
    )
    assert_follows(cli, source, lambda: save_weights("more.safetensors", {"w": [3]}), "more.safetensors")


@pytest.mark.parametrize(
    ("expression", "file", "named"),
    [
        ('2 + (path.parent / "extra").exists()', "extra", "extra"),
        ('2 + len(list((path.parent / "parts").glob("*")))', "parts/one", "the listing of parts"),
        (
            '2 + bool(__import__("importlib").util.find_spec("local_overrides"))',
            "local_overrides.py",
            "local_overrides.py",
        ),
    ],
)
def test_a_file_that_appears_is_a_miss(cli, expression, file, named):
    Path("parts").mkdir()
    assert_follows(cli, recipe(TIMES.format(expression), unused=[0]), Path(file).touch, named)


def project(folder, expression):
    for name in ("model", "common", "checkpoint"):
        Path(folder, name).mkdir(parents=True)
        Path(folder, name, "factor.txt").write_text("2")
    recipe(TIMES.format(expression), name=f"{folder}/model/recipe.py", head="from pathlib import Path")
    save_weights(f"{folder}/checkpoint/model.safetensors", {"w": [0]})


@pytest.mark.parametrize(
    ("expression", "folder"),
    [
        ('Path(__file__).with_name("factor.txt").read_text()', "model"),
        ('(Path(__file__).resolve().parent.parent / "common" / "factor.txt").read_text()', "common"),
        ('(path / "factor.txt").read_text()', "checkpoint"),
    ],
)
def test_a_copied_project_hits_and_then_follows_its_own_files(cli, expression, folder):
    project("first", expression)
    key = spawn("build", "first/model/recipe.py", "first/checkpoint", "--json", env={"PYTHONHASHSEED": "1"}).json["key"]
    shutil.copytree("first", "the cöpy")
    source = ("the cöpy/model/recipe.py", "the cöpy/checkpoint")
    found = spawn("build", *source, "--json", env={"PYTHONHASHSEED": "2"}).json
    assert (found["cache"], found["key"]) == ("hit", key)
    assert_follows(cli, source, lambda: Path("the cöpy", folder, "factor.txt").write_text("3"), "factor.txt")


def test_a_path_that_the_recipe_spells_out_is_followed_from_a_copy(cli, tmp_path):
    project("first", f"open({str(tmp_path / 'first/model/factor.txt')!r}).read()")
    build(cli, "first/model/recipe.py")
    shutil.copytree("first", "copy")
    assert_follows(cli, ["copy/model/recipe.py"], lambda: Path("first/model/factor.txt").write_text("3"), "factor.txt")


def test_a_file_found_by_the_name_of_the_weights_is_not_taken_for_another(cli):
    source = recipe(TIMES.format('path.with_suffix(".txt").read_text()'), unused=[0])
    shutil.copy("weights.safetensors", "other.safetensors")
    Path("weights.txt").write_text("2")
    Path("other.txt").write_text("3")
    build(cli, *source)
    assert build(cli, "recipe.py", "other.safetensors")["cache"] == "miss"


def test_a_recipe_may_change_the_working_folder(cli):
    project("first", 'weights["w"] + float(open("factor.txt").read())')
    path = Path("first/model/recipe.py")
    path.write_text(f"import os; os.chdir(os.path.dirname(__file__))\n{path.read_text()}")
    assert_follows(cli, (path, "first/checkpoint"), lambda: path.with_name("factor.txt").write_text("3"), "factor.txt")


def test_a_file_found_through_the_working_folder_follows_it(cli, monkeypatch, tmp_path):
    project("first", '(Path.cwd() / "factor.txt").read_text()')
    Path("first/common/factor.txt").write_text("3")
    monkeypatch.chdir("first/model")
    source = [tmp_path / "first/model/recipe.py"]
    assert_follows(cli, source, lambda: monkeypatch.chdir("../common"), "factor.txt")


def test_the_key_has_no_path_in_it(cli, tmp_path):
    cli("example", "bert", "demo")
    plan = Path(build(cli, "demo/recipe.py", "demo/weights.safetensors")["plan"])
    assert str(tmp_path) not in plan.with_name("manifest.json").read_text()


def test_every_shard_is_in_the_key_and_a_missing_one_is_named(cli):
    save_weights("1.safetensors", {"w": [1]})
    save_weights("2.safetensors", {"w_scale": [2]})
    Path("model.safetensors.index.json").write_text(
        '{"weight_map": {"w": "1.safetensors", "w_scale": "2.safetensors"}}'
    )
    source = (*recipe(TIMES.format('weights["w"] * weights["w_scale"]')), ".")
    assert_follows(cli, source, lambda: save_weights("2.safetensors", {"w_scale": [3]}), "2.safetensors")
    Path("2.safetensors").unlink()
    assert "2.safetensors is missing" in cli("build", *source, code=2).err


def test_every_option_that_shapes_the_plan_is_in_the_key(cli, monkeypatch):
    source = recipe('model.output("y", layers.relu(model.input("x", "float32", (-1,)) * k))', parameters="path, k=1")
    base = (*source, "-p", "fp16", "--shape", "x=1:2:4")
    Path("policy.toml").write_text('[layers]\n"input:relu" = "bf16"')
    keys = {build(cli, *base)["key"]}
    for more in (("--set", "k=2"), ("--sm", 89), ("--keep", "*relu"), ("--policy", "policy.toml")):
        assert [build(cli, *base, *more)["cache"] for _ in range(2)] == ["miss", "hit"]
    wider = build(cli, *source, "-p", "fp16", "--shape", "x=1:2:8")
    assert wider["changes"] == ["the shapes changed from x=1:2:4 to x=1:2:8"] and wider["key"] not in keys
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    assert spawn("build", *base, "--json").json["changes"] == ["NVIDIA_TF32_OVERRIDE changed from none to 1"]


def test_a_file_that_changes_during_the_build_is_not_cached(cli):
    Path("factor.txt").write_text("2")
    source = recipe(TIMES.format('open("factor.txt").read()') + '\n__import__("os").system("printf 3 > factor.txt")')
    assert "changed while" in cli("build", *source, code=4).err
    assert cli("cache", "ls", "--json").json["entries"] == []


@pytest.mark.parametrize(
    ("other", "named"),
    [({"version": "1.5.0.114"}, "from tensorrt-rtx 1.5.0.114 "), ({"cuda": "11"}, " for CUDA 11 to ")],
)
def test_an_entry_from_another_build_of_the_library_is_a_miss(cli, linear, other, named):
    folder = Path(build(cli, *linear)["plan"]).parent
    manifest = read_manifest(folder / "manifest.json")
    manifest.record["request"]["library"] |= other
    manifest.identity["library"] |= other
    (folder / "manifest.json").write_bytes(manifest.encode())
    folder.rename(folder.with_name(manifest.key))
    found = build(cli, *linear)
    assert (
        found["cache"] == "miss" and found["changes"][0].startswith("library changed") and named in found["changes"][0]
    )


def test_a_plan_is_a_hit_on_any_gpu_that_it_covers():
    portable = Target.here().record([PRECISIONS["fp8"]])
    accepted = [
        dataclasses.replace(Target.here(), gpu=Gpu("any", sm, "13.0", 0)).accepts(portable) for sm in (86, 89, 90, 120)
    ]
    assert accepted == [False, True, False, True]


def test_an_edited_comment_is_a_hit_and_the_manifest_tells_of_the_present_recipe(cli):
    source = recipe(TIMES.format(2))
    first = build(cli, *source)
    Path("recipe.py").write_text(f"# A comment.\n{Path('recipe.py').read_text()}")
    Path("recipe.py").rename("renamed.py")
    found = build(cli, "renamed.py", "-o", "my.plan")
    assert (found["cache"], found["key"]) == ("hit", first["key"])
    assert read_manifest(Path("my.plan.json")).name == "renamed.py"


@pytest.mark.parametrize(
    "edit",
    [
        'x.raw.set_dimension_name(0, "rows")',
        'network.get_layer(0).name = "another"',
        'network.get_layer(0).metadata = "another"',
        "network.mark_debug(y.raw)",
        'network.name = "another"',
        "y.raw.allowed_formats = 1 << int(trt.TensorFormat.LINEAR) | 1 << int(trt.TensorFormat.CHW32)",
    ],
)
def test_what_the_oracle_does_not_need_is_in_the_fingerprint_too(cli, edit):
    body = 'x = model.input("x", "float32", (-1, 32, 2, 2)); y = layers.relu(x); model.output("y", y); {}'
    shape = ("--shape", "x=1x32x2x2")
    assert build(cli, *recipe(body.format("pass")), *shape)["cache"] == "miss"
    assert build(cli, *recipe(body.format(edit)), *shape)["cache"] == "miss"


@pytest.mark.parametrize("name", ["linear", "bert", "resnet", "llama"])
def test_a_shipped_recipe_hits_without_running(cli, name):
    cli("example", name, ".")
    build(cli, "recipe.py", "weights.safetensors")
    script = """
        import sys
        from tensoracle_cli.cli.main import execute
        assert execute(["build", "recipe.py", "weights.safetensors"]) == 0
        assert not {"numpy", "tensorrt_rtx"} & sys.modules.keys()
    """
    assert "hit" in python(script)


def test_no_shipped_recipe_has_anything_in_its_text_that_is_not_understood():
    assert not [doubt for file in RECIPES.glob("*.py") for doubt in doubts(file.read_bytes(), lambda _: False)]


def test_a_damaged_shortcut_costs_only_a_run_of_the_recipe(cli):
    source = recipe(TIMES.format(2))
    build(cli, *source)
    (file,) = Path("cache/cli-v1/shortcuts").iterdir()
    for content in (file.read_bytes()[:50], file.read_bytes().replace(b"recipe.py", b"recipe.pz"), b"[1, 2]"):
        file.write_bytes(content)
        assert build(cli, *source)["cache"] == "hit"


def test_a_network_that_cannot_be_read_whole_is_reused_only_by_a_sure_shortcut(cli, monkeypatch):
    monkeypatch.setattr(fingerprint, "is_whole", lambda _: False)  # TensorRT-RTX builds no such layer without a GPU.
    source = recipe(TIMES.format(2))
    assert [build(cli, *source)["cache"] for _ in range(2)] == ["miss", "hit"]
    recipe(TIMES.format(2), head="# A comment.")
    assert build(cli, *source)["cache"] == "miss"
    recipe(TIMES.format(2), head="import time")
    assert [build(cli, *source)["cache"] for _ in range(2)] == ["miss", "miss"]
    assert len(cli("cache", "ls", "--json").json["entries"]) == 3
