"""The oracle, held to TensorRT itself and not only to ONNX."""

import numpy as np
import pytest

from helpers import layer_samples, onnx_node_cases
from tensoracle_cli.errors import BuildError
from tensoracle_cli.ir.operators import Op
from tensoracle_cli.network.readback import Readback
from tensoracle_cli.oracle.evaluate import Oracle
from tensoracle_cli.oracle.ops import OPS

# With the samples of the network API these cover every op. The last row is where TensorRT differs from ONNX.
ONNX_SAMPLE = """
    gelu_default_1 castlike_FLOAT_to_FLOAT16 concat_2d_axis_1 cumsum_1d_reverse_exclusive einsum_batch_matmul
    range_int32_type_negative_delta gather_elements_1 gathernd_example_int32_batch_dim1 gridsample_bicubic
    gridsample_reflection_padding lrn instancenorm_epsilon group_normalization_example
    prelu_broadcast reduce_log_sum_exp_keepdims_random resize_upsample_sizes_cubic
    resize_downsample_sizes_linear_pytorch_half_pixel reversesequence_time scatternd where_example reflect_pad
    transpose_all_permutations_3 squeeze unsqueeze_two_axes top_k_smallest averagepool_2d_ceil lstm_defaults
    convtranspose_pads nonmaxsuppression_suppress_by_IOU
    triu hammingwindow lstm_batchwise spacetodepth_crd_mode_example
"""
NAMES = [*layer_samples.SAMPLES, *ONNX_SAMPLE.split()]
RTX_CANNOT_BUILD = {Op.NMS, Op.NON_ZERO}


def made(name):
    if name in layer_samples.SAMPLES:
        network, given, _ = layer_samples.made(name)
        return network, Readback(network).graph, given
    case = onnx_node_cases.with_constant_parameters(onnx_node_cases.all_cases()[f"test_{name}"])
    graph = Readback(network := onnx_node_cases.parsed(case.model)).graph
    return network, graph, onnx_node_cases.inputs_of(case, graph)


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
