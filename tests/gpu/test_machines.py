"""Plans from other tools, on a GPU."""

from pathlib import Path

import numpy as np
import pytest

from helpers import inputs, normal, onnx_model, outputs, python
from helpers.machines import as_ultralytics_saves


@pytest.mark.gpu
def test_the_profile_that_fits_is_used(cli):
    onnx_model("g (float[N,8] x) => (float[N,8] y) { y = Relu(x) }")
    python("""
        from tensoracle_cli import trt
        log = trt.Logger()
        builder = trt.Builder(log)
        network, config = builder.create_network(0), builder.create_builder_config()
        parser = trt.OnnxParser(network, log)
        assert parser.parse_from_file("model.onnx")
        for low, high in ((1, 4), (16, 32)):
            profile = builder.create_optimization_profile()
            profile.set_shape("x", (low, 8), (high, 8), (high, 8))
            config.add_optimization_profile(profile)
        open("two.plan", "wb").write(builder.build_serialized_network(network, config))
    """)
    as_ultralytics_saves("two.plan", "two.engine")
    Path("samples").mkdir()
    for index, rows in enumerate((2, 20, 32, 4, 20)):
        np.savez(f"samples/{index}.npz", x=normal(rows, 8))
    cli("run", "two.engine", "--samples", "samples", "-o", "out")
    for sample in Path("samples").iterdir():
        assert np.array_equal(np.load(f"out/{sample.name}")["y"], np.load(sample)["x"].clip(0))
    assert outputs(cli, "two.plan", *inputs(x=normal(16, 8)))["y"].shape == (16, 8)
    error = cli("run", "two.engine", *inputs(x=normal(8, 8)), "-o", "y.npy", code=2).err
    assert "no profile of the plan takes x=8x8" in error and "x=16x8:32x8:32x8" in error
    assert len(cli("inspect", "two.engine", "--json").json["profiles"]) == 2


@pytest.mark.gpu
def test_a_plan_whose_weights_were_stripped_is_refused(cli):
    onnx_model("g (float[4,64] x) => (float[4,64] y) { y = MatMul(x, w) }", w=normal(64, 64))
    python("""
        from tensoracle_cli import trt
        log = trt.Logger()
        builder = trt.Builder(log)
        network, config = builder.create_network(0), builder.create_builder_config()
        parser = trt.OnnxParser(network, log)
        assert parser.parse_from_file("model.onnx")
        open("whole.plan", "wb").write(builder.build_serialized_network(network, config))
        config.set_flag(trt.BuilderFlag.STRIP_PLAN)
        if stripped := builder.build_serialized_network(network, config):
            open("stripped.plan", "wb").write(stripped)
    """)
    data = inputs(x=normal(4, 64))
    np.testing.assert_allclose(outputs(cli, "whole.plan", *data)["y"], normal(4, 64) @ normal(64, 64), atol=0.05)
    if not Path("stripped.plan").exists():
        pytest.skip("this library builds no refittable plan on this GPU, as TensorRT-RTX 1.6 does not on sm90")
    assert "weights stripped" in cli("run", "stripped.plan", *data, "-o", "y.npy", code=3).err
