"""Finding the layers that a narrow float cannot hold, from fp32's values."""

from collections.abc import Iterable, Mapping

from tensoracle_cli.arrays import Array, largest_magnitude
from tensoracle_cli.ir.graph import Node
from tensoracle_cli.ir.operators import Op
from tensoracle_cli.oracle.evaluate import Oracle


def overflowing_layers(oracle: Oracle, batches: Iterable[Mapping[str, Array]], largest: float) -> set[Node]:
    """The layers that make or read a value beyond `largest`. A mask's do not count, as it is large from the start."""

    def is_large(value: Array | None) -> bool:
        if value is None or value.dtype.kind != "f":
            return False
        return largest_magnitude(value, largest, only_finite=True) > largest

    found: set[Node] = set()
    for batch in batches:
        grown: set[int] = set()
        for node, inputs, outputs in oracle.start(batch)[1]:
            reads_grown = node.op is not Op.SHAPE and not grown.isdisjoint(node.reads)
            large = [tensor for tensor, value in zip(node.outputs, outputs, strict=True) if is_large(value)]
            if reads_grown or (large and not any(map(is_large, inputs))):
                found.add(node)
                grown.update(large)
    return found
