"""A small network for each op, with its inputs."""

from helpers import layer_samples, onnx_node_cases
from tensoracle_cli.network.readback import Readback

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


def made(name):
    if name in layer_samples.SAMPLES:
        network, given, _ = layer_samples.made(name)
        return network, Readback(network).graph, given
    case = onnx_node_cases.with_constant_parameters(onnx_node_cases.all_cases()[f"test_{name}"])
    graph = Readback(network := onnx_node_cases.parsed(case.model)).graph
    return network, graph, onnx_node_cases.inputs_of(case, graph)
