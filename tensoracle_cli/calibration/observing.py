"""Running the fp32 graph over the batches, and handing over the activations that the products read."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tensoracle_cli.arrays import Array
from tensoracle_cli.errors import InputError
from tensoracle_cli.events import Listener
from tensoracle_cli.ir.graph import Graph
from tensoracle_cli.ir.products import Product
from tensoracle_cli.oracle.evaluate import Oracle


@dataclass
class Observer:
    graph: Graph
    batches: Callable[[], Iterable[Mapping[str, Array]]]
    count: int
    mask: str | None  # The input that is 0 at padding.
    listener: Listener
    mask_has_fitted: bool = False

    def activations(self, products: Sequence[Product], task: str) -> Iterator[tuple[Product, Array]]:
        """A matmul's come as rows of K, with no padding. Each batch runs only as far as the last of these layers."""
        oracle = Oracle(self.graph)
        with self.listener.counting(task, self.count) as advance:
            for number, batch in enumerate(self.batches(), 1):
                for product, x in self._in_batch(oracle, products, batch):
                    if not np.isfinite(x).all():
                        message = f"in batch {number} the input of {product.node.name!r} is not finite"
                        raise InputError(message, origin=product.node.origin)
                    yield product, x
                advance()

    def _in_batch(
        self, oracle: Oracle, products: Sequence[Product], batch: Mapping[str, Array]
    ) -> Iterator[tuple[Product, Array]]:
        waiting = {product.node.outputs: product for product in products}
        for node, inputs, _ in oracle.start(batch)[1]:
            if product := waiting.pop(node.outputs, None):
                x = inputs[product.data_position]
                yield product, self._rows(product, x, batch) if product.is_matmul else x
            if not waiting:
                return

    def _rows(self, product: Product, x: Array, batch: Mapping[str, Array]) -> Array:
        layout = product.layout
        x = x.transpose(layout.data_order)
        leading = x.shape[: -len(layout.depths)]
        x = np.broadcast_to(x, (*leading, *layout.depths)).reshape(math.prod(leading), product.depth)
        if self.mask is None:
            return x
        mask = batch[self.mask]
        if not mask.size or (leading[: mask.ndim] != mask.shape and leading != (mask.size,)):  # A Gemm's are flat.
            return x
        self.mask_has_fitted = True
        return x[np.repeat(mask.ravel() != 0, len(x) // mask.size)]

    def require_mask_fitted(self) -> None:
        if self.mask is not None and not self.mask_has_fitted:
            raise InputError(f"the mask {self.mask!r} has the shape of no matmul's rows, so it would leave nothing out")
