"""Repaired ONNX files on a GPU."""

import pytest

from helpers import inputs
from helpers.onnx_repairs import BODIES, X, model_of, packed_model


@pytest.mark.gpu
@pytest.mark.parametrize("body", BODIES)
def test_a_repaired_node_is_right_on_the_gpu(cli, body):
    cli("check", model_of(body, BODIES[body]), *inputs(x=X), "-p", "fp32", "--max-rel-l2", 1e-4, "--device", "gpu")


@pytest.mark.gpu
@pytest.mark.parametrize("symmetric", [True, False])
def test_matmulnbits_is_right_on_the_gpu(cli, symmetric):
    pytest.importorskip("onnxruntime")
    cli("check", *packed_model(symmetric=symmetric), "--max-rel-l2", 2e-3, "--device", "gpu")
