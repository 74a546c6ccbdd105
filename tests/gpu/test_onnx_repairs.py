"""Repaired ONNX files on a GPU."""

import pytest

from helpers import inputs, normal
from helpers.onnx_repairs import BODIES, RESIZES, X, model_of, packed_model, resize_model


@pytest.mark.gpu
@pytest.mark.parametrize("body", BODIES)
def test_a_repaired_node_is_right_on_the_gpu(cli, body):
    cli("check", model_of(body, BODIES[body]), *inputs(x=X), "-p", "fp32", "--max-rel-l2", 1e-4, "--device", "gpu")


@pytest.mark.gpu
@pytest.mark.parametrize("symmetric", [True, False])
def test_matmulnbits_is_right_on_the_gpu(cli, symmetric):
    pytest.importorskip("onnxruntime")
    cli("check", *packed_model(symmetric=symmetric), "--original", "self", "--max-rel-l2", 2e-3, "--device", "gpu")


@pytest.mark.gpu
@pytest.mark.parametrize("attributes", RESIZES)
def test_a_resize_of_a_dynamic_size_is_right_on_the_gpu(cli, attributes):
    pytest.importorskip("onnxruntime")
    sizes = ("--shape", "x=2x3x3x3:2x3x8x8:2x3x16x16", *inputs(x=normal(2, 3, 15, 9)), "--reference", "onnxruntime")
    precision = "fp32" if "align_corners" in attributes else "fp16"  # Only a repaired one has layers to narrow.
    cli("check", resize_model(attributes, [0.5, 1.3]), *sizes, "-p", precision, "--max-rel-l2", 2e-3, "--device", "gpu")
