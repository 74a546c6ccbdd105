"""Handing each chosen product to its format."""

from collections.abc import Hashable

from tensoracle_cli.ir.graph import Graph
from tensoracle_cli.ir.rewriter import Rewriter
from tensoracle_cli.passes.placement import Placement
from tensoracle_cli.passes.site import Site


def quantize_products(graph: Graph, placement: Placement) -> Graph:
    rewriter = Rewriter(graph)
    shared: dict[Hashable, int] = {}
    for product, scales in placement.quantized:
        node = graph.producer[product.node.outputs[0]]
        precision = placement.of(node)
        assert precision.format
        site = Site(rewriter.at(node), product, precision, scales, shared)
        rewriter.substitute(node, site.as_written(precision.format.lower(site)))
    return rewriter.finish()
