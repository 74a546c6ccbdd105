"""Other drivers, GPUs and libraries than those here, and plans from other tools."""

import dataclasses
import os
import sys
import textwrap
from pathlib import Path

import pytest

from helpers import DATA, python, recipe, spawn
from helpers.machines import as_ultralytics_saves
from tensoracle_cli.cache.manifest import prefix_of
from tensoracle_cli.engine import cuda
from tensoracle_cli.engine.device import choose_device
from tensoracle_cli.engine.target import Target, has
from tensoracle_cli.errors import BuilderError, InputError, UnsupportedError
from tensoracle_cli.ir.precision import FP16
from tensoracle_cli.model.config import BuildConfig
from tensoracle_cli.network.library import load_plugin
from tensoracle_cli.plans import making
from tensoracle_cli.plans.blueprints import Blueprint
from tensoracle_cli.plans.requests import request_for
from tensoracle_cli.quantization.formats import PRECISIONS
from tensoracle_cli.search.side_builds import most_builders
from tensoracle_cli.sources.source import Source
from tensoracle_cli.support import ENTERPRISE, RTX, Library


def test_a_cuda_12_driver_is_named_with_the_one_that_is_needed():
    assert Target.here().library.cuda in (12, 13)
    old = cuda.Gpu("an L4", 89, "12.4", 0)
    target = Target(Library(RTX, "1.7.1", 13), old)
    with pytest.raises(UnsupportedError, match=r"(?s)for CUDA 12\.4.*for CUDA 13.*tensorrt-rtx-cu12"):
        choose_device("gpu", target, [FP16])
    with pytest.raises(UnsupportedError, match=r"(?s)for CUDA 12\.4.*--device cpu"):
        choose_device("auto", target, [FP16])
    assert choose_device("gpu", Target(Library(RTX, "1.7.1", 12), old), [FP16]).kind == "gpu"


@pytest.mark.parametrize("sm", [87, 88, 103, 110, 130])
def test_a_plan_is_never_labelled_with_an_sm_that_it_was_not_built_for(cli, linear, sm):
    options = ("--sm", sm, "--allow-untested-sm", "-p", "int8")
    assert "tensoracle export" in cli("build", *linear, *options, code=3).err
    assert cli("cache", "ls", "--json").json["entries"] == []
    cli("check", *linear, *options, "--input", "inputs.npz")


def test_export_goes_by_the_gpu_and_not_by_the_library_here(cli, linear):
    cli("export", *linear, "--sm", 87, "-p", "int8", "-o", "orin.onnx")
    assert "sm87 has no fp8" in cli("export", *linear, "--sm", 87, "-p", "fp8", "-o", "orin.onnx", code=3).err
    assert all(has(sm, each, Library(ENTERPRISE, "11")) for sm in (103, 110) for each in PRECISIONS.values())


def test_inspect_says_why_tensorrt_10_is_not_used(linear):
    """Only the names of its folders are read."""
    for name in ("site/tensorrt", "site/tensorrt-10.13.3.9.dist-info"):
        Path(name).mkdir(parents=True)
    Path("site/tensorrt/__init__.py").write_text("raise AssertionError")
    env = {"PYTHONPATH": f"site:{os.environ.get('PYTHONPATH', '')}"}
    found = spawn("inspect", "--json", env=env).json
    assert found["library"]["name"] == RTX
    assert "tensorrt 10.13.3.9 is installed, but is not used" in found["unused_library"]
    assert "10.13.3.9" in spawn("build", *linear, "--library", "tensorrt", env=env, code=3).err


def test_a_plugin_needs_tensorrt_11_and_its_contents_are_in_the_key(cli, linear):
    Path("plugin.so").write_bytes(b"one")
    assert "needs TensorRT 11" in cli("build", *linear, "--plugin", "plugin.so", code=3).err
    with pytest.raises(InputError, match="does not load"):
        load_plugin(None, Path("plugin.so").absolute())
    plain = Source(Path(linear[0]), (Path(linear[1]),))
    keys = set()
    for plugins, content in (((), b""), ((Path("plugin.so"),), b"one"), ((Path("plugin.so"),), b"two")):
        Path("plugin.so").write_bytes(content)
        request = request_for(dataclasses.replace(plain, plugins=plugins), Target.here(), BuildConfig())
        keys.add(prefix_of(Blueprint(request, request.record()).identity))
    assert len(keys) == 3


def test_a_plan_behind_a_header_of_json_is_known_for_one(cli, linear):
    size = cli("build", *linear, "-o", "ours.plan", "--json").json["bytes"]
    as_ultralytics_saves("ours.plan", "yolo.bin")
    found = cli("inspect", "yolo.bin", "--json").json
    assert (found["kind"], found["bytes"], found["library"].split()[0]) == ("plan", size, RTX)
    assert "is a TensorRT plan" in cli("check", "yolo.bin", code=2).err
    Path("cut.engine").write_bytes(Path("yolo.bin").read_bytes()[:900])
    assert "not a TensorRT plan" in cli("inspect", "cut.engine", code=2).err


def test_tensorrt_11_builds_nothing_beside_the_command(monkeypatch):
    """Its builder times tactics, which a second builder, or our own timing, would disturb."""
    monkeypatch.setattr(cuda, "free_bytes", lambda _: 80 << 30)
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    gpu = cuda.Gpu("an L4", 89, "13.0", 0)
    targets = [Target(Library(name, "11"), gpu) for name in (RTX, ENTERPRISE)]
    assert most_builders(targets[0], 0) > 1 and most_builders(targets[1], 0) == 0


def test_one_plan_serves_several_gpus_and_cards_go_by_name(cli, linear):
    assert cli("build", *linear, "--sm", 86, "--sm", "RTX 4090", "--sm", 120, "--json").json["targets"] == [86, 89, 120]
    assert cli("build", *linear, "--sm", "rtx5090", "--sm", "a10", "--sm", "l4", "--json").json["cache"] == "hit"
    assert "sm86 has no fp8" in cli("build", *linear, "--sm", 86, "--sm", 89, "-p", "fp8", code=3).err
    cli("build", *linear, "--sm", 89, "--sm", "h100", code=3)
    assert "such as h100" in cli("build", *linear, "--sm", "voodoo2", code=2).err


def test_a_jetson_is_pointed_to_export_and_sm107_needs_11_3(cli, linear):
    said = cli("build", *linear, "--sm", "orin", code=3).err
    assert "tensoracle export" in said and "[tensorrt]" not in said
    assert [107 in Library(ENTERPRISE, version).sms for version in ("11.2.1", "11.3.0", "11.10")] == [False, True, True]


def test_inspect_refuses_what_build_refuses(cli):
    source = recipe('model.output("y", model.input("x", "float32", (-1, 6)).reshape(5, 7))')
    errors = [cli(verb, *source, "--shape", "x=2x6", code=2).err for verb in ("inspect", "build")]
    assert errors[0] == errors[1]


def test_the_last_of_many_errors_is_shown():
    loaded = Target.here().load()
    for number in range(300):
        loaded.log.log(loaded.trt.ILogger.ERROR, f"Skipping tactic {number}.")
    loaded.log.log(loaded.trt.ILogger.ERROR, "No implementation for the layer dense.")
    assert loaded.log.reason().endswith("tactic 1. No implementation for the layer dense.")


def test_a_build_that_fails_on_our_attention_layers_is_tried_with_matmuls(cli, monkeypatch):
    real = making.build_plan

    def failing(network, *others):
        if any("ATTENTION" in str(layer.type) for layer in network.raw):
            raise BuilderError("it has no kernel")
        return real(network, *others)

    monkeypatch.setattr(making, "build_plan", failing)
    cli("example", "llama", ".")
    command = ("build", "recipe.py", "weights.safetensors", "-p", "fp16")
    cli(*command, "--lowering", "attention=layer", code=4)
    assert "attention=matmuls" in cli(*command).err


# TensorRT-RTX stands under TensorRT 11's name, and the driver reports a GPU that is not there.
AS_ELEVEN = """
import sys
from tensoracle_cli.engine import cuda
cuda.find_gpu = lambda: cuda.Gpu("L4", 89, "{driver}", 0, {size})
from tensoracle_cli.cli.main import execute
from tensoracle_cli.engine.target import Target
"""


def as_eleven(script, driver="13.0", size=58):
    for name in ("tensorrt", "tensorrt_cu13_libs-11.1.0.dist-info"):
        Path("site", name).mkdir(parents=True, exist_ok=True)
    Path("site/tensorrt/__init__.py").write_text(
        "from tensorrt_rtx import *\n__version__ = '11.1.0'\ninit_libnvinfer_plugins = lambda *_: True"
    )
    path = os.pathsep.join(["site", *sys.path])
    return python(AS_ELEVEN.format(driver=driver, size=size) + textwrap.dedent(script), {"PYTHONPATH": path}).split()


def test_work_on_the_cpu_takes_a_library_that_can_serve(linear):
    script = f"""
        assert not execute(["export", *{linear}, "-o", "model.onnx"])
        assert not execute(["check", *{linear}, "-p", "fp16", "--device", "cpu"])
        print(Target.here().library.name)
    """
    assert as_eleven(script)[-1] == ENTERPRISE
    assert as_eleven(script, driver="12.4")[-1] == RTX


def test_a_plan_of_tensorrt_11_serves_only_its_own_model_of_gpu(cli, linear):
    cli("build", *linear, "--sm", 89, "-o", "ours.plan")
    script = """
        from dataclasses import replace
        from pathlib import Path
        from tensoracle_cli.errors import UnsupportedError
        from tensoracle_cli.runtime.plan_files import read_plan, target_for

        here = Target.here()
        recorded = replace(here, gpu=replace(here.gpu, multiprocessors=58)).record([])
        plan = read_plan(Path("ours.plan"))
        plan.manifest.record["outcome"]["target"] = recorded
        try:
            print(here.accepts(recorded), bool(target_for(replace(plan, library=here.library))))
        except UnsupportedError as error:
            print(here.accepts(recorded), "refused" * ("58 multiprocessors" in error.message))
    """
    assert as_eleven(script) == ["True", "True"]
    assert as_eleven(script, size=29) == ["False", "refused"]


def test_a_folder_opens_on_the_cpu_with_its_own_library():
    script = f"""
        import tensoracle_cli
        tensoracle_cli.load({str(DATA / "optimize-1" / "best")!r}, device="cpu").close()
        print(Target.here().library.name)
    """
    assert as_eleven(script) == [RTX]
