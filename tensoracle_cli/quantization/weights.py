"""A product's weights as the user wrote them, with the output channels first."""

from collections.abc import Callable, Sequence

import numpy as np

from tensoracle_cli.arrays import Array, is_finite
from tensoracle_cli.errors import InputError
from tensoracle_cli.ir.products import Product
from tensoracle_cli.oracle.evaluate import fold


def weights_of(product: Product) -> Array:
    """A matmul's as N x K; a convolution's kernel."""
    kernel = product.node.attrs.get("kernel")
    values = fold(product.graph, product.node.reads[1 - product.data_position]) if kernel is None else kernel
    values = np.asarray(values).reshape(product.weight_shape)
    if product.is_matmul:
        return values.transpose(product.layout.weight_order).reshape(product.width, product.depth)
    return values


def joined_weights(matmuls: Sequence[Product], of: Callable[[Product], Array] = weights_of) -> Array:
    """One after another, so that only one is in memory beside the result."""
    joined = np.empty((sum(each.width for each in matmuls), matmuls[0].depth), np.float32)
    start = 0
    for product in matmuls:
        joined[start : (start := start + product.width)] = of(product)
    return joined


def finite_weights_of(product: Product) -> Array:
    values = weights_of(product)
    node = product.node
    if not is_finite(values):
        raise InputError(
            f"the weights of {node.name!r} are not finite, so they cannot be quantized", origin=node.origin
        )
    return values
