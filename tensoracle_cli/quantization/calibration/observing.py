"""Running the fp32 graph over the batches, and handing over the activations that the products read."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tensoracle_cli.arrays import Array
from tensoracle_cli.errors import InputError
from tensoracle_cli.ir.graph import Graph
from tensoracle_cli.ir.products import Product
from tensoracle_cli.metrics.masks import fits, kept_positions
from tensoracle_cli.oracle.axes.tracing import Axes
from tensoracle_cli.oracle.evaluate import Oracle
from tensoracle_cli.process import progress
from tensoracle_cli.process.listener import Listener


@dataclass
class Observer:
    graph: Graph
    batches: Callable[[], Iterable[Mapping[str, Array]]]
    names: Sequence[str]  # Of the batches' files.
    mask: str | None  # The input that is 0 at padding.
    listener: Listener
    mask_has_fitted: bool = False

    def activations(self, products: Sequence[Product], task: str) -> Iterator[tuple[Product, Array]]:
        """A matmul's come as rows of K, with no padding. Each batch runs only as far as the last of these layers."""
        oracle = Oracle(self.graph)
        for name, batch in progress.counted(task, zip(self.names, self.batches(), strict=True), len(self.names)):
            for product, x in _product_inputs(oracle, products, batch):
                rows = self._without_padding(product, x, batch, self.mask)
                self.mask_has_fitted |= rows is not None
                if not np.isfinite(x if rows is None else rows).all():
                    raise self._not_finite(name, product, x, batch)
                yield product, _as_rows(product, x) if rows is None else rows

    @cached_property
    def _axes(self) -> Axes:
        return Axes(self.graph)

    def _without_padding(
        self, product: Product, x: Array, batch: Mapping[str, Array], mask: str | None
    ) -> Array | None:
        """A matmul's rows where the mask is not 0. None where the mask is not for those rows."""
        if mask is None or not product.is_matmul:
            return None
        kept = kept_positions(batch[mask], f"the mask {mask!r}")
        order = product.layout.data_order[: -len(product.layout.depths)]
        leading = tuple(x.shape[axis] for axis in order)
        if not kept.size or not (fits(kept.shape, leading) or leading == (kept.size,)):  # A Gemm's are flat.
            return None
        axes = self._axes.of(product.data)
        if self._axes.are_positions_of(self.graph.inputs[mask], [axes[axis] for axis in order]) is False:
            return None
        rows = _as_rows(product, x)
        return rows[np.repeat(kept.ravel(), len(rows) // kept.size)]

    def _not_finite(self, sample: str, product: Product, x: Array, batch: Mapping[str, Array]) -> InputError:
        hint = "Mend that sample, or remove it."
        for name in batch:
            with suppress(InputError):  # It is no mask.
                rows = self._without_padding(product, x, batch, name)
                if rows is not None and len(rows) and np.isfinite(rows).all():
                    hint = f"That is only in the padding, which --mask {name} leaves out."
        message = f"on {sample} the input of {product.node.name!r} is not finite"
        return InputError(message, hint=hint, origin=product.node.origin)

    def require_mask_fitted(self) -> None:
        if self.mask is not None and not self.mask_has_fitted:
            raise InputError(f"the mask {self.mask!r} has the shape of no matmul's rows, so it would leave nothing out")


def _product_inputs(
    oracle: Oracle, products: Sequence[Product], batch: Mapping[str, Array]
) -> Iterator[tuple[Product, Array]]:
    waiting = {product.node.outputs: product for product in products}
    for node, inputs, _ in oracle.start(batch)[1]:
        if product := waiting.pop(node.outputs, None):
            yield product, inputs[product.data_position]
        if not waiting:
            return


def _as_rows(product: Product, x: Array) -> Array:
    """A matmul's activation as rows of K. A convolution's stays as it is."""
    if not product.is_matmul:
        return x
    layout = product.layout
    x = x.transpose(layout.data_order)
    leading = x.shape[: -len(layout.depths)]
    return np.broadcast_to(x, (*leading, *layout.depths)).reshape(math.prod(leading), product.depth)
