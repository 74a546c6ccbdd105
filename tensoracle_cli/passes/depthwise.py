"""A narrow depthwise convolution as a sum of shifted images, which TensorRT makes a kernel of its own for."""

import itertools
from functools import partial, reduce

import numpy as np

from tensoracle_cli.deferred import as_unrounded
from tensoracle_cli.dtypes import LARGEST
from tensoracle_cli.ir.graph import Graph, Node
from tensoracle_cli.ir.operators import Binary, Op
from tensoracle_cli.ir.rewriter import Builder, Rewriter


def shift_depthwise(graph: Graph, _placement: object) -> Graph:
    rewriter = Rewriter(graph)
    for node in graph.nodes:
        if node.op is Op.CONVOLUTION and _keeps_each_channel_and_its_size(graph, node):
            rewriter.substitute(node, _as_shifts(rewriter.at(node), node))
    return rewriter.finish()


def _keeps_each_channel_and_its_size(graph: Graph, node: Node) -> bool:
    attrs = node.attrs
    x = graph.tensors[node.reads[0]]
    if x.dtype not in LARGEST or len(node.reads) > 1 or len(x.shape) != 4 or min(x.shape[1:]) < 1:
        return False
    is_plain = (attrs["stride_nd"], attrs["dilation_nd"], attrs["padding_mode"]) == (
        (1, 1),
        (1, 1),
        "EXPLICIT_ROUND_DOWN",
    )
    return is_plain and attrs["num_groups"] == x.shape[1] and graph.tensors[node.outputs[0]].shape == x.shape


def _as_shifts(build: Builder, node: Node) -> int:
    """The channels come last meanwhile, as an engine stores them."""
    attrs = node.attrs
    x = build.cast("widen", build.shuffle(node.reads[0], first=(0, 2, 3, 1)), "float32")
    _, height, width, channels = build.shape(x)
    kernel = as_unrounded(attrs["kernel"]).reshape(channels, *attrs["kernel_size_nd"])
    terms = []
    for place in itertools.product(*map(range, attrs["kernel_size_nd"])):
        start = tuple(at - before for at, before in zip(place, attrs["pre_padding"], strict=True))
        cut = {"mode": "FILL", "start": start, "shape": (height, width), "stride": (1, 1), "axes": (1, 2)}
        shifted = build.add("shift", Op.SLICE, [x], "float32", build.shape(x), **cut)
        terms.append(build.scaled("tap", shifted, kernel[:, place[0], place[1]]))
    if attrs["bias"] is not None:
        terms.append(build.like("bias", np.asarray(as_unrounded(attrs["bias"])), x))
    total = reduce(partial(build.binary, "sum", Binary.SUM), terms)
    return build.shuffle(build.cast("narrow", total, build.dtype(node.outputs[0])), first=(0, 3, 1, 2))
