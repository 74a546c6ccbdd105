"""A product's weights as the user wrote them, with the output channels first."""

import numpy as np

from tensoracle_cli.arrays import Array
from tensoracle_cli.errors import InputError
from tensoracle_cli.ir.products import Product
from tensoracle_cli.oracle.evaluate import fold


def weights_of(product: Product) -> Array:
    """A matmul's as N x K; a convolution's kernel."""
    kernel = product.node.attrs.get("kernel")
    values = fold(product.graph, product.node.reads[1 - product.data_position]) if kernel is None else kernel
    values = values.reshape(product.weight_shape)
    if product.is_matmul:
        return values.transpose(product.layout.weight_order).reshape(product.width, product.depth)
    return values


def finite_weights_of(product: Product) -> Array:
    values, node = weights_of(product), product.node
    if not np.isfinite(values).all():
        raise InputError(
            f"the weights of {node.name!r} are not finite, so they cannot be quantized", origin=node.origin
        )
    return values
