"""How far a network carries the small errors of a right fp32 engine. Some amplify them a hundredfold."""

from typing import Any

import numpy as np

from tensoracle_cli.arrays import beside
from tensoracle_cli.ir.graph import Graph, Node
from tensoracle_cli.ir.products import products_of
from tensoracle_cli.oracle.backend import CPU, Backend
from tensoracle_cli.oracle.evaluate import Oracle

_PER_TERM = 1.1e-8  # The most that has been measured in one product.
_LEAST, _MOST = 3e-7, 3.5e-5  # TF32 gives 3e-4, and must still stand out by more than a factor of 4.
# Tensor cores round each partial sum towards zero. That error has one sign, so it adds up from layer to layer.
# Its size is under half of a product's level. With the gate's factor of 4, this share allows 1.5 times that.
_SHRINKING = 0.18


class NoisyOracle(Oracle):
    """An oracle in which each product with weights errs at random and shrinks, by what its depth allows."""

    def __init__(self, graph: Graph, backend: Backend = CPU) -> None:
        super().__init__(graph, backend=backend)
        self._products = products_of(self.graph)
        self._random = np.random.default_rng(0)

    def _apply(self, node: Node, inputs: list[Any]) -> Any:
        result = super()._apply(node, inputs)
        if node not in self._products:
            return result
        level = np.float32(np.clip(_PER_TERM * self._products[node].depth, _LEAST, _MOST))
        errors = self._random.standard_normal(result.shape, np.float32) - np.float32(_SHRINKING)
        return result * beside(result, 1 + level * errors)
