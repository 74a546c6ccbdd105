"""Counting the multiplications by constant weights, and the share of them that a precision has taken."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from tensoracle_cli.arrays import Array
from tensoracle_cli.ir.graph import Graph, Node
from tensoracle_cli.ir.products import products_of
from tensoracle_cli.oracle.evaluate import Oracle
from tensoracle_cli.quantization.placement import Placement, covers

Counts = Mapping[Node, int]


class Shares(NamedTuple):
    narrow: float | None = None  # Of the arithmetic that the precision covers, how much has it.
    quantized: float | None = None  # Of all the arithmetic, how much is below 16 bits.


def counted_from_shapes(graph: Graph, shapes: Mapping[int, tuple[int, ...]]) -> Counts:
    return {
        node: product.depth * math.prod(map(abs, shapes[node.outputs[0]]))
        for node, product in products_of(graph).items()
    }


def counted_by_running(graph: Graph, batches: Iterable[Mapping[str, Array]]) -> Counts:
    """Count the multiplications on the oracle, as the data decides how often a loop or a conditional runs."""
    products = products_of(graph)
    counts = dict.fromkeys(products, 0)

    class Counting(Oracle):
        def evaluate(self, node: Node, inputs: list[Any]) -> list[Array]:
            outputs = super().evaluate(node, inputs)
            if node in products:
                counts[node] += products[node].depth * outputs[0].size
            return outputs

    oracle = Counting(graph)
    for batch in batches:
        oracle.run(batch)
    return counts


def shares(placement: Placement, counts: Counts) -> Shares:
    precision = placement.precision
    covered = [node for node, product in products_of(placement.plain).items() if covers(precision.format, product)]

    def share(part: Iterable[Node], whole: Iterable[Node]) -> float | None:
        total = sum(counts[node] for node in whole)
        return sum(counts[node] for node in part) / total if total else None

    return Shares(
        share((node for node in covered if placement.of(node) == precision), covered),
        share((node for node in counts if placement.of(node).format), counts),
    )
