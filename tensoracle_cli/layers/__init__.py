"""Helpers for writing a recipe as plain fp32 mathematics.

A layer with weights is named after them: `encoder.layer.0.output.dense`. Each layer that follows is named after
the last such layer and what it does: `encoder.layer.0.output.dense:gelu`.
"""

from tensoracle_cli.layers.functions import (
    attention,
    batch_norm,
    concat,
    conv,
    embedding,
    gelu,
    layer_norm,
    linear,
    max_pool,
    maximum,
    positions,
    relu,
    rms_norm,
    sigmoid,
    silu,
    softmax,
    sqrt,
    take,
    tanh,
    where,
)
from tensoracle_cli.layers.step import Step
from tensoracle_cli.layers.tensors import Model, Tensor
from tensoracle_cli.layers.tensors import Operand as Operand

__all__ = [
    "Model",
    "Step",
    "Tensor",
    "attention",
    "batch_norm",
    "concat",
    "conv",
    "embedding",
    "gelu",
    "layer_norm",
    "linear",
    "max_pool",
    "maximum",
    "positions",
    "relu",
    "rms_norm",
    "sigmoid",
    "silu",
    "softmax",
    "sqrt",
    "take",
    "tanh",
    "where",
]
