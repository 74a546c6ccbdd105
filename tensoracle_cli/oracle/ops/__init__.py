"""The table of ops. Each is a pure function: a layer's inputs by position, then its attributes by name.

An op computes in float32 or in the integers that it is given. It never rounds: the evaluation loop does.
The same function takes NumPy's arrays and CuPy's, so it makes any array of its own with `namespace` or `beside`.
"""

from collections.abc import Callable
from typing import Any

from tensoracle_cli.ir.operators import Op
from tensoracle_cli.oracle.ops import (
    attention,
    indexing,
    matmuls,
    pointwise,
    quantization,
    reductions,
    sampling,
    shapes,
    windows,
)

OPS: dict[Op, Callable[..., Any]] = {
    Op.ACTIVATION: pointwise.activation,
    Op.ASSERTION: shapes.assertion,
    Op.ATTENTION: attention.attention,
    Op.CAST: pointwise.cast,
    Op.CONCATENATION: shapes.concatenation,
    Op.CONSTANT: shapes.constant,
    Op.CONVOLUTION: windows.convolution,
    Op.CUMULATIVE: reductions.cumulative,
    Op.DECONVOLUTION: windows.deconvolution,
    Op.DEQUANTIZE: quantization.dequantize,
    Op.DYNAMIC_QUANTIZE: quantization.dynamic_quantize,
    Op.EINSUM: matmuls.einsum,
    Op.ELEMENTWISE: pointwise.elementwise,
    Op.FILL: shapes.fill,
    Op.GATHER: indexing.gather,
    Op.GATHER_SUM: indexing.gather_sum,
    Op.GRID_SAMPLE: sampling.grid_sample,
    Op.IDENTITY: pointwise.identity,
    Op.KV_CACHE_UPDATE: attention.kv_cache_update,
    Op.LRN: reductions.lrn,
    Op.MATRIX_MULTIPLY: matmuls.matrix_multiply,
    Op.NMS: indexing.nms,
    Op.NON_ZERO: indexing.non_zero,
    Op.NORMALIZATION: reductions.normalization,
    Op.ONE_HOT: indexing.one_hot,
    Op.PADDING: shapes.padding,
    Op.PARAMETRIC_RELU: pointwise.parametric_relu,
    Op.POOLING: windows.pooling,
    Op.QUANTIZE: quantization.quantize,
    Op.RAGGED_SOFTMAX: reductions.ragged_softmax,
    Op.REDUCE: reductions.reduce,
    Op.RESIZE: sampling.resize,
    Op.REVERSE_SEQUENCE: indexing.reverse_sequence,
    Op.ROTARY_EMBEDDING: attention.rotary_embedding,
    Op.SCALE: pointwise.scale,
    Op.SCATTER: indexing.scatter,
    Op.SELECT: pointwise.select,
    Op.SHAPE: shapes.shape_of,
    Op.SHUFFLE: shapes.shuffle,
    Op.SLICE: shapes.strided_slice,
    Op.SOFTMAX: reductions.softmax,
    Op.SQUEEZE: shapes.squeeze,
    Op.TOPK: reductions.top_k,
    Op.UNARY: pointwise.unary,
    Op.UNSQUEEZE: shapes.unsqueeze,
}

# These are also given `types`: the type names of their first input and of each output.
TYPED = frozenset({Op.ATTENTION, Op.CAST, Op.DYNAMIC_QUANTIZE, Op.FILL, Op.QUANTIZE})

# These always compute on the host: they are rare, or loop in Python, or use what CuPy lacks.
HOST_ONLY = frozenset(
    {Op.ASSERTION, Op.CUMULATIVE, Op.FILL, Op.GRID_SAMPLE, Op.LRN, Op.NMS, Op.NON_ZERO, Op.ONE_HOT}
    | {Op.RAGGED_SOFTMAX, Op.REVERSE_SEQUENCE, Op.SCATTER, Op.TOPK}
)

# How many of an op's inputs are data. The rest are sizes, axes and zero points, which it reads on the host.
DATA_INPUTS = {
    **dict.fromkeys((Op.RESIZE, Op.SHUFFLE, Op.SLICE, Op.SQUEEZE, Op.UNSQUEEZE, Op.GATHER, Op.DYNAMIC_QUANTIZE), 1),
    **dict.fromkeys((Op.QUANTIZE, Op.DEQUANTIZE, Op.KV_CACHE_UPDATE), 2),
}
