"""A narrow depthwise convolution as a grouped one, whose kernel is zeros off the diagonal.

That is many times the arithmetic, but tensor cores can do it.
"""

import numpy as np

from tensoracle_cli.deferred import as_unrounded, narrowed
from tensoracle_cli.dtypes import LARGEST
from tensoracle_cli.ir.graph import Graph
from tensoracle_cli.ir.operators import Op
from tensoracle_cli.ir.rewriter import Rewriter

_GROUP_SIZES = (32, 16, 8)  # Channels. The first that divides a layer's is taken.


def group_depthwise(graph: Graph, _placement: object) -> Graph:
    rewriter = Rewriter(graph)
    for node in graph.nodes:
        attrs = node.attrs
        if node.op is not Op.CONVOLUTION or attrs["kernel"] is None:
            continue
        dtype = graph.tensors[node.outputs[0]].dtype
        channels = attrs["num_output_maps"]
        taps = int(np.prod(attrs["kernel_size_nd"]))
        is_depthwise = attrs["num_groups"] == channels and attrs["kernel"].size == channels * taps
        size = next((each for each in _GROUP_SIZES if channels % each == 0), None)
        if dtype in LARGEST and is_depthwise and size:
            kernel = as_unrounded(attrs["kernel"]).reshape(channels, taps)
            grouped = np.zeros((channels, size, taps), kernel.dtype)
            grouped[np.arange(channels), np.arange(channels) % size] = kernel
            weights = narrowed(grouped.size, grouped.view, dtype)
            rewriter.change(node, attrs={**attrs, "kernel": weights, "num_groups": channels // size})
    return rewriter.finish()
