"""GELU and erf in a narrow float, without erf. TensorRT's own erf takes as long as the matmul before it."""

from tensoracle_cli.dtypes import LARGEST
from tensoracle_cli.ir.graph import Graph
from tensoracle_cli.ir.operators import Activation, Binary, Unary
from tensoracle_cli.ir.rewriter import Builder, Rewriter

# The logit of the normal distribution, over x, as a polynomial in x^2, highest power first. It is a minimax fit that
# gives GELU within 3.1e-5, an eighth of fp16's rounding at 1. The fit turns back past _REACH, where all is 0 or 1.
_LOGIT = (-0.0006823486935467749, 0.07385108613307637, 1.5952551983304166)
_REACH = 8.0


def replace_erf(graph: Graph, _placement: object) -> Graph:
    rewriter = Rewriter(graph)
    for node in graph.nodes:
        if node.operator in (Activation.GELU_ERF, Unary.ERF) and graph.tensors[node.outputs[0]].dtype in LARGEST:
            build = rewriter.at(node)
            (x,) = node.reads
            if node.operator is Unary.ERF:
                y = build.activation("tanh", Activation.TANH, _logit(build, x, stretch=2**0.5, times=0.5))
            else:
                cdf = build.activation("cdf", Activation.SIGMOID, _logit(build, x))
                y = build.binary("gate", Binary.PROD, _bounded_below(build, x), cdf)
            rewriter.substitute(node, y)
    return rewriter.finish()


def _bounded_below(build: Builder, x: int) -> int:
    """Keep a GELU's input from going far below zero.

    Past -_REACH the gate stays at 6e-13, which only bf16's range can multiply into something.
    """
    if build.dtype(x) == "float16":
        return x
    return build.binary("floor", Binary.MAX, x, build.like("floor", -_REACH, x))


def _logit(build: Builder, x: int, *, stretch: float = 1.0, times: float = 1.0) -> int:
    """times * logit(cdf(stretch * x))"""
    fifth, third, first = (times * c * stretch**power for c, power in zip(_LOGIT, (5, 3, 1), strict=True))
    x = build.activation("clip", Activation.CLIP, x, -_REACH / stretch, _REACH / stretch)
    square = build.binary("square", Binary.PROD, x, x)
    inner = build.binary("sum", Binary.SUM, build.scaled("term", square, fifth), build.like("term", third, x))
    outer = build.binary(
        "sum", Binary.SUM, build.binary("term", Binary.PROD, inner, square), build.like("term", first, x)
    )
    return build.binary("logit", Binary.PROD, outer, x)
