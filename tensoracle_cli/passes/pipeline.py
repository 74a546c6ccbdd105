"""The passes, in order."""

from tensoracle_cli.ir.graph import Graph
from tensoracle_cli.passes.narrow import narrow_regions, store_constants_narrow
from tensoracle_cli.passes.placement import Placement
from tensoracle_cli.passes.postconditions import require_as_placed, require_sound
from tensoracle_cli.passes.quantize import quantize_products

PASSES = (narrow_regions, quantize_products, store_constants_narrow)


def lower(placement: Placement) -> Graph:
    graph = placement.plain
    for rewrite in PASSES:
        before, graph = graph, rewrite(graph, placement)
        if graph is not before:
            require_sound(graph, placement.plain, rewrite.__name__)
    require_as_placed(graph, placement)
    return graph
