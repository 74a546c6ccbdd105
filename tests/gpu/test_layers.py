"""The oracle, held to TensorRT itself and not only to ONNX."""

import numpy as np
import pytest

from helpers import onnx_node_cases
from helpers.layer_networks import NAMES, made
from tensoracle_cli.errors import BuildError
from tensoracle_cli.ir.operators import Op
from tensoracle_cli.oracle.evaluate import Oracle
from tensoracle_cli.oracle.ops import OPS

RTX_CANNOT_BUILD = {Op.NMS, Op.NON_ZERO}


def test_the_sample_covers_every_op():
    assert {node.op for name in NAMES for node in made(name)[1].nodes} >= OPS.keys() - {Op.GATHER_SUM}


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_the_engine_agrees_with_the_oracle(name):
    network, graph, given = made(name)
    try:
        found = onnx_node_cases.engine_outputs(network, graph, given)
    except BuildError as error:
        if RTX_CANNOT_BUILD & {node.op for node in graph.nodes}:
            pytest.skip(error.message)
        raise
    for output, expected in Oracle(graph).run(given).items():
        assert found[output].shape == expected.shape
        np.testing.assert_allclose(found[output], expected, rtol=1e-4, atol=1e-5)
