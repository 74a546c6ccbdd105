"""Changes to a config that may make its plan faster: other lowerings, and kinds of layer left in the float."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tensoracle_cli.ir import lowerings
from tensoracle_cli.ir.graph import Graph
from tensoracle_cli.ir.operators import MATMULS, Activation, Op, Operator, Unary
from tensoracle_cli.ir.products import products_of
from tensoracle_cli.model.config import BuildConfig
from tensoracle_cli.model.variant import Variant
from tensoracle_cli.quantization.policy import Rule

_MOST_KINDS = 6
# A lowering is tried only on a graph that has one of these.
_NEEDED: dict[lowerings.Lowering, set[Operator]] = {
    lowerings.ATTENTION: {Op.SOFTMAX},
    lowerings.GATHERS: {Op.GATHER},
    lowerings.GELU: {Activation.GELU_ERF, Unary.ERF},
    lowerings.PAIRS: {Op.CONVOLUTION},
    lowerings.PROJECTIONS: {*MATMULS},
    lowerings.ROWS: {*MATMULS},
    lowerings.SOFTMAX: {Op.SOFTMAX},
    lowerings.STEM: {Op.CONVOLUTION},
}


class Change(NamedTuple):
    subject: str  # Two changes of one subject cannot be combined.
    description: str
    apply: Callable[[BuildConfig], BuildConfig]


def lowering_changes(graph: Graph, config: BuildConfig) -> Iterator[Change]:
    """Each other choice of each lowering that the user has not set."""
    operators = {node.operator for node in graph.nodes}
    automatic = lowerings.automatic_choices(is_step=graph.is_step, skips_padding=bool(config.skip_padding))
    for name, lowering in lowerings.LOWERINGS.items():
        if name in config.lowerings or operators.isdisjoint(_NEEDED.get(lowering, operators)):
            continue
        for choice in lowering.choices[1:]:
            if choice != automatic.get(name):
                yield Change(name, f"--lowering {name}={choice}", partial(_with_lowering, name, choice))


def _with_lowering(name: str, choice: str, config: BuildConfig) -> BuildConfig:
    return replace(config, lowerings=lowerings.checked_lowerings({**config.lowerings, name: choice}))


def kind_changes(variant: Variant) -> Iterator[Change]:
    """For each of the largest kinds of quantized layer, leaving it in the float. Layers of one shape are a kind."""
    placement = variant.placement
    if placement is None:
        return
    floats = placement.precision.unquantized
    quantized = [each for node, each in products_of(placement.simplified).items() if placement.of(node).format]
    readers = Counter(product.data for product in quantized)
    kinds: dict[tuple[int, int, int], list[str]] = {}
    for product in quantized:
        joined = [each for each in quantized if each.data == product.data] if readers[product.data] > 1 else [product]
        kind = (product.depth, sum(each.width for each in joined), len(joined))
        kinds.setdefault(kind, []).append(product.node.name)
    largest = sorted(kinds, key=lambda kind: -kind[0] * kind[1] * len(kinds[kind]) / kind[2])
    for kind in largest[:_MOST_KINDS] if len(kinds) > 1 else ():
        rules = [Rule(name, floats) for name in kinds[kind]]
        description = f"{floats} for the layers of {kind[0]} to {kind[1]} channels"
        yield Change(str(kind), description, partial(BuildConfig.keeping, rules=rules))
