"""A narrow softmax as a maximum, an exponential and a sum, which TensorRT does not fuse into an attention kernel.

That kernel is made for many queries. For the one query of a step of generation, the parts are faster.
"""

from tensoracle_cli.dtypes import LARGEST
from tensoracle_cli.ir.graph import Graph
from tensoracle_cli.ir.operators import Binary, Op, Reduction, Unary
from tensoracle_cli.ir.rewriter import Rewriter


def write_out_softmax(graph: Graph, _placement: object) -> Graph:
    rewriter = Rewriter(graph)
    for node in graph.nodes:
        if node.op is Op.SOFTMAX and (dtype := graph.tensors[node.outputs[0]].dtype) in LARGEST:
            build = rewriter.at(node)
            axes = [node.attrs["axes"].bit_length() - 1]
            x = build.cast("widen", node.reads[0], "float32")
            peak = build.reduce("peak", Reduction.MAX, x, axes, keep=True)
            weights = build.unary("exp", Unary.EXP, build.binary("shift", Binary.SUB, x, peak))
            total = build.reduce("total", Reduction.SUM, weights, axes, keep=True)
            rewriter.substitute(node, build.cast("narrow", build.binary("share", Binary.DIV, weights, total), dtype))
    return rewriter.finish()
