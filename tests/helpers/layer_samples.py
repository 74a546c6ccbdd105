"""Small networks for the layers and modes that only the network API reaches, each with its result by formula."""

import numpy as np

from helpers import normal
from tensoracle_cli.network import library
from tensoracle_cli.network.definition import Network
from tensoracle_cli.network.facade import facade, trt_dtype

SAMPLES = {}


def sample(**inputs):
    def register(function):
        SAMPLES[function.__name__] = function, inputs
        return function

    return register


def made(name):
    """The network, its inputs, and the expected output."""
    function, inputs = SAMPLES[name]
    network = Network(library.load(library.choose(None, has_gpu=False)))
    net = network.for_recipe()
    tensors = [net.add_input(key, trt_dtype(value.dtype.name), value.shape) for key, value in inputs.items()]
    layer, formula = function(net, facade(), *tensors)
    net.mark_output(layer.get_output(0))
    network.require_quiet_log()
    return network, inputs, formula(*(np.float64(v) if v.dtype.kind == "f" else v for v in inputs.values()))


def constant(net, value):
    return net.add_constant(value.shape, value).get_output(0)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def attended(q, k, v, allowed):
    k, v = (np.repeat(part, q.shape[1] // part.shape[1], 1) for part in (k, v))
    return softmax(np.where(allowed, q @ k.swapaxes(2, 3), -np.inf)) @ v


QKV = {"q": normal(2, 4, 3, 16) / 4, "k": normal(2, 2, 5, 16), "v": normal(2, 2, 5, 16, seed=1)}


def attention(net, trt, q, k, v, causal):
    layer = net.add_attention_v2(q, k, v, trt.AttentionNormalizationOp.SOFTMAX, getattr(trt.CausalMaskKind, causal))
    layer.decomposable = True
    return layer


@sample(**QKV)
def causal_attention(net, trt, *qkv):
    return attention(net, trt, *qkv, "UPPER_LEFT"), lambda *qkv: attended(*qkv, np.tri(3, 5))


@sample(**QKV)
def attention_over_a_past(net, trt, *qkv):
    return attention(net, trt, *qkv, "LOWER_RIGHT"), lambda *qkv: attended(*qkv, np.tri(3, 5, 2))


@sample(**QKV, mask=np.arange(15).reshape(1, 1, 3, 5) % 3 > 0)
def masked_attention(net, trt, q, k, v, mask):
    layer = attention(net, trt, q, k, v, "NONE")
    layer.mask = mask
    return layer, attended


@sample(x=normal(1, 2, 3, 8), angles=normal(1, 3, 4))
def rotary_embedding(net, trt, x, angles):
    cos, sin = (net.add_unary(angles, op).get_output(0) for op in (trt.UnaryOperation.COS, trt.UnaryOperation.SIN))

    def formula(x, angles):
        turned = (x[..., :4] + 1j * x[..., 4:]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], -1)

    return net.add_rotary_embedding(x, cos, sin, False, 0), formula


@sample(cache=normal(1, 2, 6, 8), update=normal(1, 2, 2, 8), start=np.int32([3]))
def kv_cache_update(net, trt, *tensors):
    layer = net.add_kv_cache_update(*tensors, trt.KVCacheMode.LINEAR)
    return layer, lambda cache, update, _: np.concatenate([cache[:, :, :3], update, cache[:, :, 5:]], 2)


@sample(x=normal(1, 2, 4), bounds=np.int32([[[2], [4]]]))
def ragged_softmax(net, trt, x, bounds):
    return net.add_ragged_softmax(x, bounds), lambda x, bounds: softmax(np.where(np.arange(4) < bounds, x, -np.inf))


@sample(x=normal(1, 2, 4, 5))
def padding_and_cropping(net, trt, x):
    return net.add_padding_nd(x, (1, -1), (0, 2)), lambda x: np.pad(x[..., 1:], ((0, 0), (0, 0), (1, 0), (0, 2)))


@sample(x=normal(2, 3, 4, 4))
def scale_by_channel(net, trt, x):
    shift, scale = normal(3, 1, 1), normal(3, 1, 1, seed=1)
    layer = net.add_scale(x, trt.ScaleMode.CHANNEL, shift, scale, np.full(3, 2, np.float32))
    return layer, lambda x: (x * scale + shift) ** 2


@sample(x=normal(2, 3, 2, 2))
def scale_by_element(net, trt, x):
    scale = normal(3, 2, 2)
    return net.add_scale(x, trt.ScaleMode.ELEMENTWISE, scale=scale), lambda x: x * scale


@sample(x=normal(1, 2, 4, 4))
def blended_pooling(net, trt, x):
    layer = net.add_pooling_nd(x, trt.PoolingType.MAX_AVERAGE_BLEND, (4, 4))
    layer.blend_factor = 0.25
    return layer, lambda x: 0.75 * x.max((2, 3), keepdims=True) + 0.25 * x.mean((2, 3), keepdims=True)


@sample(x=normal(2, 4, 5, 5))
def grouped_strided_convolution(net, trt, x):
    kernel, bias = normal(2, 2, 2, 2), normal(2)
    layer = net.add_convolution_nd(x, 2, (2, 2), kernel, bias)
    layer.num_groups, layer.stride_nd, layer.dilation_nd = 2, (2, 2), (2, 2)

    def formula(x):
        taps = [
            x[:, :, i : i + 3 : 2, j : j + 3 : 2] * kernel[..., i // 2, j // 2].reshape(4, 1, 1)
            for i in (0, 2)
            for j in (0, 2)
        ]
        return sum(taps).reshape(2, 2, 2, 2, 2).sum(2) + bias.reshape(2, 1, 1)

    return layer, formula


@sample(x=normal(1, 2, 3, 3))
def strided_deconvolution(net, trt, x):
    kernel = normal(2, 3, 2, 2)
    layer = net.add_deconvolution_nd(x, 3, (2, 2), kernel)
    layer.stride_nd = (2, 2)
    return layer, lambda x: np.einsum("nchw,ckij->nkhiwj", x, kernel).reshape(1, 3, 6, 6)


@sample(x=normal(1, 1, 2, 3))
def resize_by_scales(net, trt, x):
    layer = net.add_resize(x)
    layer.scales = [1, 1, 2, 2]
    return layer, lambda x: x.repeat(2, 2).repeat(2, 3)


@sample(m=normal(2, 3, 4), v=normal(2, 4))
def matrix_times_vector(net, trt, m, v):
    layer = net.add_matrix_multiply(m, trt.MatrixOperation.NONE, v, trt.MatrixOperation.VECTOR)
    return layer, lambda m, v: np.einsum("bij,bj->bi", m, v)


@sample(x=normal(2, 3, 4))
def softmax_on_its_default_axis(net, trt, x):
    return net.add_softmax(x), lambda x: np.exp(x) / np.exp(x).sum(0)


@sample(x=normal(3, 4))
def asserted_identity(net, trt, x):
    shape = net.add_shape(x).get_output(0)
    equal = net.add_elementwise(shape, constant(net, np.int64([3, 4])), trt.ElementWiseOperation.EQUAL)
    net.add_assertion(equal.get_output(0), "the shape is not 3 x 4")
    return net.add_identity(x), lambda x: x


@sample(x=normal(3, 4).clip(0))
def non_zero(net, trt, x):
    return net.add_non_zero(x), lambda x: np.array(x.nonzero())


@sample(indices=np.int32([[0, 2], [1, 1]]))
def one_hot(net, trt, indices):
    layer = net.add_one_hot(indices, constant(net, np.float32([0, 1])), constant(net, np.array(3, np.int32)), -1)
    return layer, lambda indices: np.eye(3)[indices]


@sample(x=normal(2, 3, 8))
def layer_normalization(net, trt, x):
    scale, bias = normal(1, 1, 8), normal(1, 1, 8, seed=1)
    layer = net.add_normalization_v2(x, constant(net, scale), constant(net, bias), 0b100)
    return layer, lambda x: (x - x.mean(2, keepdims=True)) / np.sqrt(x.var(2, keepdims=True) + 1e-5) * scale + bias


@sample(x=normal(4, 16))
def quantized_to_int8(net, trt, x):
    scale = constant(net, np.array(1 / 64, np.float32))
    codes = net.add_quantize(x, scale, trt.int8).get_output(0)
    return net.add_dequantize(codes, scale, trt.float32), lambda x: np.rint(x * 64).clip(-128, 127) / 64


@sample(x=normal(4, 32))
def dynamically_quantized(net, trt, x):
    import ml_dtypes

    layer = net.add_dynamic_quantize_v2(x, (1, 16), trt.fp8, trt.float32)

    def formula(x):
        scales = np.abs(x).reshape(4, 2, 16).max(-1).repeat(16, 1) / 448
        return (x / scales).astype(ml_dtypes.float8_e4m3fn).astype(np.float64) * scales

    return net.add_dequantize(layer.get_output(0), layer.get_output(1), trt.float32), formula


@sample(x=normal(4, 3))
def running_sum_in_a_loop(net, trt, x):
    loop, count = net.add_loop(), constant(net, np.array(4, np.int32))
    loop.add_trip_limit(count, trt.TripLimit.COUNT)
    total = loop.add_recurrence(constant(net, np.zeros(3, np.float32)))
    row = loop.add_iterator(x, 0, True).get_output(0)
    following = net.add_elementwise(total.get_output(0), row, trt.ElementWiseOperation.SUM).get_output(0)
    total.set_input(1, following)
    output = loop.add_loop_output(following, trt.LoopOutput.REVERSE, 0)
    output.set_input(1, count)
    return output, lambda x: x[::-1].cumsum(0)[::-1]


@sample(x=np.array(3, np.float32))
def doubling_while_small(net, trt, x):
    loop = net.add_loop()
    value = loop.add_recurrence(x)
    now, operation = value.get_output(0), trt.ElementWiseOperation
    small = net.add_elementwise(now, constant(net, np.array(100, np.float32)), operation.LESS)
    loop.add_trip_limit(small.get_output(0), trt.TripLimit.WHILE)
    value.set_input(1, net.add_elementwise(now, now, operation.SUM).get_output(0))
    return loop.add_loop_output(now, trt.LoopOutput.LAST_VALUE), lambda x: x * 64


@sample(x=normal(3), condition=np.array(False))
def conditional(net, trt, x, condition):
    choice = net.add_if_conditional()
    choice.set_condition(condition)
    inside = choice.add_input(x).get_output(0)
    branches = (net.add_unary(inside, op).get_output(0) for op in (trt.UnaryOperation.NEG, trt.UnaryOperation.EXP))
    return choice.add_output(*branches), lambda x, _: np.exp(x)
