import dataclasses
from pathlib import Path

import numpy as np
import pytest

import tensoracle_cli
from helpers import python, save_weights
from tensoracle_cli import (
    BuilderSettings,
    EngineBuild,
    EngineIO,
    InputError,
    InputShape,
    TensorSpec,
    UnsupportedError,
    layers,
    open_engine,
)

DECLARATION = EngineBuild({"x": InputShape.ranged((1,), (2,), (4,))}, BuilderSettings(optimization_level=1))
CALLS = []


def define(network):
    CALLS.append(1)
    model = layers.Model(network)
    model.output("y", model.input("x", "float32", (-1,)) * 2)


def test_a_hit_never_calls_define_and_every_argument_is_in_the_key():
    save_weights("w.safetensors", {"w": [1]})
    base = {
        "define": define,
        "declaration": DECLARATION,
        "name": "double",
        "graph_version": 1,
        "weights": (Path("w.safetensors"),),
    }
    CALLS.clear()
    assert [open_engine(**base).cache for _ in range(2)] == ["miss", "hit"] and len(CALLS) == 1
    spec = TensorSpec(np.float32, (None,))
    for change in (
        {"name": "other"},
        {"graph_version": 2},
        {"weights": ()},
        {"define": lambda network: define(network)},
        {"io": EngineIO({"x": spec}, {"y": spec})},
        {"declaration": EngineBuild({"x": InputShape.fixed((2,))})},
        {"declaration": dataclasses.replace(DECLARATION, settings=BuilderSettings())},
    ):
        assert open_engine(**base | change).cache == "miss", change
    save_weights("w.safetensors", {"w": [2]})
    assert open_engine(**base).cache == "miss"


def test_with_no_gpu_it_builds_and_executing_raises(cli):
    with open_engine(define, DECLARATION, name="double", graph_version="1") as engine:
        assert engine.plan.stat().st_size and engine.io.outputs == {"y": TensorSpec("float32", (-1,))}
        for execute in (lambda: engine.run({"x": np.ones(2)}), engine.create_execution):
            with pytest.raises(UnsupportedError, match="no GPU"):
                execute()
    assert "double" in cli("cache", "ls").out and "double" in cli("inspect", engine.key).out


def test_after_importing_trt_from_us_the_plain_import_works_and_the_environment_is_as_it_was():
    script = """
        import os
        from tensoracle_cli import trt
        import tensorrt
        print(tensorrt is trt, trt.float32.itemsize, "NVIDIA_TF32_OVERRIDE" in os.environ)
    """
    assert python(script) == "True 4 False\n"


@pytest.mark.parametrize(
    "make",
    [
        lambda: InputShape.ranged((4,), (2,), (8,)),
        lambda: InputShape.ranged((1,), (1, 1), (1, 1)),
        lambda: InputShape.fixed((1.5,)),
        lambda: BuilderSettings(optimization_level=6),
        lambda: EngineBuild({"x": (1, 2)}),
        lambda: TensorSpec("complex64", (1,)),
        lambda: open_engine(define, EngineBuild(), name="dynamic", graph_version=1),
        lambda: open_engine(define, DECLARATION, name="a", graph_version=1, weights="w.safetensors"),
        lambda: open_engine(define, DECLARATION, name="a", graph_version=1, weights=("missing",)),
    ],
)
def test_bad_arguments_raise_an_input_error(make):
    with pytest.raises(InputError):
        make()


def test_every_export_exists():
    assert all(getattr(tensoracle_cli, name).__name__ == name for name in tensoracle_cli.__all__)
