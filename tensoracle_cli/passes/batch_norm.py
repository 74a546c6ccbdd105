"""Folding a batch norm, or any other scale and shift for each channel, into the convolution before it."""

import numpy as np

from tensoracle_cli.dtypes import LARGEST, SMALLEST_NORMAL
from tensoracle_cli.ir.graph import Graph, Node
from tensoracle_cli.ir.operators import Op
from tensoracle_cli.ir.precision import Float
from tensoracle_cli.ir.requested import RequestedPrecisions
from tensoracle_cli.ir.rewriter import Rewriter


def fold_batch_norms(graph: Graph, requested: RequestedPrecisions) -> Graph:
    """A kernel that is to be quantized is left alone, since stored scales go by the weights as they were written."""
    rewriter = Rewriter(graph)
    for norm in graph.nodes:
        conv = graph.producer.get(norm.reads[0]) if norm.op is Op.SCALE else None
        if conv is None or not _is_foldable(graph, conv, norm):
            continue
        floats = requested.floats_of([conv, norm])
        format = requested.of(conv).format
        if floats is Float.FP32 or (format and format.convolutions):
            continue
        maps = conv.attrs["num_output_maps"]
        scale, shift, bias = (
            np.broadcast_to(np.float32(default) if given is None else given, maps)
            for given, default in ((norm.attrs["scale"], 1), (norm.attrs["shift"], 0), (conv.attrs["bias"], 0))
        )
        kernel = np.asarray(conv.attrs["kernel"]).reshape(maps, -1) * scale[:, None]
        bias = bias * scale + shift
        peak = max(np.abs(kernel).max(), np.abs(bias).max())
        if peak <= LARGEST[floats.dtype] and np.abs(kernel).max() >= 256 * SMALLEST_NORMAL[floats.dtype]:
            attrs = {**conv.attrs, "kernel": kernel.reshape(-1), "bias": bias}
            made = rewriter.add(conv, "folded", conv.op, conv.inputs, graph.tensors[norm.outputs[0]], **attrs)
            rewriter.substitute(norm, made, name=conv.name)
    return rewriter.finish()


def _is_foldable(graph: Graph, conv: Node, norm: Node) -> bool:
    if conv.op is not Op.CONVOLUTION or len(conv.reads) > 1 or graph.sole_reader(conv.outputs[0]) is not norm:
        return False
    channel_axis = len(graph.tensors[conv.outputs[0]].shape) - len(conv.attrs["kernel_size_nd"]) - 1
    mode = (norm.attrs["mode"], norm.attrs["channel_axis"])
    power = norm.attrs["power"]
    by_channel = mode == ("CHANNEL", channel_axis) or mode[0] == "UNIFORM"
    return by_channel and (power is None or bool((np.asarray(power) == 1).all()))
