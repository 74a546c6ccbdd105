"""nvfp4 and mxfp8, and the blocks of int4."""

import ml_dtypes
import numpy as np
import pytest

from helpers import inputs, normal, outputs, recipe, relative_l2


def dense(shape, width=16):
    body = f'model.output("y", layers.linear(model.input("x", "float32", {shape}), "fc"))'
    return (*recipe(body, fc__weight=normal(width, shape[-1])), *inputs(x=normal(*map(abs, shape), seed=1)))


def as_nvfp4(x, outer):
    blocks = x.reshape(-1, 16)
    scales = (np.abs(blocks).max(1, keepdims=True) / 6 / outer).astype(ml_dtypes.float8_e4m3fn).astype(
        np.float32
    ) * outer
    return ((blocks / scales).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn).astype(np.float32) * scales).reshape(x.shape)


def as_mxfp8(x):
    blocks = x.reshape(-1, 32)
    scales = 2 ** np.ceil(np.log2(np.abs(blocks).max(1, keepdims=True) / 448))
    return ((blocks / scales).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * scales).reshape(x.shape)


@pytest.mark.parametrize("shape", [(5, 64), (2, -3, 64), (-2, 2, -3, 64)])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
def test_the_oracle_follows_the_formats_formula_and_the_plan_builds(cli, format, shape):
    source = dense(tuple(max(size, -1) for size in shape))
    x, weight = normal(*map(abs, shape), seed=1), normal(16, 64)
    inputs(x=x)
    cli("calibrate", *source, "-p", "nvfp4", "-o", "s.safetensors")
    if format == "nvfp4":
        expected = as_nvfp4(x, np.abs(x).max() / 6 / 448) @ as_nvfp4(weight, 2.0**-9).T
    else:
        expected = as_mxfp8(x) @ as_mxfp8(weight).T
    assert relative_l2(outputs(cli, *source, "s.safetensors", "-p", format)["y"], expected) < 1e-5
    flag = ("--shape", f"x={'x'.join(map(str, x.shape))}")
    built = cli("build", *source[:2], "s.safetensors", "-p", f"{format}-fp16", *flag, "--json").json
    assert built["targets"] == [120, 121]


def test_they_need_blackwell_and_only_nvfp4_needs_a_scale(cli):
    source = dense((4, 64))
    assert "sm120" in cli("build", *source[:2], "-p", "mxfp8-fp16", "--sm", 89, code=3).err
    assert "calibrate --precision nvfp4" in cli("check", *source, "-p", "nvfp4-fp16", code=2).err
    assert not outputs(cli, *source[:2], *inputs(x=np.zeros((4, 64))), "-p", "mxfp8-fp16")["y"].any()


@pytest.mark.parametrize(("precision", "padded"), [("int4-fp16", 128), ("mxfp8", 96), ("nvfp4-bf16", 80)])
@pytest.mark.parametrize("method", ["max", "fit"])
def test_a_depth_that_the_blocks_do_not_divide_is_padded(cli, precision, padded, method):
    source = dense((128, 72))
    cli(
        "calibrate", *source, "-p", precision if method == "fit" else "nvfp4", "--method", method, "-o", "s.safetensors"
    )
    cli("check", *source, "s.safetensors", "-p", precision, "--max-rel-l2", 0.2)
    assert f"from 72 to {padded}" in cli("build", *source[:2], "s.safetensors", "-p", precision).err
