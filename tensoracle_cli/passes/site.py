"""One product as a format sees it, with the parts that formats are made from.

Every matmul and Einsum comes as y = x W^T with W of N x K, whatever way round the user wrote it. With int8 weights
stored K x N an engine takes nearly three times as long.
"""

from collections.abc import Callable, Hashable
from functools import cached_property

import numpy as np

from tensoracle_cli.arrays import Array
from tensoracle_cli.dtypes import LARGEST, SMALLEST_NORMAL, SMALLEST_POSITIVE
from tensoracle_cli.errors import InputError
from tensoracle_cli.ir.graph import Node
from tensoracle_cli.ir.precision import Float, Precision
from tensoracle_cli.ir.products import Product
from tensoracle_cli.ir.rewriter import Builder
from tensoracle_cli.ir.rounding import quantize, round_to, scale_for
from tensoracle_cli.oracle.evaluate import fold
from tensoracle_cli.passes.scales import LayerScales


def weights_of(product: Product) -> Array:
    """A matmul's as N x K; a convolution's kernel. Either way the output channels are on the first axis."""
    kernel = product.node.attrs.get("kernel")
    values = fold(product.graph, product.node.reads[1 - product.data_position]) if kernel is None else kernel
    values = values.reshape(product.weight_shape)
    if product.is_matmul:
        return values.transpose(product.layout.weight_order).reshape(product.width, product.depth)
    return values


class Site:
    """`product` is the layer as the user wrote it, and `build.node` the same layer in the float around it."""

    def __init__(
        self, build: Builder, product: Product, precision: Precision, scales: LayerScales, shared: dict[Hashable, int]
    ) -> None:
        assert precision.format
        self.build, self.product, self.floats = build, product, precision.floats
        self._codes, self._scales, self._shared = precision.format.codes or "", scales, shared
        self._node: Node = build.node

    @cached_property
    def weights(self) -> Array:
        """In fp32."""
        values = weights_of(self.product)
        if not np.isfinite(values).all():
            raise InputError(
                f"the weights of {self._node.name!r} are not finite, so they cannot be quantized",
                origin=self._node.origin,
            )
        return values

    @cached_property
    def x(self) -> int:
        """The activation. A matmul's has K as its last axis."""
        data = self._node.reads[self.product.data_position]
        if not self.product.is_matmul:
            return data
        order, depths = self.product.layout.data_order, self.product.layout.depths
        shape = (*[0] * (len(order) - len(depths)), self.product.depth) if len(depths) > 1 else None
        return self.once((data, order, shape), lambda: self.build.shuffle(data, first=order, shape=shape))

    def as_written(self, y: int) -> int:
        """The result, with its axes where the user's layer has them."""
        if not self.product.is_matmul:
            return y
        order, widths = self.product.layout.result_order, self.product.layout.widths
        shape = (*[0] * (len(order) - len(widths)), *widths) if len(widths) > 1 else None
        return self.build.shuffle(y, shape=shape, second=order)

    def once(self, key: Hashable, make: Callable[[], int]) -> int:
        """Products that ask under one key share the tensor, as query, key and value share their input's Q/DQ pair."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def input_at_stored_scale(self) -> int:
        scale = self._scales.input
        assert scale is not None
        return self.once((self.x, self._codes, scale), lambda: self.pair("input", self.x, scale))

    def pair(self, role: str, x: int, scale: float) -> int:
        """A Q/DQ pair. Its scale has the type of x: a wider one, or a cast beside the pair, costs 1.5 to 3 times."""
        factor = self.build.constant(f"{role}_scale", scale, self.build.dtype(x))
        return self.build.dequantize(role, self.build.quantize(role, x, factor, self._codes), factor)

    def product_by_channels(self, x: int) -> int:
        """The product of x with weights that have a scale for each output channel."""
        stored, values = self._scales.weights, self.weights
        peaks = np.abs(values).reshape(len(values), -1).max(1, initial=0)
        scales = scale_for(peaks, self._codes) if stored is None else stored
        if self.floats is Float.FP32:
            return self.multiply(x, self._quantized_weights(values, scales))
        scales = np.broadcast_to(scales, peaks.shape)
        if not self.product.is_matmul:
            return self.multiply(x, self._quantized_weights(values, self.storable(scales, self.floats)))
        # A narrow scale for each channel of a matmul's weights gives NaN. So Q/DQ gets one, near the usual channel's
        # so that the product stays near its true size, and the rest of each channel's scale multiplies the product.
        usual = np.median(scales[peaks > 0]) if peaks.any() else 1
        one = self._normal(np.exp2(np.floor(np.log2(usual))))
        factors = self._normal(np.where(peaks > 0, scales / one, 1))
        y = self.multiply(x, self._quantized_weights(values / factors[:, None], one))
        return self.build.scaled("channel_scales", y, factors)

    def _quantized_weights(self, values: Array, scales: Array) -> int:
        build, axis = self.build, 0 if scales.size > 1 else -1
        if self._scales.weights is None:
            codes = self.codes(values / scales.reshape(-1, *[1] * (values.ndim - 1)))
            return self.dequantized(codes, scales, self.floats, axis=axis)
        # A stored scale may clip the weights, which `explain` can show only at a Quantize layer.
        factor = self._weight_scale(scales, self.floats)
        wide = build.constant("weight_values", values, self.floats.dtype)
        return build.dequantize("weight", build.quantize("weight", wide, factor, self._codes, axis), factor, axis)

    def codes(self, ratios: Array) -> Array:
        """Of weights that are already divided by their scales."""
        return quantize(ratios, self._codes).reshape(self.weights.shape)

    def dequantized(self, codes: Array, scales: Array, floats: Float, *, axis: int) -> int:
        stored = self.build.constant("weight_codes", codes, self._codes)
        return self.build.dequantize("weight", stored, self._weight_scale(scales, floats), axis)

    def _weight_scale(self, scales: Array, floats: Float) -> int:
        """TensorRT refuses a single scale that has the shape of blocks."""
        return self.build.constant("weight_scale", scales if scales.size > 1 else scales.reshape(()), floats.dtype)

    def storable(self, scales: Array, floats: Float) -> Array:
        """The nearest positive, finite values of a narrow float."""
        return round_to(scales.clip(SMALLEST_POSITIVE[floats.dtype], LARGEST[floats.dtype]), floats.dtype)

    def _normal(self, scales: Array) -> Array:
        return self.storable(np.asarray(scales, np.float32).clip(SMALLEST_NORMAL[self.floats.dtype]), self.floats)

    def multiply(self, x: int, weights: int) -> int:
        """The layer's own product, on other operands."""
        build, node = self.build, self._node
        if self.product.is_matmul:
            shape = (*[1] * (len(build.shape(x)) - 2), *build.shape(weights))
            return build.matmul("product", x, build.shuffle(weights, shape=shape))
        inputs, (y,) = (x, weights, *node.inputs[2:]), node.outputs
        return build.add("product", node.op, inputs, build.dtype(y), build.shape(y), **{**node.attrs, "kernel": None})
